"""Which products the kernel leaves to others."""

from __future__ import annotations

from collections.abc import Iterator

from .....core.errors import Reason
from .....core.spec import ALIGNMENT, Spec
from .....core.types import F32
from .. import arithmetic
from ..product import ROUND, Product
from ..tma import LONGEST_CHAIN, MAX_GROUPS_IN_A_WARP
from . import readers

MOST_STORED_ROWS = 32
"""Of a group. With more, and nothing to decode, the kernels that multiply from shared memory are faster."""
SMALL_MATRIX = 1 << 26
"""Fewer dense weights than this, by few rows, take about as long as a second launch would."""


def objections(p: Product) -> Iterator[str]:
    if shared := list(arithmetic.objections(p)):
        yield from shared
        return
    codes = readers.as_stored(p).data
    if p.gpu.backend != "cuda":
        yield f"{Reason.ISA}: it is for NVIDIA's GPUs"
    if p.ragged_k or codes.strides[1] != 1:
        yield f"{Reason.TAG}: K is cut, or the weights have no dense dimension"
        return
    yield from _to_src(p)
    yield from readers.objections(readers.as_stored(p).format)
    lengths = codes.shape[1], codes.strides[0], codes.strides[2]
    if not (codes.aligned and codes.numel) or any(length * codes.type.bits % (8 * ALIGNMENT) for length in lengths):
        yield f"{Reason.STRIDES}: the runs of codes must not be empty, and be aligned to {ALIGNMENT} bytes"
    spans = (_matrix_span(part) for part in (codes, *p.weights.tables.values()))
    if not p.sizes.m or max(*spans, p.sizes.m * (p.sizes.k + ROUND) // 32) >= 1 << 31:
        yield f"{Reason.SHAPE}: there are no rows, or a matrix's elements or src's lines cannot be counted in 31 bits"
    if p.sizes.groups > MAX_GROUPS_IN_A_WARP:
        yield f"{Reason.SHAPE}: there are {p.sizes.groups} groups, and {MAX_GROUPS_IN_A_WARP} is the most"
    if len(p.chain) > LONGEST_CHAIN:
        yield f"{Reason.POST_OPS}: there are {len(p.chain)}, and {LONGEST_CHAIN} is the most"
    if p.src.data.type is codes.type and p.mean_rows > MOST_STORED_ROWS and p.gpu.capability in (90, 100):
        yield f"{Reason.HEURISTIC}: nothing is decoded, and a group has {p.mean_rows:.3g} rows on average"
    has_other_reader = arithmetic.arithmetic(p).weights.decoder != "through_f32"  # That one spills in deep tiles.
    if not p.offsets and p.sizes.m <= 64 and codes.numel < SMALL_MATRIX and has_other_reader:
        yield f"{Reason.HEURISTIC}: one small matrix meets {p.sizes.m} rows"


def _to_src(p: Product) -> Iterator[str]:
    how, src, is_transposed = arithmetic.arithmetic(p), p.src.data, readers.is_transposed(p)
    if how.operand is not src.type or not (src.type.bits == 16 if is_transposed else p.ordered_src):
        yield f"{Reason.DATATYPE}: src is neither of 16 bits, like the result, nor quantized on the fly"
    elif how.step_limit < ROUND:
        yield f"{Reason.SCALES}: a block is no multiple of {ROUND} deep"
    if p.low_rank and p.low_rank.type is F32:
        yield f"{Reason.DATATYPE}: the adapter is f32"
    if not is_transposed:
        return
    if p.weights.data.type.bits != 4 or how.weights.scaled != "decode":
        yield f"{Reason.TAG}: the codes run along N, and are not of 4 bits with scales that vary along K"
    if p.gate or p.gather or p.src.tables or p.is_ordered:
        yield f"{Reason.ATTRIBUTE}: the codes run along N, and there is a gate, or rows are scaled or out of order"
    if not src.aligned or src.strides[1] != 1 or src.strides[0] % 16 or src.shape[1] % 16:  # All that Triton knows.
        yield f"{Reason.STRIDES}: src's rows are not dense, and a multiple of 16 elements long and apart"


def _matrix_span(spec: Spec) -> int:
    return sum(size * stride for size, stride in zip(spec.shape[-2:], spec.strides[-2:], strict=True))
