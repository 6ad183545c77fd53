"""Plans for the two kernels that stay on their processors and move tiles by TMA: Hopper's own, and the plain one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ....core.errors import Reason
from ....core.spec import ALIGNMENT, Spec
from ....core.types import F32, S32, U8
from . import arithmetic
from .product import Kernel, Multiply, Product, Tensors, Tile

EDGE = 64
"""Hopper's kernel moves squares of this size, or 128 bytes of K."""
FEWEST_ROWS = 32
LONGEST_CHAIN = 8  # Each step is compiled many times over, beside sums that fill the registers.
MOST_GROUPS = 1024  # Each warp holds a count for every group, beside its sums.


def _suits_tma(spec: Spec) -> bool:
    *others, last = spec.strides
    fits = all(0 < stride < 1 << 31 and stride * spec.type.bits % (8 * ALIGNMENT) == 0 for stride in others)
    return fits and last == 1 and spec.aligned and spec.numel > 0


def _as_stored(p: Product) -> tuple[Spec, Spec]:
    """Both factors with their fastest dimension last. A cut K must not be that dimension."""
    if p.cuts_k:
        return p.src.data.mT, p.weights.data
    weights = p.weights.data.mT if arithmetic.arithmetic(p).weights.k_major else p.weights.data
    if weights.type.bits == 4:
        (*shape, last), (*strides, _) = weights.shape, weights.strides
        weights = weights._replace(shape=(*shape, last // 2), strides=(*(one // 2 for one in strides), 1), type=U8)
    return p.src.data, weights


def _objections(p: Product) -> Iterator[str]:
    if shared := list(arithmetic.objections(p)):
        yield from shared
        return
    how = arithmetic.arithmetic(p)
    if how.src.decoder != "none" or (how.operand is F32 and not p.tf32):
        yield f"{Reason.DATATYPE}: tensor cores do not take this {p.src.data.type} src as it is stored"
    if (how.operand.bits != 16 or how.decodes) and not how.weights.k_major:
        yield f"{Reason.TAG}: {p.weights.data.type} weights must have K fastest"
    if not all(map(_suits_tma, (*_as_stored(p), p.dst))):
        yield f"{Reason.STRIDES}: TMA needs rows that are dense, not empty, and aligned to {ALIGNMENT} bytes"
    if p.sizes[0] > MOST_GROUPS:
        yield f"{Reason.SHAPE}: there are {p.sizes[0]} groups, and {MOST_GROUPS} is the most"
    if len(p.chain) > LONGEST_CHAIN:
        yield f"{Reason.POST_OPS}: there are {len(p.chain)}, and {LONGEST_CHAIN} is the most"
    if p.mean_rows <= FEWEST_ROWS:
        yield f"{Reason.HEURISTIC}: a group has {p.mean_rows:.3g} rows on average"


def _plain_objections(p: Product) -> Iterator[str]:
    yield from _objections(p)
    if not p.gpu.has_tma:
        yield f"{Reason.ISA}: TMA needs sm_90 or later"
    if p.cuts_k or p.gate or p.gather:
        yield f"{Reason.ATTRIBUTE}: K is cut, or there is a gate"
    if (how := arithmetic.arithmetic(p)).scales_steps or how.decodes:
        yield f"{Reason.SCALES}: they vary along K, or the weights must be decoded"


def _plain_tile(p: Product) -> Tile:
    operand = arithmetic.arithmetic(p).operand
    roomy = p.gpu.shared_memory >= 227 * 1024
    bare = not (p.bias or p.chain or p.src.scales or p.weights.scales)  # Their loads take shared memory too.
    wide = roomy and bare and operand.bits == 16 and p.dst.type.bits <= 16
    return Tile(128 if roomy else 64, 256 if wide else 128, 1024 // operand.bits, 8 if roomy else 4, 3 if roomy else 2)


def _plain_plan(p: Product, tile: Tile) -> Multiply:
    from ....triton_kernels.gemm.tma import persistent
    from ..launch import Window
    from .arguments import bind, options, sizes

    how = arithmetic.arithmetic(p)
    launch = bind(persistent, p.gpu.processors, p, sizes(p, tile), options(p, tile, how))
    stored_src, stored_weights = _as_stored(p)
    dst = Window(p.dst, (tile.rows, tile.columns), ragged=True)
    src = Window(stored_src, (tile.rows, tile.depth))
    weights = Window(
        stored_weights, (1, tile.columns, tile.depth) if how.weights.k_major else (1, tile.depth, tile.columns)
    )
    return lambda t: launch(t, dst(t.dst), src(t.src[0]), weights(t.weights[0]))


def _hopper_objections(p: Product) -> Iterator[str]:
    yield from _objections(p)
    how = arithmetic.arithmetic(p)
    if p.gpu.capability != 90:
        yield f"{Reason.ISA}: it is for sm_90"
    if how.operand is F32:
        yield f"{Reason.DATATYPE}: the factors are f32"
    if how.step_limit < 1024 // how.operand.bits or (
        how.weights.scaled == "step" and how.weights.scale_block.outer % EDGE
    ):
        yield f"{Reason.SCALES}: a block is under 128 bytes deep, or no multiple of {EDGE} columns wide"
    for side, scales in ((how.src, p.src.scales), (how.weights, p.weights.scales)):
        if side.scaled == "step" and scales and scales.type is not F32:
            yield f"{Reason.SCALES}: they vary along K, and are {scales.type}"
    if how.decodes and (p.cuts_k or how.weights.scale_block.inner % 32 or how.weights.zero_block.inner % 32):
        yield f"{Reason.SCALES}: weights are decoded, and K is cut or a block is no multiple of 32 deep"
    if how.decodes and any(table and (table.span >= 1 << 31 or table.type.bits > 32) for table in p.weights[1:3]):
        yield f"{Reason.SCALES}: a table spans 2^31 entries or more, or has 64-bit ones"
    if p.gather and (p.sizes[2] % 16 or p.src.data.strides[0] % 16):  # All that Triton knows of a size.
        yield f"{Reason.STRIDES}: gathered rows are no multiple of 16 elements long and apart"
    if p.gate and p.strips == 2 and not p.gate.interleaved and p.sizes[3] % EDGE:
        yield f"{Reason.SHAPE}: the gate's halves are no multiple of {EDGE} columns wide"


def _hopper_tile(p: Product) -> Tile:
    how = arithmetic.arithmetic(p)
    groups, _, _, n = p.sizes
    depth, wide_tiles = 1024 // how.operand.bits, groups * n * p.strips / 256
    if not how.decodes and p.mean_rows < 128 and wide_tiles < 2 * p.gpu.processors:  # Their last wave would be thin.
        return Tile(128, 128 // p.strips, depth, 4, 5 if how.scales_steps else 6)
    stages = 5 if how.decodes and not how.weights.paired else 4  # What 4-bit stages leave is L1, for their scales.
    return Tile(128, 256 // p.strips, depth, 4, stages)


def _hopper_plan(p: Product, tile: Tile) -> Multiply:
    from ....triton_kernels.common.signals import clear
    from ....triton_kernels.gemm.hopper.kernel import specialized
    from ..launch import Launch, Window
    from .arguments import bind, options, sizes

    how = arithmetic.arithmetic(p)
    new_counter = Spec.dense((1,), S32, p.device).allocator()
    clear_counter = Launch(clear, (1,), p.device, num_warps=1, **p.gpu.overlap_arguments)
    # fp8 sums need more bits than tensor cores keep, and Triton has no s8 instruction as wide as a tile.
    c = dataclasses.replace(options(p, tile, how), stepwise=how.scales_steps or how.operand.bits == 8)
    launch = bind(specialized, p.gpu.processors, p, sizes(p, tile), c, maxnreg=168)

    def window(spec: Spec, width: int, ragged: bool) -> Window:
        return Window(spec, (1, EDGE, width)[-spec.ndim :], ragged=ragged, gluon=True)

    dst, saved = window(p.dst, EDGE, not p.cuts_k), p.saved and window(p.saved, EDGE, True)
    stored_src, stored_weights = _as_stored(p)
    src = window(stored_src, tile.depth, p.cuts_k)
    weights = window(stored_weights, tile.depth // 2 if how.weights.paired else tile.depth, p.cuts_k)

    def multiply(t: Tensors) -> None:
        clear_counter(taken := new_counter())
        launch(t, dst(t.dst), saved and saved(t.saved), src(t.src[0]), weights(t.weights[0]), taken)  # type: ignore[arg-type]

    return multiply


HOPPER = Kernel("triton:gluon", _hopper_objections, _hopper_tile, _hopper_plan)
PLAIN = Kernel("triton:tma", _plain_objections, _plain_tile, _plain_plan)
