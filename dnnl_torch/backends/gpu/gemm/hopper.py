"""Plans for the warp-specialized kernel, which is written in Gluon for Hopper."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ....core.errors import Reason
from ....core.spec import Spec
from ....core.types import F32, S32
from . import arithmetic
from .product import GemmKernel, Multiply, Product, Tensors, Tile
from .tma import as_stored, shared_objections

EDGE = 64
"""The kernel moves squares of this size, or 128 bytes of K."""
QUANTIZED_BLOCK = 128
"""So many of a row's results share a scale, if the kernel quantizes them."""


def _objections(p: Product) -> Iterator[str]:
    yield from shared_objections(p)
    how = arithmetic.arithmetic(p)
    if p.gpu.capability != 90:
        yield f"{Reason.ISA}: it is for sm_90"
    if how.operand is F32 or (p.low_rank and p.low_rank.type is F32):
        yield f"{Reason.DATATYPE}: the factors are f32"
    if how.step_limit < 1024 // how.operand.bits or (
        how.weights.scaled == "step" and how.weights.scale_block.outer % EDGE
    ):
        yield f"{Reason.SCALES}: a block is under 128 bytes deep, or no multiple of {EDGE} columns wide"
    for side, scales in ((how.src, p.src.scales), (how.weights, p.weights.scales)):
        if side.scaled == "step" and scales and scales.type is not F32:
            yield f"{Reason.SCALES}: they vary along K, and are {scales.type}"
    if p.gather and p.ragged_k:
        yield f"{Reason.ATTRIBUTE}: rows are gathered along K"
    if p.gather and (p.sizes.k % 16 or p.src.data.strides[0] % 16):  # All that Triton knows of a size.
        yield f"{Reason.STRIDES}: gathered rows are no multiple of 16 elements long and apart"
    if p.gate and p.strips == 2 and not p.gate.interleaved and p.sizes.n % EDGE:
        yield f"{Reason.SHAPE}: the gate's halves are no multiple of {EDGE} columns wide"
    if p.dst_scales and (p.strips != 2 or p.sizes.n % EDGE or _tile(p).columns != QUANTIZED_BLOCK):
        yield f"{Reason.SCALES}: it quantizes only a gate's results, in whole strips and wide tiles"


def _tile(p: Product) -> Tile:
    how = arithmetic.arithmetic(p)
    groups, _, _, n = p.sizes
    depth, wide_tiles = 1024 // how.operand.bits, groups * n * p.strips / 256
    has_thin_last_wave = p.mean_rows < 128 and wide_tiles < 2 * p.gpu.processors
    if has_thin_last_wave or (p.mean_rows <= EDGE and how.operand.bits == 16):  # More stages keep more loads in flight.
        return Tile(128, 128 // p.strips, depth, 4, 5 if how.scales_steps else 6)
    return Tile(128, 256 // p.strips, depth, 4, 4)


def _plan(p: Product, tile: Tile) -> Multiply:
    from ....triton_kernels.common.signals import clear
    from ....triton_kernels.gemm.hopper.kernel import warp_specialized
    from ..launch import Launch, TmaDescriptors
    from .arguments import bind, options, sizes

    how = arithmetic.arithmetic(p)
    new_counter = Spec.dense((1,), S32, p.device).allocator()
    clear_counter = Launch(clear, (1,), p.device, num_warps=1, **p.gpu.launch_arguments)
    # fp8 sums need more bits than tensor cores keep, and Triton has no s8 instruction as wide as a tile.
    stepwise = how.scales_steps or how.operand.bits == 8
    prefetches = p.mean_rows <= EDGE and how.operand.bits == 16 and how.weights.k_major and not p.ragged_k
    c = dataclasses.replace(options(p, tile, how), stepwise=stepwise, prefetches_weights=prefetches)
    launch = bind(warp_specialized, p.gpu.processors, p, sizes(p, tile), c, maxnreg=168)

    def descriptors(spec: Spec, width: int, ragged: bool) -> TmaDescriptors:
        return TmaDescriptors(spec, (1, EDGE, width)[-spec.ndim :], ragged=ragged, gluon=True)

    dst, saved = descriptors(p.dst, EDGE, not p.ragged_k), p.saved and descriptors(p.saved, EDGE, True)
    stored_src, stored_weights = as_stored(p)
    src = descriptors(stored_src, tile.depth, p.ragged_k)
    weights = descriptors(stored_weights, tile.depth, p.ragged_k)

    def multiply(t: Tensors) -> None:
        clear_counter(taken := new_counter())
        launch(t, dst(t.dst), saved and saved(t.saved), src(t.src.data), weights(t.weights.data), taken)  # type: ignore[arg-type]

    return multiply


GLUON = GemmKernel("triton:gluon", _objections, _tile, _plan, arithmetic.variant, is_gluon=True)
