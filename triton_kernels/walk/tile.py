"""A tile of a loop nest: where its elements lie in each operand. backends/gpu/walk/geometry.py makes the arguments.

A tile is [rows, columns, lanes]. Each of those axes is a flat index over some of the nest's loops, and the program's
number is one over the tiles and the remaining loops. So no shape leaves threads idle, and none is compiled in.

number    2 * n + 3, for n. Triton compiles again for an integer in a tuple that is 1 or a multiple of 16
count     a number and its reciprocal, which is a multiplier << 8 | a shift << 1 | 1
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Number: TypeAlias = int | tl.constexpr


class Axis(NamedTuple):
    extent: tl.constexpr
    digit: tl.constexpr  # Which digit of the program's number counts its tiles, or -1.
    size: Number
    counts: tuple[tuple[Number, int], ...]  # Of all its loops but the last.


class Operand(NamedTuple):
    offset: Number
    strides: tuple[
        tuple[Number, ...], ...
    ]  # Over the program's loops, lanes, columns and rows; () where it does not vary.
    flipped: tl.constexpr  # These three are `place`'s arguments.
    along: tl.constexpr
    run: tl.constexpr
    woven: tl.constexpr  # The channels that it interleaves, or 0: see weave.py.


@triton.jit
def value(number, INDEX: tl.constexpr):
    return tl.cast((number >> 1) - 1, INDEX)


@triton.jit
def digits(index, counts):
    """The counter of each loop, innermost first, for an unsigned `index`."""
    found = ()
    for i in tl.static_range(len(counts)):
        count, reciprocal = value(counts[i][0], index.dtype), tl.cast(counts[i][1], tl.uint64)
        if index.dtype.is_uint64():
            rest = index // count
        else:
            multiplier = (reciprocal >> 8) & 0xFFFFFFFF
            rest = ((index.to(tl.uint64) * multiplier) >> ((reciprocal >> 1) & 63)).to(tl.uint32)
        found += (index - rest * count,)
        index = rest
    return found + (index,)  # noqa: RUF005


@triton.jit
def _along(axis, program, DIM: tl.constexpr, ALONG: tl.constexpr, RUN: tl.constexpr):
    STEP: tl.constexpr = RUN if DIM == ALONG else 1
    index = tl.arange(0, axis.extent // STEP).to(program[0].dtype) * STEP
    if axis.digit >= 0:
        index += program[axis.digit] * axis.extent
    index = index[:, None, None] if DIM == 0 else index[None, :, None] if DIM == 1 else index[None, None, :]
    return digits(index, axis.counts), index < value(axis.size, index.dtype)


@triton.jit
def place(program, axes, FLIPPED: tl.constexpr, ALONG: tl.constexpr, RUN: tl.constexpr):
    """Counters and mask by axis, for the first element of each vector: RUN elements of dimension ALONG.

    A flipped tile is [columns, rows, lanes].
    """
    return (
        (program, True),
        _along(axes[0], program, 2, ALONG, RUN),
        _along(axes[1], program, 0 if FLIPPED else 1, ALONG, RUN),
        _along(axes[2], program, 1 if FLIPPED else 0, ALONG, RUN),
    )


@triton.jit
def flip(x, FLIPS: tl.constexpr):
    return tl.permute(x, (1, 0, 2)) if FLIPS else x


@triton.jit
def locate(where, operand):
    """An operand's offsets and mask at a `place`. They have extent 1 along the axes over which it does not vary."""
    INDEX: tl.constexpr = tl.int64 if where[0][0][0].dtype.is_uint64() else tl.int32
    offsets, mask = tl.full((1, 1, 1), 0, INDEX) + value(operand.offset, INDEX), tl.full((1, 1, 1), True, tl.int1)
    for axis in tl.static_range(4):
        if len(operand.strides[axis]) > 0:
            offsets += _dot(where[axis][0], operand.strides[axis], INDEX)
            if axis > 0:
                mask &= where[axis][1]
    return offsets, mask


@triton.jit
def _dot(counters, strides, INDEX: tl.constexpr):
    total = counters[0].to(INDEX) * value(strides[0], INDEX)
    for i in tl.static_range(1, len(strides)):
        total += counters[i].to(INDEX) * value(strides[i], INDEX)
    return total
