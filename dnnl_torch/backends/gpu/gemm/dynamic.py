"""Stages for src that is quantized on the fly."""

from __future__ import annotations

import dataclasses
import math

from ....core.spec import Spec
from ....core.types import E4M3, F32, FLOATS
from ....formats.stored import Stored
from ....problems.factor import Factor
from ..rounding import power_of_two
from .product import Multiply, Product, Stage, Tensors, ordered_buffer

WIDE, MANY_ROWS = 4096, 128
"""From so many columns, or rows of a group, moe's tokens are copied to their rows, and not gathered for each tile."""


def _unquantized(p: Product) -> Product | None:
    """Rounding src pays only if tensor cores can multiply it by the codes as they are."""
    codes = p.weights.data.type
    is_lost = p.dynamic and (codes.bits < 8 or (codes is E4M3 and not p.gpu.has_fp8))
    return dataclasses.replace(p, dynamic=None) if is_lost else None


def quantized(p: Product) -> Product | None:
    """Unless the product is to gather moe's tokens itself, they are gathered too."""
    if p.dynamic is None or p.ragged_k or p.src.scales or p.src.data.type not in FLOATS:
        return None
    is_copied = p.ids or p.sizes.n * p.strips >= WIDE or p.mean_rows >= MANY_ROWS
    gather, k = 0 if is_copied else p.gather, p.sizes.k
    codes = Spec.dense((p.src.data.shape[0] if gather else p.rows, k), p.dynamic.type, p.device)
    scales = _scales(p, codes).mT
    if p.dynamic.block:
        src = Factor(codes, scales, scales_block=(1, p.dynamic.block))
    else:
        src = Factor(codes, scales.broadcast_to(codes.shape, "scales"))
    return dataclasses.replace(p, src=src, dynamic=None, gather=gather)


def _scales(p: Product, codes: Spec) -> Spec:
    rows, k = codes.shape
    return Spec.dense((math.ceil(k / p.dynamic.block) if p.dynamic and p.dynamic.block else 1, rows), F32, p.device)


def quantizing(p: Product, rest: Product, multiply: Multiply) -> Multiply:
    from ....triton_kernels.gemm.dynamic import quantize_rows
    from ..launch import Launch

    assert p.dynamic
    (rows, k), codes, block = p.src.data.shape, rest.src.data, p.dynamic.block
    copies = 0 if rest.gather else p.gather
    is_routed = copies and not p.ids
    new_codes = (ordered_buffer(codes) if rest.ordered_src else codes).allocator()
    new_scales = _scales(p, codes).allocator()
    width = power_of_two(k, max(block or 0, 256), 1024 if block else 16384)  # Without blocks a piece reads all its row.
    launch = Launch(
        quantize_rows, (rows * max(math.ceil(k / width), 1),), p.device, strides=p.src.data.strides,
        count=codes.shape[0], width=k, LIMIT=float(p.dynamic.type.max), BLOCK=block, WIDTH=width, COPIES=copies or 1,
        ORDERED=rest.ordered_src, num_warps=power_of_two(width / 1024, min(width // 512, 4) or 1, 16),
        **p.gpu.launch_arguments,
    )  # fmt: skip

    def run(t: Tensors) -> None:
        src = Stored(new_codes(), new_scales())
        launch(src.data, src.scales, t.src.data, t.offsets if is_routed else None)
        multiply(t._replace(src=src))

    return run


UNQUANTIZED, QUANTIZE = Stage("", _unquantized), Stage("quantize_rows", quantized, quantizing)
