"""A tile's sums to memory through pointers, in any strides."""

import triton
import triton.language as tl

from .finish import finish, finish_pair, rescale
from .low_rank import add_low_rank
from .schedule import Masked, strip


@triton.jit
def strip_columns(s, column, INDEX: tl.constexpr, C: tl.constexpr):
    first, bound = strip(s, column, INDEX, C.columns, C)
    indices = first + tl.arange(0, C.columns)[None, :]
    return Masked(indices, indices < bound)


@triton.jit
def store_block(pointer, strides, group, rows, columns, values):
    offsets = rows.indices.to(tl.int64) * strides.outer + columns.indices.to(tl.int64) * strides.inner
    tl.store(pointer + tl.cast(group, tl.int64) * strides.group + offsets, values, rows.mask & columns.mask)


@triton.jit
def _dst_columns(s, column, C: tl.constexpr):
    indices = column + tl.arange(0, C.columns)[None, :]
    return Masked(indices, indices < s.columns)


@triton.jit
def store_tile(sums, t, s, group, rows, column, C: tl.constexpr):
    """`sums` has a block [rows, C.columns] for each strip."""
    TYPE: tl.constexpr = t.dst.dtype.element_ty
    values = ()
    for i in tl.static_range(len(sums)):
        columns = strip_columns(s, column, i, C)
        value = rescale(sums[i], t, s, group, rows, columns, C)
        if t.thin is not None:
            value = add_low_rank(value, t, s, group, rows, columns, C)
        values += (value,)
        if t.saved is not None:
            store_block(t.saved, s.saved, 0, rows, columns, values[i].to(TYPE))
    columns = _dst_columns(s, column, C)
    if C.gated:
        result = finish_pair(values[0], values[1], TYPE, C.gate)
    else:
        result = finish(values[0], t, s, group, rows, columns, TYPE, C)
    store_block(t.dst, s.dst, group, rows, columns, result)


@triton.jit
def clear_tile(t, s, rows, column, C: tl.constexpr):
    """For rows of no group."""
    if C.clears_tail:
        store_block(t.dst, s.dst, 0, rows, _dst_columns(s, column, C), 0.0)
    if t.saved is not None:
        for i in tl.static_range(C.strips):
            store_block(t.saved, s.saved, 0, rows, strip_columns(s, column, i, C), 0.0)
