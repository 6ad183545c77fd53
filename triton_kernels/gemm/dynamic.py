"""Activations to 8 bits on the fly."""

import triton
import triton.language as tl

from ..common.convert import narrow, widen
from ..common.signals import wait_for_previous_kernel
from .ordered import COUNTERS, clear_counters, depth_at, padded, pointers_into


@triton.jit
def _load(row, stride, columns, width):
    return widen(tl.load(row + columns.to(tl.int64) * stride, columns < width, 0.0))


@triton.jit
def magnitudes(x):
    """As integers, which order as the floats do, with NaN on top."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest, LIMIT: tl.constexpr):
    return tl.div_rn(largest.to(tl.float32, bitcast=True), LIMIT)


@triton.jit
def _codes(x, scales, TYPE: tl.constexpr):
    """A block shares one reciprocal. A step with the exact remainder then rounds each quotient as a division would."""
    boost = tl.where(scales < 2.0**-60, 2.0**64, 1.0)  # Or the reciprocal could overflow, and the remainder underflow.
    x, scales = x * boost, tl.where(scales == 0.0, 1.0, scales * boost)
    reciprocals = tl.div_rn(1.0, scales)
    estimates = x * reciprocals
    return narrow(tl.fma(tl.fma(-estimates, scales, x), reciprocals, estimates), TYPE)


@triton.jit
def requantized(blocks, TYPE: tl.constexpr, LIMIT: tl.constexpr):
    """What is left of each row of `blocks`, in f32, once it has been quantized with a scale of its own."""
    scales = scale_for(tl.max(magnitudes(blocks), 1), LIMIT)[:, None]
    return widen(_codes(blocks, scales, TYPE)) * scales


@triton.jit
def row_of_copy(routing, count, row, choice, COPIES: tl.constexpr):
    slot = row * COPIES + choice
    return slot if routing is None else tl.load(routing + count + slot)


@triton.jit
def _store(codes, values, count, row, positions, width, ORDERED: tl.constexpr):
    if ORDERED:
        tl.store(pointers_into(codes, count, row, positions), values, positions < padded(width))
    else:
        tl.store(codes + row.to(tl.int64) * width + positions, values, positions < width)


@triton.jit(do_not_specialize=["count"])
def quantize_rows(
    codes, scales, src, routing, strides, count, width,
    LIMIT: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, COPIES: tl.constexpr, ORDERED: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """To `count` rows of codes, dense or as ordered.py describes. Each row of src makes so many COPIES, which
    go where moe's routing says, or else side by side.

    `scales` is [blocks, count], with a block for each BLOCK columns, or for the whole row if that is None.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    RUN: tl.constexpr = WIDTH if BLOCK is None else BLOCK
    pieces = tl.maximum((width + WIDTH - 1) // WIDTH, 1)
    row, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    start = src + row.to(tl.int64) * strides[0]
    blocks = piece * (WIDTH // RUN) + tl.arange(0, WIDTH // RUN)[:, None]
    positions = blocks * RUN + tl.arange(0, RUN)[None, :]
    x = _load(start, strides[1], depth_at(positions, 8) if ORDERED else positions, width)
    largest = magnitudes(x)
    if BLOCK is None:
        for other in range(1, pieces):
            columns = (piece + other) % pieces * WIDTH + tl.arange(0, WIDTH)[None, :]
            largest = tl.maximum(largest, magnitudes(_load(start, strides[1], columns, width)))
    found = scale_for(tl.max(largest, 1), LIMIT)[:, None]
    values = _codes(x, found, codes.dtype.element_ty)
    has_scale = blocks == 0 if BLOCK is None else blocks * RUN < width
    for choice in tl.static_range(COPIES):
        copy = row_of_copy(routing, count, row, choice, COPIES)
        tl.store(scales + blocks.to(tl.int64) * count + copy, found, has_scale)
        _store(codes, values, count, copy, positions, width, ORDERED)
    if ORDERED:
        clear_counters(codes, count, width, tl.arange(0, COUNTERS))
