"""From offsets on the device to tiles of work. Gluon kernels can call all of this.

Every GEMM kernel takes the same arguments, which backends/gpu/gemm/arguments.py describes and makes: the tensors `t`,
their strides and sizes `s`, the `ragged_size` that the offsets divide into groups, and the compile-time options `C`.
The ragged dimension is M, or K for a weight gradient.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.signals import BAD_OFFSET, report_first

BAND = tl.constexpr(16)  # Row tiles that go through the columns together, sharing weights in L2.


class Place(NamedTuple):
    """Where a tile is."""

    group: tl.tensor
    start: tl.tensor  # Of the group, along the ragged dimension.
    size: tl.tensor
    row: tl.tensor  # Its first of dst. It counts from the group's start, unless K is the ragged dimension.
    column: tl.tensor


class Masked(NamedTuple):
    """Rows or columns of a tile, in a shape that broadcasts to it."""

    indices: tl.tensor
    mask: tl.tensor  # False past the edge.


@triton.jit
def _offsets(t, s, ragged_size, group, C: tl.constexpr):
    """A group's start and end as they were given. Group G holds the rows past the last offset."""
    if C.has_offsets:
        offsets = t.offsets + 2 * ragged_size if C.routed else t.offsets
        start = tl.load(offsets + (group - 1) * s.offsets, (group > 0) & (group <= s.groups), 0)
        end = tl.load(offsets + group * s.offsets, group < s.groups, 0)
    else:
        start, end = tl.where(group > 0, ragged_size, 0), ragged_size
    return start, tl.where(group < s.groups, end, ragged_size)


@triton.jit
def span(t, s, ragged_size, group, C: tl.constexpr):
    """A group's start and end, in order and within bounds whatever the offsets hold."""
    start, end = _offsets(t, s, ragged_size, group, C)
    start = tl.minimum(tl.maximum(start, 0), ragged_size)
    return start.to(tl.int32), tl.minimum(tl.maximum(end, start), ragged_size).to(tl.int32)


@triton.jit
def check_offsets(t, s, ragged_size, groups, C: tl.constexpr):
    if C.has_offsets and not C.routed:  # noqa: SIM102  The outer test is made at compile time.
        if tl.program_id(0) == 0:
            start, end = _offsets(t, s, ragged_size, groups, C)
            report_first(
                s.mailbox, BAD_OFFSET, (groups < s.groups) & ((end < start) | (end > ragged_size)), groups, end
            )


@triton.jit
def count_tiles(t, s, ragged_size, groups, C: tl.constexpr):
    """The running count of tiles at the end of each of `groups`, which is a range that covers them all."""
    if C.ragged_k:
        tile_ends = tl.minimum(groups + 1, s.groups) * ((s.dense_size + C.rows - 1) // C.rows * s.column_tiles)
    else:
        start, end = span(t, s, ragged_size, groups, C)
        tile_ends = tl.cumsum(tl.where(groups < s.groups, tl.cdiv(end - start, C.rows), 0), 0) * s.column_tiles
    return tile_ends


@triton.jit
def locate(t, s, ragged_size, tile_ends, tile, C: tl.constexpr):
    """The `Place` of the tile with this number. Past the last tile, the group is G."""
    passed = tile_ends <= tile
    group = tl.minimum(tl.sum(passed.to(tl.int32), 0), s.groups)
    index = tile - tl.max(tl.where(passed, tile_ends, 0), 0)
    start, end = span(t, s, ragged_size, group, C)
    row_tiles = ((s.dense_size if C.ragged_k else end - start) + C.rows - 1) // C.rows
    band, within = index // (BAND * s.column_tiles), index % (BAND * s.column_tiles)
    height = tl.maximum(tl.minimum(row_tiles - band * BAND, BAND), 1)
    return Place(group, start, end - start, (band * BAND + within % height) * C.rows, within // height * C.columns)


@triton.jit
def token_rows(t, rows, mask, C: tl.constexpr):
    """Which of moe's tokens these rows are."""
    return tl.load(t.offsets + rows, mask, 0) // C.gather


@triton.jit
def source_rows(t, rows, mask, C: tl.constexpr):
    """The rows of src that make these rows of dst."""
    return token_rows(t, rows, mask, C) if C.gather and not C.ragged_k else rows


@triton.jit
def strip(s, column, index, WIDTH: tl.constexpr, C: tl.constexpr):
    """The first column and the bound of the index-th strip of weights behind dst's columns from `column` on.

    With a gate, strips go in pairs, and each pair makes WIDTH columns of dst.
    """
    if not C.gated:
        first, bound = column + index * WIDTH, s.columns
    elif C.gate.interleaved:
        first, bound = 2 * column + index * WIDTH, 2 * s.columns
    else:
        first, bound = column + index // 2 * WIDTH + index % 2 * s.columns, (1 + index % 2) * s.columns
    return first, bound
