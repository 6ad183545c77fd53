"""The sums that an int8 GEMM needs beside its weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..core.errors import InvalidArguments
from ..core.spec import Spec
from .blocks import Blocks, digits
from .nest import Loop, merged

ENTRY_BYTES = 4


@dataclass(frozen=True)
class Compensation:
    """Asks `reorder` to append s32 tables to an s8 result, as oneDNN does.

    `s8s8` and `zero_point` are masks, with 0 for no table. A table has an entry for each index of the dimensions whose
    bits are set, and sums the stored values q over the others: -128 * sum(q) for `s8s8`, -sum(q) for `zero_point`.
    `scale_adjust` multiplies the source scales.
    """

    __module__ = "dnnl_torch"

    s8s8: int = 0
    zero_point: int = 0
    scale_adjust: float = 1.0

    def __post_init__(self) -> None:
        for name, mask in (("s8s8", self.s8s8), ("zero_point", self.zero_point)):
            if type(mask) is not int or not 0 <= mask < 1 << 12:
                raise InvalidArguments(f"Compensation: {name} is {mask!r}; expected a mask of dimensions, such as 1")
        if not isinstance(self.scale_adjust, (int, float)) or not 0 < self.scale_adjust < math.inf:
            raise InvalidArguments(f"Compensation: scale_adjust is {self.scale_adjust!r}; expected a positive number")


class Table(NamedTuple):
    """Compensation: s32 sums of an s8 dst, stored `offset` bytes (a multiple of 4) after dst's data pointer.

    Both lists of loops are innermost first, merged, never empty, and have one stride: dst's. The table is dense over
    `kept`, and each entry is overwritten with `factor` times the sum over `summed`, wrapping at 32 bits.
    """

    offset: int
    factor: int
    kept: tuple[Loop, ...]
    summed: tuple[Loop, ...]


def transposed(compensation: Compensation, ndim: int) -> Compensation:
    """The same tables, with the last two logical dimensions exchanged."""
    both = 3 << (ndim - 2)
    s8s8, zero_point = (
        mask if mask & both in (0, both) else mask ^ both for mask in (compensation.s8s8, compensation.zero_point)
    )
    return Compensation(s8s8, zero_point, compensation.scale_adjust)


def plan_tables(compensation: Compensation, dst: Spec, blocks: Blocks, start: int) -> tuple[tuple[Table, ...], int]:
    """The tables that follow `start` bytes of data, and the byte at which they end."""
    tables = []
    for mask, factor in ((compensation.s8s8, -128), (compensation.zero_point, -1)):
        if mask and dst.numel:
            start += -start % ENTRY_BYTES
            kept, summed = _loops(dst, blocks, mask), _loops(dst, blocks, ~mask)
            tables.append(Table(start, factor, kept, summed))
            start += ENTRY_BYTES * math.prod(loop.count for loop in kept)
    return tuple(tables), start


def _loops(dst: Spec, blocks: Blocks, mask: int) -> tuple[Loop, ...]:
    # These take in the padding, whose zeros add nothing, so they have no tails.
    masked = (digit for dim in range(dst.ndim) if mask >> dim & 1 for digit in digits(dst, blocks, dim))
    return tuple(merged(Loop(digit.extent, (digit.stride,)) for digit in masked)) or (Loop(1, (1,)),)
