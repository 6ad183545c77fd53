"""Post-op chains on f32 blocks, for Triton and Gluon kernels alike. backends/gpu/chain.py makes the arguments.

STEPS     kind, alg, other and cond of each step, in turn; the last two are positions in `operands`, or -1
          The alg "quantize" is a div whose result is about to be rounded to 8 bits or fewer
numbers   alpha and beta of each step, in turn
"""

import triton
import triton.language as tl

from . import elementary as fn
from .convert import widen
from .eltwise import derivative, eltwise


@triton.jit
def compare(a, b, ALG: tl.constexpr):
    if ALG == "ge":
        holds = a >= b
    elif ALG == "gt":
        holds = a > b
    elif ALG == "le":
        holds = a <= b
    elif ALG == "lt":
        holds = a < b
    elif ALG == "eq":
        holds = a == b
    else:
        tl.static_assert(ALG == "ne", "unknown binary algorithm")
        holds = a != b
    return holds


@triton.jit
def binary(a, b, cond, ALG: tl.constexpr):
    if ALG == "add":
        y = a + b
    elif ALG == "sub":
        y = a - b
    elif ALG == "mul":
        y = a * b
    elif ALG == "quantize" and b.numel < a.numel:
        y = fn.quotient_by_few(a, b)
    elif ALG == "div" or ALG == "quantize":
        y = tl.div_rn(a, b)
    elif ALG == "min":
        y = fn.minimum(a, b)
    elif ALG == "max":
        y = fn.maximum(a, b)
    elif ALG == "select":
        y = tl.where(cond != 0.0, a, b)
    else:
        y = tl.where(compare(a, b, ALG), 1.0, 0.0)
    return y


@triton.jit
def apply_step(r, other, cond, alpha, beta, KIND: tl.constexpr, ALG: tl.constexpr, FAST: tl.constexpr):
    """One step of core/chain.py. `other` and `cond` are f32 blocks that broadcast to r, or None."""
    if KIND == "eltwise":
        r = eltwise(r, alpha, beta, ALG, FAST)
    elif KIND == "binary":
        r = binary(r, tl.cast(alpha, tl.float32) if other is None else other * beta, cond, ALG)
    elif KIND == "sum":
        r += (other - beta) * alpha
    elif KIND == "prelu":
        r = tl.where(r > 0.0, r, r * other)
    else:
        r = derivative(r, alpha, beta, ALG, KIND == "derivative_from_dst", FAST)
    return r


@triton.jit
def _load_for_tile(operands, strides, INDEX: tl.constexpr, tile):
    """A scalar, a row, a column or a whole tile: as little as the operand varies."""
    rows, columns, row_mask, column_mask, group = tile
    pointers = operands[INDEX]
    if strides[3 * INDEX] is not None:
        pointers += group * strides[3 * INDEX]
    if strides[3 * INDEX + 1] is not None:
        pointers += rows.to(tl.int64) * strides[3 * INDEX + 1]
    if strides[3 * INDEX + 2] is not None:
        pointers += columns.to(tl.int64) * strides[3 * INDEX + 2]

    if strides[3 * INDEX + 1] is None:
        values = tl.load(pointers) if strides[3 * INDEX + 2] is None else tl.load(pointers, column_mask)
    else:
        values = tl.load(pointers, row_mask if strides[3 * INDEX + 2] is None else row_mask & column_mask)
    return widen(values)


@triton.jit
def apply_to_tile(
    r, rows, columns, row_mask, column_mask, group, operands, strides, numbers,
    STEPS: tl.constexpr, FAST: tl.constexpr = False,
):  # fmt: skip
    """The chain over a tile of a matrix. What comes out where a mask is false is unspecified.

    rows, columns   indices that broadcast to r, either way round: [M, 1] and [1, N], or [1, M] and [N, 1]
    group           a scalar, which must be in range
    strides         for each operand, its stride by group, by row and by column; None where it does not vary
    """
    tile = (rows, columns, row_mask, column_mask, tl.cast(group, tl.int64))
    for i in tl.static_range(len(STEPS) // 4):
        r = apply_step(
            r,
            None if STEPS[4 * i + 2] < 0 else _load_for_tile(operands, strides, STEPS[4 * i + 2], tile),
            None if STEPS[4 * i + 3] < 0 else _load_for_tile(operands, strides, STEPS[4 * i + 3], tile),
            numbers[2 * i], numbers[2 * i + 1], tl.constexpr(STEPS[4 * i]), tl.constexpr(STEPS[4 * i + 1]), FAST,
        )  # fmt: skip
    return r
