"""A step's products, a chunk at a time.

Sums are a pair of blocks [C.width, rows]. Tensor cores add to the second. If W.period is not 0, they start afresh after
so much of K, and what they had is scaled and added to the first, in f32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from ..gluon_internals import as_matrices
from ..ordered import ROUND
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
    if W.period > 0:
        result = sums[0]
    else:
        result = (warpgroup_mma_wait(0, deps=(sums[1],)) if W.overlaps_steps else sums[1]).to(gl.float32)
    return result


@gluon.jit
def fetch(codes, entries, stage, step_in_span, C: gl.constexpr):
    """What a thread needs of a step's weights."""
    return own_words(codes.index(stage), C.depth // ROUND, C), own_entries(entries, step_in_span, C)


@gluon.jit
def _either(first, second):
    return first


@gluon.jit
def _scaled(part, entries, row_scales, BLOCK: gl.constexpr, C: gl.constexpr):
    """An entry's last word is its column's scale, which is the same for all four threads."""
    LAYOUT: gl.constexpr = part.type.layout
    values = part.to(gl.float32)
    if len(entries) > 0:
        column_scales = gl.reduce(entries[len(entries) - 1][BLOCK], 1, _either).to(gl.float32, bitcast=True)
        values *= gl.convert_layout(column_scales, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    if C.src.scaled == "step":
        values *= row_scales.slice(0, part.shape[1]).load(gl.SliceLayout(0, LAYOUT))[None, :]
    return values


@gluon.jit
def add_product(sums, left, entries, rows, stage, INDEX: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    """Where it may, a warpgroup's product goes on while the next chunk is decoded."""
    total, part = sums
    ROWS: gl.constexpr = total.shape[1]
    CHUNK: gl.constexpr = rows[0].shape[2]
    PARTS: gl.constexpr = rows[0].shape[1] // ROWS
    DEPTH: gl.constexpr = INDEX * CHUNK
    STARTS: gl.constexpr = W.period > 0 and DEPTH % max(W.period, 1) == 0
    ENDS: gl.constexpr = not W.overlaps_steps and (DEPTH + CHUNK) % (W.period if W.period > 0 else C.depth) == 0
    PER_WORD: gl.constexpr = 32 // C.operand.primitive_bitwidth
    SUMS: gl.constexpr = total.type.layout
    chunks = as_matrices(rows[0], rows[0].shape[0] * PARTS, ROWS, CHUNK)
    right = chunks.index((stage * (C.depth // CHUNK) + INDEX) * PARTS).permute((1, 0))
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
    if W.period > 0 and ENDS:
        row_scales = rows[1].index(stage * (C.depth // ROUND) + DEPTH // W.period)
        total += _scaled(part, entries, row_scales, DEPTH // ROUND, C)
    return total, part


@gluon.jit
def multiply_chunk(sums, fetched, rows, stage, INDEX: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    LEFT: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 32 // C.operand.primitive_bitwidth)
    left = decode_chunk(fetched, INDEX, LEFT, W.reader, C.operand)
    return add_product(sums, left, fetched[1], rows, stage, INDEX, W, C)
