"""Tiles of either factor through pointers, in any strides.

A factor is a `Stored`. Its data and each table have strides by group, by `outer` index and by `inner` index.
"""

import triton
import triton.language as tl

from ..common.codes import e4m3_values
from .decode import decode, prepare, scale_values, spread
from .words import decode_words


@triton.jit
def _rows(pointer, strides, group, outer):
    return pointer + (tl.cast(group, tl.int64) * strides.group + outer.to(tl.int64) * strides.outer)


@triton.jit
def typed(loaded, TYPE: tl.constexpr):
    """A GPU with no fp8 is given e4m3 as bytes."""
    return e4m3_values(loaded.to(tl.int32)) if TYPE == "f8_e4m3" and loaded.dtype.is_uint8() else loaded


@triton.jit
def _load_codes(data, strides, region, INNER: tl.constexpr, EVEN: tl.constexpr, SIDE: tl.constexpr):
    """In the units that the decoder takes: elements, bytes of two codes, or words."""
    group, outer, outer_mask, first, end = region
    UNIT: tl.constexpr = (2 if SIDE.paired else 1) * (4 if SIDE.decoder == "words_to_f32" else 1)
    rows, inner = _rows(data, strides, group, outer), tl.arange(0, INNER // UNIT)
    if SIDE.decoder == "words_to_f32":
        rows = rows.to(tl.pointer_type(tl.int32))
    pointers = rows[:, None] + inner.to(tl.int64)[None, :] * strides.inner
    mask = outer_mask[:, None] if EVEN else outer_mask[:, None] & (inner < (end - first) // UNIT)[None, :]
    return typed(tl.load(pointers + tl.cast(first // UNIT, tl.int64) * strides.inner, mask, 0.0), SIDE.stored)


@triton.jit
def load_runs(pointer, strides, region, INNER: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    """One entry for each stretch of the tile that lies within a block."""
    group, outer, outer_mask, first, end = region
    RUN: tl.constexpr = min(BLOCK.inner & -BLOCK.inner, INNER)
    runs = tl.arange(0, INNER // RUN)
    entries = first // RUN + runs if BLOCK.inner == RUN else (first + runs * RUN) // BLOCK.inner
    mask = outer_mask[:, None] if EVEN else outer_mask[:, None] & (first + runs * RUN < end)[None, :]
    rows = entry_pointers(pointer, strides, group, outer, BLOCK)
    return tl.load(rows[:, None] + entries.to(tl.int64)[None, :] * strides.inner, mask, 0.0)


@triton.jit
def _scaled(entries, second, strides, region, INNER: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    """A table's runs in f32, times those of its second level, if it has one."""
    values = scale_values(entries)
    if second is not None:
        factors = scale_values(load_runs(second, strides, region, INNER, EVEN, BLOCK))
        RUNS: tl.constexpr = max(values.shape[1], factors.shape[1])
        values = spread(values, RUNS) * spread(factors, RUNS)
    return values


@triton.jit
def load_tile(factor, strides, region, INNER: tl.constexpr, EVEN: tl.constexpr, SIDE: tl.constexpr, C: tl.constexpr):
    """A tile [outer, INNER] ready to multiply, with zeros outside the factor.

    region  group (one, or one for each outer index), outer indices, their mask, first inner index, end of those
    EVEN    the tile cannot pass that end
    """
    codes = _load_codes(factor.data, strides.data, region, INNER, EVEN, SIDE)
    scales = None
    if SIDE.scaled == "decode":
        scales = load_runs(factor.scales, strides.scales, region, INNER, EVEN, SIDE.scale_block)
        scales = typed(scales, SIDE.stored_scales)
    zero_points = None
    if factor.zero_points is not None:
        zero_points = load_runs(factor.zero_points, strides.zero_points, region, INNER, EVEN, SIDE.zero_block)
    offsets = None
    if SIDE.has_further:
        scales = _scaled(scales, factor.second_scales, strides.further[0], region, INNER, EVEN, SIDE.second_block)
        if factor.float_offsets is not None:
            offsets = load_runs(factor.float_offsets, strides.further[1], region, INNER, EVEN, SIDE.offset_block)
            offsets = _scaled(
                offsets, factor.offset_scales, strides.further[2], region, INNER, EVEN, SIDE.offset_scale_block
            )
    if SIDE.decoder == "words_to_f32":
        tile = decode_words(codes, scales, zero_points, offsets, tl.num_programs(1) - 1, SIDE)
    elif offsets is not None:
        values = decode(codes, prepare(scales, zero_points, SIDE), SIDE, tl.float32)
        tile = (values + spread(offsets, INNER)).to(C.operand)
    else:
        tile = decode(codes, prepare(scales, zero_points, SIDE), SIDE, C.operand)
    return tile


@triton.jit
def entry_pointers(table, strides, group, outer, BLOCK: tl.constexpr):
    """To the scales or zero points of these outer indices, at depth 0. Gluon kernels can call this and the rest."""
    return _rows(table, strides, group, outer // BLOCK.outer)


@triton.jit
def entry_offset(strides, k, BLOCK: tl.constexpr):
    return tl.cast(k // BLOCK.inner, tl.int64) * strides.inner


@triton.jit
def load_scales(factor, strides, group, indices, k, mask, SIDE: tl.constexpr):
    """As f32, the scales of these rows of src or columns of weights at depth k."""
    pointers = entry_pointers(factor.scales, strides.scales, group, indices, SIDE.scale_block)
    entries = tl.load(pointers + entry_offset(strides.scales, k, SIDE.scale_block), mask, 0.0)
    return scale_values(typed(entries, SIDE.stored_scales))
