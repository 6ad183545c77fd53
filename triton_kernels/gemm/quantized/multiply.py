"""A step's products, a chunk at a time.

Sums are a pair of blocks [C.width, rows]. Tensor cores add to the second. If W.promotes, they start afresh in each
round, and what they had is scaled and added to the first, in f32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from ..gluon_internals import as_matrices
from ..ordered import ROUND
from ..rounding import BLOCK
from .decode import decode_chunk
from .layouts import own_words, sums_layout
from .tables import own_entries


@gluon.jit
def new_sums(ROWS: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    LAYOUT: gl.constexpr = sums_layout(ROWS, C.warps, W.by_warpgroup, C.operand.primitive_bitwidth)
    zeros = gl.zeros((C.width, ROWS), C.accumulator, LAYOUT)
    return zeros.to(gl.float32), warpgroup_mma_init(zeros) if W.overlaps_steps else zeros


@gluon.jit
def finished(sums, W: gl.constexpr):
    """As one block of f32."""
    if W.promotes:
        result = sums[0]
    else:
        result = (warpgroup_mma_wait(0, deps=(sums[1],)) if W.overlaps_steps else sums[1]).to(gl.float32)
    return result


@gluon.jit
def fetch(codes, entries, stage, step_in_span, C: gl.constexpr):
    """What a thread needs of a step's weights."""
    return own_words(codes.index(stage), C.depth // ROUND, C), own_entries(entries, step_in_span, C)


@gluon.jit
def left_operand(fetched, INDEX: gl.constexpr, ROWS: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    """A decoded chunk of the weights."""
    BITS: gl.constexpr = C.operand.primitive_bitwidth
    LEFT: gl.constexpr = gl.DotOperandLayout(0, sums_layout(ROWS, C.warps, W.by_warpgroup, BITS), 32 // BITS)
    return decode_chunk(fetched, INDEX, LEFT, W.reader, C.operand)


@gluon.jit
def right_operand(rows, stage, INDEX: gl.constexpr, ROWS: gl.constexpr, C: gl.constexpr):
    """A chunk of a stage's first ROWS."""
    LINE: gl.constexpr = rows[0].shape[2]
    PARTS: gl.constexpr = rows[0].shape[1] // ROWS
    lines = as_matrices(rows[0], rows[0].shape[0] * PARTS, ROWS, LINE)
    line = lines.index((stage * (C.depth // LINE) + INDEX * C.chunk // LINE) * PARTS)
    return line.slice(INDEX * C.chunk % LINE, C.chunk, 1).permute((1, 0))


@gluon.jit
def _either(first, second):
    return first


@gluon.jit
def _scaled(part, entries, rows, index, RUN: gl.constexpr, C: gl.constexpr):
    """An entry's last word is its column's scale, which is the same for all four threads."""
    LAYOUT: gl.constexpr = part.type.layout
    values = part.to(gl.float32)
    if len(entries) > 0:
        column_scales = gl.reduce(entries[len(entries) - 1][RUN], 1, _either).to(gl.float32, bitcast=True)
        values *= gl.convert_layout(column_scales, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    if C.src.scaled == "step":
        values *= _row_entries(rows, index, part)
    return values


@gluon.jit
def add_product(sums, left, entries, rows, stage, INDEX: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    """Where it may, a warpgroup's product goes on while the next chunk is decoded."""
    total, part = sums
    ROWS: gl.constexpr = total.shape[1]
    DEPTH: gl.constexpr = INDEX * C.chunk
    STARTS: gl.constexpr = W.promotes and DEPTH % ROUND == 0
    ENDS: gl.constexpr = not W.overlaps_steps and (DEPTH + C.chunk) % (ROUND if W.promotes else C.depth) == 0
    PER_WORD: gl.constexpr = 32 // C.operand.primitive_bitwidth
    SUMS: gl.constexpr = total.type.layout
    right = right_operand(rows, stage, INDEX, ROWS, C)
    if STARTS:
        part = gl.zeros((C.width, ROWS), C.accumulator, SUMS)
    if not W.by_warpgroup:
        part = mma_v2(left, right.load(gl.DotOperandLayout(1, SUMS, PER_WORD)), part)
    else:
        started = warpgroup_mma(left, right, part, use_acc=not STARTS, is_async=True)
        part = (
            warpgroup_mma_wait(0, deps=(started,))
            if ENDS
            else warpgroup_mma_init(warpgroup_mma_wait(1, deps=(started,)))
        )
    if W.promotes and ENDS:
        total += _scaled(part, entries, rows, stage * (C.depth // ROUND) + DEPTH // ROUND, DEPTH // ROUND, C)
    return total, part


@gluon.jit
def _row_entries(rows, index, like):
    """The scales of a round's rows, or what stands in their place."""
    return rows[1].index(index).slice(0, like.shape[1]).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def in_next_unit(part, rows, stage, next_k, k_end, W: gl.constexpr):
    """The tensor cores' sums after a step, shifted if the next starts one of rounding.py's blocks."""
    if W.shifts_sums:  # noqa: SIM102  The outer test is made at compile time.
        if (next_k & (BLOCK - 1) == 0) & (next_k < k_end):
            CODE: gl.constexpr = "{ .reg .b64 w; mov.b64 w, {0, $1}; shr.s64 w, w, $2; cvt.u32.u64 $0, w; }"
            operands = [part, _row_entries(rows, stage, part)]
            part = gl.inline_asm_elementwise(CODE, "=r,r,r", operands, gl.int32, True, 1)
    return part


@gluon.jit
def in_last_unit(values, rows, stage, W: gl.constexpr):
    """Finished sums, given the last step's stage."""
    return values * _row_entries(rows, stage, values) if W.shifts_sums else values
