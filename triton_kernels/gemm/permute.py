"""Rows whose columns are rearranged by their group's permutation, for weights that are stored in another order."""

import triton
import triton.language as tl

from ..common.signals import wait_for_previous_kernel
from .ordered import COUNTERS, clear_counters, in_order, padded, pointers_into
from .schedule import source_rows, span


@triton.jit
def _load_places(table, strides, group, columns, width):
    places = tl.load(table + tl.cast(group, tl.int64) * strides[0] + columns * strides[1], columns < width, 0)
    return tl.minimum(tl.maximum(places, 0), width - 1).to(tl.int32)


@triton.jit
def invert(inverse, table, strides, width, WIDTH: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr):
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    pieces = (width + WIDTH - 1) // WIDTH
    group, columns = tl.program_id(0) // pieces, tl.program_id(0) % pieces * WIDTH + tl.arange(0, WIDTH)
    places = _load_places(table, strides, group, columns, width)
    tl.store(inverse + group.to(tl.int64) * width + places, columns, columns < width)


@triton.jit
def _whose(t, s, ragged_size, row, id_strides, C: tl.constexpr):
    """A row's group, or any if it has none, and its row of src."""
    if id_strides is None:
        _, ends = span(t, s, ragged_size, tl.arange(0, C.group_lanes), C)
        group, source = tl.sum((ends <= row).to(tl.int32), 0), source_rows(t, row, row >= 0, C)
    else:
        group = tl.load(t.offsets + row // id_strides[2] * id_strides[0] + row % id_strides[2] * id_strides[1])
        source = row // C.gather if C.gather else row
    return tl.minimum(tl.maximum(group, 0), s.groups - 1), source


@triton.jit(do_not_specialize=["ragged_size"])
def permute_rows(
    t, dst, src, table, s, ragged_size, dst_strides, src_strides, table_strides, id_strides, width,
    SCATTERS: tl.constexpr, HOLDS_ROW: tl.constexpr, ORDERED: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Column i goes to column table[i] if it SCATTERS. Otherwise it comes from there.

    With `id_strides`, which end in top k, rows are moe's slots and `t.offsets` its ids. ORDERED rows are held, and
    stored as ordered.py describes.
    """
    wait_for_previous_kernel(C.dependent_launch)
    pieces = (width + C.depth - 1) // C.depth
    row, columns = tl.program_id(0) // pieces, tl.program_id(0) % pieces * C.depth + tl.arange(0, C.depth)
    group, source = _whose(t, s, ragged_size, row, id_strides, C)
    places = _load_places(table, table_strides, group, columns, width)
    origins = (columns if SCATTERS or HOLDS_ROW else places).to(tl.int64)
    x = tl.load(src + source.to(tl.int64) * src_strides[0] + origins * src_strides[1], columns < width)
    if HOLDS_ROW:
        x = tl.gather(x, places, 0)
    if ORDERED:
        x = in_order(tl.where(columns < width, x, 0.0)[None, :]).reshape(columns.shape)
        tl.store(pointers_into(dst, ragged_size, row, columns), x, columns < padded(width))
        clear_counters(dst, ragged_size, width, tl.arange(0, COUNTERS))
    else:
        targets = (places if SCATTERS else columns).to(tl.int64)
        tl.store(dst + row.to(tl.int64) * dst_strides[0] + targets * dst_strides[1], x, columns < width)
