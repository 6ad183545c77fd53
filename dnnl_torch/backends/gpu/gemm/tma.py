"""Plans for the persistent kernel that moves its tiles by TMA, and what it shares with the Gluon one."""

from __future__ import annotations

from collections.abc import Iterator

from ....core.errors import Reason
from ....core.spec import ALIGNMENT, Spec
from ....core.types import F32
from . import arithmetic
from .product import NARROW, GemmKernel, Multiply, Product, Tile

FEWEST_ROWS = 24
LONGEST_CHAIN = 8  # Each step is compiled many times over, beside sums that fill the registers.
MAX_GROUPS_IN_A_WARP = 1024  # Each warp holds a count for every group, beside its sums.


def _suits_tma(spec: Spec) -> bool:
    *others, last = spec.strides
    fits = all(0 < stride < 1 << 31 and stride * spec.type.bits % (8 * ALIGNMENT) == 0 for stride in others)
    return fits and last == 1 and spec.aligned and spec.numel > 0


def as_stored(p: Product) -> tuple[Spec, Spec]:
    """Both factors with their fastest dimension last. A cut K must not be that dimension."""
    if p.ragged_k:
        return p.src.data.mT, p.weights.data
    return p.src.data, p.weights.data.mT if arithmetic.arithmetic(p).weights.k_major else p.weights.data


def shared_objections(p: Product) -> Iterator[str]:
    """Those of both kernels that use TMA."""
    if shared := list(arithmetic.objections(p)):
        yield from shared
        return
    how = arithmetic.arithmetic(p)
    if how.src.decoder != "none" or (how.operand is F32 and not p.tf32):
        yield f"{Reason.DATATYPE}: tensor cores do not take this {p.src.data.type} src as it is stored"
    if how.weights.decoder != "none":
        yield f"{Reason.DATATYPE}: the weights must be decoded"
    if how.operand.bits != 16 and not how.weights.k_major:
        yield f"{Reason.TAG}: {p.weights.data.type} weights must have K fastest"
    if not all(map(_suits_tma, (*as_stored(p), p.dst))):
        yield f"{Reason.STRIDES}: TMA needs rows that are dense, not empty, and aligned to {ALIGNMENT} bytes"
    if p.sizes.groups > MAX_GROUPS_IN_A_WARP:
        yield f"{Reason.SHAPE}: there are {p.sizes.groups} groups, and {MAX_GROUPS_IN_A_WARP} is the most"
    if len(p.chain) > LONGEST_CHAIN:
        yield f"{Reason.POST_OPS}: there are {len(p.chain)}, and {LONGEST_CHAIN} is the most"
    if p.mean_rows <= FEWEST_ROWS:
        yield f"{Reason.HEURISTIC}: a group has {p.mean_rows:.3g} rows on average"
    if p.is_narrow:
        yield f"{Reason.HEURISTIC}: the result has {NARROW} columns at most, or that many rows of a weight gradient"


def _objections(p: Product) -> Iterator[str]:
    yield from shared_objections(p)
    if not p.gpu.has_tma:
        yield f"{Reason.ISA}: TMA needs sm_90 or later"
    if p.ragged_k or p.gate or p.gather or p.low_rank:
        yield f"{Reason.ATTRIBUTE}: K is ragged, or there is a gate or an adapter"
    if arithmetic.arithmetic(p).scales_steps:
        yield f"{Reason.SCALES}: they vary along K"


def _tile(p: Product) -> Tile:
    operand = arithmetic.arithmetic(p).operand
    roomy = p.gpu.shared_memory >= 227 * 1024
    bare = not (p.bias or p.chain or p.src.scales or p.weights.scales)  # Their loads take shared memory too.
    wide = roomy and bare and operand.bits == 16 and p.dst.type.bits <= 16
    return Tile(128 if roomy else 64, 256 if wide else 128, 1024 // operand.bits, 8 if roomy else 4, 3 if roomy else 2)


def _plan(p: Product, tile: Tile) -> Multiply:
    from ....triton_kernels.gemm.tma import persistent
    from ..launch import TmaDescriptors
    from .arguments import bind, options, sizes

    how = arithmetic.arithmetic(p)
    launch = bind(persistent, p.gpu.processors, p, sizes(p, tile), options(p, tile, how))
    stored_src, stored_weights = as_stored(p)
    dst = TmaDescriptors(p.dst, (tile.rows, tile.columns), ragged=True)
    src = TmaDescriptors(stored_src, (tile.rows, tile.depth))
    weights = TmaDescriptors(
        stored_weights, (1, tile.columns, tile.depth) if how.weights.k_major else (1, tile.depth, tile.columns)
    )
    return lambda t: launch(t, dst(t.dst), src(t.src.data), weights(t.weights.data))


TMA = GemmKernel("triton:tma", _objections, _tile, _plan, arithmetic.variant)
