"""The kernels of eltwise, binary and reorder: one loop nest, and one table of sums. See tile.py for the geometry."""

import triton
import triton.language as tl

from ..common import codes
from ..common.chain import apply_step
from ..common.convert import narrow, widen
from . import access, integers
from .tile import digits, flip, locate, place, value
from .weave import weave


@triton.jit
def _is_data(where, padding):
    """`padding` is the value of the innermost counter at which zeros begin, and that counter as an operand.

    In that order: in an else-branch, Triton 3.6 loses the constants of a nested tuple unless one comes last.
    """
    counter, _ = locate(where, padding[1])
    return counter < value(padding[0], counter.dtype)


@triton.jit
def _load(pointer, program, axes, operand, padding, CODE: tl.constexpr, VECTORS: tl.constexpr):
    RUN: tl.constexpr = operand.run if VECTORS else 1
    where = place(program, axes, operand.flipped, operand.along, RUN)
    starts, mask = locate(where, operand)
    if padding is not None:
        starts, mask = tl.broadcast(starts, mask & _is_data(where, padding))
    stored = access.load(pointer, starts, mask, operand.along, RUN, codes.is_half(CODE))
    if operand.woven:
        stored = flip(weave(flip(stored, True), operand.woven, False), True)
    return flip(stored, operand.flipped)


@triton.jit
def _store(pointer, program, axes, operand, padding, stored, CODE: tl.constexpr, VECTORS: tl.constexpr):
    RUN: tl.constexpr = operand.run if VECTORS else 1
    if padding is not None:
        stored = tl.where(_is_data(place(program, axes, False, 0, 1), padding), stored, tl.zeros_like(stored))
    if operand.woven:
        stored = tl.broadcast_to(stored, (axes[2].extent, axes[1].extent, axes[0].extent))
        stored = weave(stored, operand.woven, True)
    starts, mask = locate(place(program, axes, False, operand.along, RUN), operand)
    access.store(pointer, starts, mask, stored, operand.along, RUN, codes.is_half(CODE))


@triton.jit
def _input(inputs, CODES: tl.constexpr, POSITION: tl.constexpr):
    return codes.decode(inputs[POSITION], tl.constexpr(CODES[1 + POSITION]))


@triton.jit
def _in_floats(inputs, numbers, STEPS: tl.constexpr, CODES: tl.constexpr, FAST: tl.constexpr):
    r = widen(_input(inputs, CODES, 0))
    for i in tl.static_range(len(STEPS) // 4):
        r = apply_step(
            r,
            None if STEPS[4 * i + 2] < 0 else widen(_input(inputs, CODES, 1 + STEPS[4 * i + 2])),
            None if STEPS[4 * i + 3] < 0 else widen(_input(inputs, CODES, 1 + STEPS[4 * i + 3])),
            numbers[2 * i], numbers[2 * i + 1], tl.constexpr(STEPS[4 * i]), tl.constexpr(STEPS[4 * i + 1]), FAST,
        )  # fmt: skip
    return r


@triton.jit
def _in_integers(inputs, STEPS: tl.constexpr, CODES: tl.constexpr):
    r = _input(inputs, CODES, 0)
    if len(STEPS) == 0:
        r = r.to(integers.holding(r.dtype, r.dtype))
    else:
        cond = None if STEPS[3] < 0 else widen(_input(inputs, CODES, 2))
        r = integers.binary(r, _input(inputs, CODES, 1), cond, tl.constexpr(STEPS[1]))
    return r


@triton.jit
def _walk_tile(
    tensors, program, axes, operands, padding, numbers,
    ARITHMETIC: tl.constexpr, STEPS: tl.constexpr, FAST: tl.constexpr, CODES: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    inputs = ()  # All are requested before any is used: a step with a branch in it would hold the later ones back.
    for i in tl.static_range(1, len(tensors)):
        inputs += (_load(tensors[i], program, axes, operands[i], padding, tl.constexpr(CODES[i]), VECTORS),)

    TYPE: tl.constexpr = tensors[0].dtype.element_ty
    if ARITHMETIC == "":
        stored = inputs[0]
    elif ARITHMETIC == "f32":
        r = _in_floats(inputs, numbers, STEPS, CODES, FAST)
        stored = narrow(r, TYPE) if CODES[0] == "" else codes.encode(r, tl.constexpr(CODES[0]))
    else:
        r = _in_integers(inputs, STEPS, CODES)
        stored = integers.narrow(r, TYPE) if CODES[0] == "" else codes.encode(widen(r), tl.constexpr(CODES[0]))
    _store(tensors[0], program, axes, operands[0], padding, stored, tl.constexpr(CODES[0]), VECTORS)


@triton.jit
def walk_nest(
    tensors, program_counts, axes, operands, padding, numbers,
    ARITHMETIC: tl.constexpr, STEPS: tl.constexpr, FAST: tl.constexpr, CODES: tl.constexpr,
    RAGGED: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dst = convert(chain(src)). `tensors`, `operands` and CODES have dst, src and the chain's operands.

    ARITHMETIC   "f32", "s64" for exact integers, or "" for a copy
    CODES        the name of a type that Triton lacks, or ""
    RAGGED       whether the data may end within a vector, so that the last program takes an element at a time
    """
    program = digits(tl.program_id(0).to(INDEX), program_counts)
    if RAGGED and tl.program_id(0) == tl.num_programs(0) - 1:
        _walk_tile(tensors, program, axes, operands, padding, numbers, ARITHMETIC, STEPS, FAST, CODES, False)
    else:
        _walk_tile(tensors, program, axes, operands, padding, numbers, ARITHMETIC, STEPS, FAST, CODES, True)


@triton.jit
def fill_table(dst, axes, operand, steps, start, FACTOR: tl.constexpr, INDEX: tl.constexpr):
    """Each row's entry is FACTOR times the sum of s8 `dst` over the columns, whose tiles number `steps`."""
    block, step = tl.program_id(0).to(INDEX), tl.cast(0, INDEX)
    sums = flip(tl.zeros((axes[2].extent, axes[1].extent, 1), tl.int32), operand.flipped)
    while step < value(steps, INDEX):
        starts, mask = locate(place((step, block), axes, operand.flipped, operand.along, operand.run), operand)
        live = locate(place((step, block), axes, operand.flipped, 0, 1), operand)[1]
        sums += tl.where(live, access.load(dst, starts, mask, operand.along, operand.run), 0)
        step += 1
    entries = FACTOR * tl.sum(sums, 0 if operand.flipped else 1)

    # A byte at a time, since the caller's buffer may start anywhere.
    rows, byte = (block * axes[2].extent + tl.arange(0, axes[2].extent))[:, None], tl.arange(0, 4)[None, :]
    table = dst + value(start, tl.int64) + 4 * rows.to(tl.int64)
    tl.store(table + byte, (entries >> (8 * byte)).to(tl.int8), rows < value(axes[2].size, INDEX))
