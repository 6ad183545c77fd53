"""The kernels of eltwise, binary and reorder: one loop nest, and one table of sums. See tile.py for the geometry."""

import triton
import triton.language as tl

from . import codes, integers
from .chain import apply_step
from .convert import narrow, widen
from .tile import digits, locate, place, value


@triton.jit
def _is_data(where, padding):
    """`padding` is the innermost counter, located like an operand, and the value at which zeros begin."""
    counter, _ = locate(where, padding[0])
    return counter < value(padding[1], counter.dtype)


@triton.jit
def _load(pointer, where, operand, padding, CODE: tl.constexpr, FLIPPED: tl.constexpr):
    offsets, mask = locate(where, operand)
    if padding is not None:
        offsets, mask = tl.broadcast(offsets, mask & _is_data(where, padding))
    if CODE == "" or CODE == "e8m0":
        stored = tl.load(pointer + offsets, mask)
    else:
        stored = (tl.load(pointer + (offsets >> 1), mask) >> ((offsets & 1) * 4).to(tl.uint8)) & 15
    return tl.permute(stored, (1, 0, 2)) if FLIPPED else stored


@triton.jit
def _pairs(x):
    return tl.split(tl.reshape(x, (x.numel // 2, 2)))


@triton.jit
def _store(pointer, where, operand, stored, CODE: tl.constexpr):
    offsets, mask = locate(where, operand)
    if CODE == "" or CODE == "e8m0":
        tl.store(pointer + offsets, stored, mask)
    else:  # Neighbours in the tile share a byte.
        low, high = _pairs(tl.broadcast_to(stored, offsets.shape))
        tl.store(pointer + (_pairs(offsets)[0] >> 1), low | (high << 4), _pairs(mask)[0])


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
def walk_nest(
    tensors, program_counts, axes, operands, padding, numbers,
    ARITHMETIC: tl.constexpr, STEPS: tl.constexpr, FAST: tl.constexpr,
    CODES: tl.constexpr, FLIPPED: tl.constexpr, TRANSPOSES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dst = convert(chain(src)). `tensors`, `operands`, CODES and FLIPPED have dst, src and the chain's operands.

    ARITHMETIC   "f32", "s64" for exact integers, or "" for a copy
    CODES        the name of a type that Triton lacks, or ""
    FLIPPED      whether an input is read along the rows, and transposed in shared memory; TRANSPOSES if any is
    """
    program, _ = digits(tl.program_id(0).to(INDEX), program_counts)
    upright = place(program, axes, False)
    flipped = place(program, axes, True) if TRANSPOSES else None
    inputs = ()  # All are requested before any is used: a step with a branch in it would hold the later ones back.
    for i in tl.static_range(1, len(tensors)):
        where = flipped if FLIPPED[i] else upright
        inputs += (_load(tensors[i], where, operands[i], padding, tl.constexpr(CODES[i]), FLIPPED[i]),)

    TYPE: tl.constexpr = tensors[0].dtype.element_ty
    if ARITHMETIC == "":
        stored = inputs[0]
    elif ARITHMETIC == "f32":
        r = _in_floats(inputs, numbers, STEPS, CODES, FAST)
        stored = narrow(r, TYPE) if CODES[0] == "" else codes.encode(r, tl.constexpr(CODES[0]))
    else:
        r = _in_integers(inputs, STEPS, CODES)
        stored = integers.narrow(r, TYPE) if CODES[0] == "" else codes.encode(widen(r), tl.constexpr(CODES[0]))
    if padding is not None:
        stored = tl.where(_is_data(upright, padding), stored, tl.zeros_like(stored))
    _store(tensors[0], upright, operands[0], stored, tl.constexpr(CODES[0]))


@triton.jit
def fill_table(dst, axes, operand, steps, start, FACTOR: tl.constexpr, FLIPPED: tl.constexpr, INDEX: tl.constexpr):
    """Each row's entry is FACTOR times the sum of s8 `dst` over the columns, whose tiles number `steps`."""
    block, step = tl.program_id(0).to(INDEX), tl.cast(0, INDEX)
    sums = tl.zeros((axes[2][0], axes[1][0], 1), tl.int32)
    sums = tl.permute(sums, (1, 0, 2)) if FLIPPED else sums
    while step < value(steps, INDEX):
        offsets, mask = locate(place((step, block), axes, FLIPPED), operand)
        sums += tl.load(dst + offsets, mask, 0)
        step += 1
    entries = FACTOR * tl.sum(sums, 0 if FLIPPED else 1)

    # A byte at a time, since the caller's buffer may start anywhere.
    rows, byte = (block * axes[2][0] + tl.arange(0, axes[2][0]))[:, None], tl.arange(0, 4)[None, :]
    table = dst + value(start, tl.int64)
    tl.store(table + 4 * rows.to(tl.int64) + byte, (entries >> (8 * byte)).to(tl.int8), digits(rows, axes[2][2])[1])
