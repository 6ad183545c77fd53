"""`w4a8` for 8-bit tensor cores, with one sum of s32 for each result along the whole of K.

A column of the weights has one unit, in which the product's kernel rounds them to s8 as it decodes them. A row of src
has a unit for each block, so that an outlier coarsens only its own. Those differ by powers of two, and so the kernel
takes its sums from one block's unit to the next's with a shift.
"""

import triton
import triton.language as tl

from ..common.convert import widen
from ..common.elementary import ROUNDER, power_of_two, ratio
from ..common.signals import wait_for_previous_kernel
from .decode import scale_values, spread
from .dynamic import magnitudes, row_of_copy
from .load import load_runs, typed
from .ordered import COUNTERS, ROUND, RUN, clear_counters, padded, pointers_into

BLOCK = tl.constexpr(256)
FRACTION = tl.constexpr(16)  # A block's scale is a whole number of such parts of its column's unit.
NO_SHIFT = tl.constexpr(32)  # A sum is shifted to the right from the upper half of 64 bits, and so can go either way.
MOST_HALVINGS = tl.constexpr(16)


@triton.jit
def column_units(t, units, s, columns, C: tl.constexpr):
    """The least that keep every weight within s8, though its scale be rounded up."""
    wait_for_previous_kernel(C.dependent_launch)
    tiles = (columns + C.rows - 1) // C.rows
    group = tl.program_id(0) // tiles
    own = tl.program_id(0) % tiles * C.rows + tl.arange(0, C.rows)
    largest = tl.zeros((C.rows, C.depth // RUN), tl.int32)
    for k in range(0, s.dense_size, C.depth):
        region = group, own, own < columns, k, s.dense_size
        scales = load_runs(t.weights.scales, s.weights.scales, region, C.depth, C.even_k, C.weights.scale_block)
        scales, reaches = spread(scale_values(typed(scales, C.weights.stored_scales)), C.depth // RUN), 15.0
        if t.weights.zero_points is not None:
            zeros = load_runs(
                t.weights.zero_points, s.weights.zero_points, region, C.depth, C.even_k, C.weights.zero_block
            )
            zeros = spread(widen(zeros), C.depth // RUN)
            reaches = tl.maximum(zeros, 15.0 - zeros)
        largest = tl.maximum(largest, magnitudes(scales * ratio(reaches, 127.0 - reaches * (0.5 / FRACTION), True)))
    least = magnitudes(tl.full((), 2.0**-118, tl.float32))  # Its reciprocal is finite.
    found = tl.maximum(tl.max(largest, 1), least).to(tl.float32, bitcast=True)
    tl.store(units + group.to(tl.int64) * columns + own, found, own < columns)


@triton.jit
def _halvings(x):
    """Each row's largest magnitude, and how often each block's unit halves that of the block which has it.

    No unit is finer than 2^-23 of the row's absolute sum. That keeps any sum of products within s32.
    """
    by_block = tl.max(tl.abs(x), 2)
    least = tl.sum(tl.sum(tl.abs(x) * 2.0**-MOST_HALVINGS, 2), 1, keep_dims=True)
    largest = tl.max(by_block, 1, keep_dims=True) + 0.0 * least  # A maximum drops NaN, and a sum keeps it.
    binades = (magnitudes(largest) - magnitudes(tl.maximum(by_block, least))) >> 23
    return largest, tl.minimum(tl.maximum(binades, 0), MOST_HALVINGS)


@triton.jit(do_not_specialize=["count"])
def round_rows(
    codes, units, src, routing, strides, count, width,
    ROWS: tl.constexpr, BLOCKS: tl.constexpr, COPIES: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """To `count` ordered rows of s8. Each row of src makes so many COPIES, which go where moe's routing says.

    `units` is [blocks, count]. It has the last block's unit, and for each other the bits of the shift that follows it.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], count // COPIES - 1)
    blocks, depths = tl.arange(0, BLOCKS)[None, :], tl.arange(0, BLOCKS * BLOCK)[None, :]
    x = tl.load(src + rows.to(tl.int64) * strides[0] + depths.to(tl.int64) * strides[1], depths < width, 0.0)
    x = widen(x).reshape((ROWS, BLOCKS, BLOCK))
    largest, halvings = _halvings(x)
    unit, last = largest * (1.0 / 127.0), (width - 1) // BLOCK
    boost = tl.where(largest < 2.0**-60, 2.0**64, 1.0)  # Or the inverse could overflow.
    inverse = 127.0 / tl.maximum(largest * boost, 2.0**-100)
    values = tl.fma(x * (boost * power_of_two(halvings))[:, :, None], inverse[:, :, None], ROUNDER)
    values = values.to(tl.int32, bitcast=True).to(tl.int8)
    # A word of 4-bit codes gives codes 0, 1, 4 and 5 in one register, and the others in the next.
    values = values.reshape((ROWS * BLOCKS * BLOCK // ROUND, 4, 4, 2, 2, 2)).permute((0, 2, 4, 1, 3, 5))
    following = tl.gather(halvings, tl.minimum(blocks + 1, last).broadcast_to(halvings.shape), 1)
    shifts = (halvings - following + NO_SHIFT).to(tl.float32, bitcast=True)
    entries = tl.where(blocks == last, unit * power_of_two(-halvings), shifts)
    for choice in tl.static_range(COPIES):
        copies = row_of_copy(routing, count, rows, choice, COPIES)
        tl.store(units + blocks.to(tl.int64) * count + copies, entries, blocks <= last)
        pointers = pointers_into(codes, count, copies, depths)
        tl.store(pointers, values.reshape((ROWS, BLOCKS * BLOCK)), depths < padded(width))
    clear_counters(codes, count, width, tl.arange(0, COUNTERS))
