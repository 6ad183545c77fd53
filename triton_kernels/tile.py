"""A tile of a loop nest: where its elements lie in each operand. backends/gpu/tiling.py makes the arguments.

A tile is [rows, columns, lanes]. Each of those axes is a flat index over some of the nest's loops, and the program's
number is one over the tiles and the remaining loops. So no shape leaves threads idle, and none is compiled in.

number    (value,) for a constant, or (unit, 2 * n + 3) for n * unit. Triton compiles again for an integer in a
          tuple that is 1 or a multiple of 16, and this code never is. The unit tells it which accesses are aligned
axis      (extent, which digit of the program's number counts its tiles or -1, the counts of its loops)
operand   (offset, strides over the program's loops, over lanes, over columns, over rows); () where it does not vary
"""

import triton
import triton.language as tl


@triton.jit
def value(number, INDEX: tl.constexpr):
    return tl.cast(number[0], INDEX) if len(number) == 1 else ((number[1] >> 1) - 1).to(INDEX) * number[0]


@triton.jit
def digits(index, counts):
    """The counter of each loop, innermost first, and whether the unsigned `index` is within them."""
    found = ()
    for i in tl.static_range(len(counts) - 1):
        count = value(counts[i], index.dtype)
        found += (index % count,)
        index = index // count
    return found + (index,), index < value(counts[len(counts) - 1], index.dtype)  # noqa: RUF005


@triton.jit
def _along(axis, program, DIM: tl.constexpr):
    index = tl.arange(0, axis[0]).to(program[0].dtype)
    if axis[1] >= 0:
        index += program[axis[1]] * axis[0]
    return digits(
        index[:, None, None] if DIM == 0 else index[None, :, None] if DIM == 1 else index[None, None, :], axis[2]
    )


@triton.jit
def place(program, axes, FLIPPED: tl.constexpr):
    """Counters and masks by axis. Threads run along the last dimensions, so a flipped tile is [columns, rows, lanes]."""
    return (
        (program, True),
        _along(axes[0], program, 2),
        _along(axes[1], program, 0 if FLIPPED else 1),
        _along(axes[2], program, 1 if FLIPPED else 0),
    )


@triton.jit
def locate(where, operand):
    """An operand's offsets and mask at a `place`. They have extent 1 along the axes over which it does not vary."""
    INDEX: tl.constexpr = tl.int64 if where[0][0][0].dtype.is_uint64() else tl.int32
    offsets, mask = tl.full((1, 1, 1), 0, INDEX) + value(operand[0], INDEX), tl.full((1, 1, 1), True, tl.int1)
    for axis in tl.static_range(4):
        if len(operand[1 + axis]) > 0:
            offsets += _dot(where[axis][0], operand[1 + axis], INDEX)
            if axis > 0:
                mask &= where[axis][1]
    return offsets, mask


@triton.jit
def _dot(counters, strides, INDEX: tl.constexpr):
    total = counters[0].to(INDEX) * value(strides[0], INDEX)
    for i in tl.static_range(1, len(strides)):
        total += counters[i].to(INDEX) * value(strides[i], INDEX)
    return total
