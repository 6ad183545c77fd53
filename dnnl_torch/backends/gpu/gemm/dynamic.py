"""Products whose src is quantized on the fly."""

from __future__ import annotations

import dataclasses
import math

from ....core.spec import Spec
from ....core.types import F32
from ....formats.stored import Stored
from ....problems.factor import Factor
from ..rounding import power_of_two
from .product import Multiply, Product, Tensors


def quantized(p: Product) -> Product:
    """The product that is left once src has been quantized."""
    if p.dynamic is None:
        return p
    rows, k = p.src.data.shape
    codes = Spec.dense((rows, k), p.dynamic.type, p.device)
    if p.dynamic.block:
        src = Factor(codes, _scales(p), scales_block=(1, p.dynamic.block))
    else:
        src = Factor(codes, _scales(p).broadcast_to((rows, k), "scales"))
    return dataclasses.replace(p, src=src, dynamic=None)


def _scales(p: Product) -> Spec:
    rows, k = p.src.data.shape
    return Spec.dense((rows, math.ceil(k / p.dynamic.block) if p.dynamic and p.dynamic.block else 1), F32, p.device)


def quantizing(p: Product, multiply: Multiply) -> Multiply:
    """`multiply`, which is for `quantized(p)`, as a plan for p."""
    from ....triton_kernels.gemm.dynamic import quantize_rows
    from ..launch import Launch

    if p.dynamic is None:
        return multiply
    rows, k = p.src.data.shape
    new_codes, new_scales = quantized(p).src.data.allocator(), _scales(p).allocator()
    width = power_of_two(k, max(p.dynamic.block or 0, 256), 2048)
    launch = Launch(
        quantize_rows, (rows,), p.device, strides=p.src.data.strides, width=k, LIMIT=float(p.dynamic.type.max),
        BLOCK=p.dynamic.block, WIDTH=width, num_warps=min(width // 256, 4), **p.gpu.launch_arguments,
    )  # fmt: skip

    def run(t: Tensors) -> None:
        codes, scales = new_codes(), new_scales()
        launch(codes, scales, t.src.data)
        multiply(t._replace(src=Stored(codes, scales)))

    return run
