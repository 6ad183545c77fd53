"""Asynchronous copies into the stages of a ring in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..gluon_internals import as_matrices, copy_to_shared
from ..ordered import LINE_BITS, ROUND
from .layouts import across, along_rows, down, weight_columns


@gluon.jit
def code_buffers(W: gl.constexpr, C: gl.constexpr):
    """Swizzled, so that the eight threads that read at once meet no bank twice."""
    WORDS: gl.constexpr = C.depth * W.reader.bits // 32
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(16 if W.reader.bits == 4 else 4, 1, min(WORDS // 16, 2), [1, 0])
    return gl.allocate_shared_memory(gl.int32, [C.stages, C.width, WORDS], LAYOUT)


@gluon.jit
def row_buffers(ROWS: gl.constexpr, C: gl.constexpr):
    """One for each line of each stage, and one for the scales of each round."""
    BITS: gl.constexpr = C.operand.primitive_bitwidth
    LINE: gl.constexpr = LINE_BITS // BITS
    SCALES: gl.constexpr = ROWS if C.src.scaled == "step" else 1
    return (
        gl.allocate_shared_memory(
            C.operand, [C.stages * C.depth // LINE, ROWS, LINE], gl.NVMMASharedLayout(LINE_BITS // 8, BITS, rank=2)
        ),
        gl.allocate_shared_memory(
            gl.float32, [C.stages * C.depth // ROUND, SCALES], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
    )


@gluon.jit
def code_places(t, s, group, column, W: gl.constexpr, C: gl.constexpr):
    """The expert's first word, the offsets of the tile's first step from there, and each word's first depth."""
    WORDS: gl.constexpr = C.depth * W.reader.bits // 32
    LAYOUT: gl.constexpr = along_rows(WORDS, 4, C.warps)
    first = (t.weights.data + group.to(gl.int64) * s.weights.data.group).to(gl.pointer_type(gl.int32))
    words = across(WORDS, LAYOUT)
    offsets = weight_columns(s, column, LAYOUT, W, C) * (s.weights.data.outer // 16) * 4 + words
    return gl.multiple_of(first, 16), offsets, words // 4 * (128 // W.reader.bits)


@gluon.jit
def copy_codes(buffers, stage, places, k, k_end, W: gl.constexpr):
    first, offsets, depths = places
    pointers = first + k // ROUND * (ROUND * W.reader.bits // 32) + offsets
    copy_to_shared(buffers.index(stage), pointers, depths < k_end - k, cache_modifier=".cg")


@gluon.jit
def copy_rows(buffers, stage, t, ragged_size, first_row, k, k_end, C: gl.constexpr):
    """The next group's rows do no harm: they are not stored."""
    ROWS: gl.constexpr = buffers.shape[1]
    LINE: gl.constexpr = buffers.shape[2]
    LAYOUT: gl.constexpr = along_rows(LINE, LINE // 8, C.warps)
    lanes = down(C.depth // LINE * ROWS, LAYOUT)
    offsets = ((lanes // ROWS).to(gl.int64) * ragged_size + lanes % ROWS) * LINE + across(LINE, LAYOUT)
    first = t.src.data + (gl.cast(k // LINE, gl.int64) * ragged_size + first_row) * LINE
    wanted = lanes // (ROWS * ROUND // LINE) * ROUND < k_end - k
    buffer = as_matrices(buffers, C.stages, C.depth // LINE * ROWS, LINE).index(stage)
    copy_to_shared(buffer, first + offsets, wanted, cache_modifier=".cg")


@gluon.jit
def copy_row_scales(buffers, stage, t, ragged_size, first_row, k, k_end, C: gl.constexpr):
    """Where they change along K. Past an edge any will do."""
    if C.src.scaled == "step":
        lanes = gl.arange(0, buffers.shape[1], gl.BlockedLayout([1], [32], [C.warps], [0]))
        rows = gl.minimum(first_row + lanes, ragged_size - 1)
        for i in gl.static_range(C.depth // ROUND):
            block = gl.minimum(k + i * ROUND, k_end - 1) // C.src.scale_block.inner
            scales = t.src.scales + block.to(gl.int64) * ragged_size
            copy_to_shared(buffers.index(stage * (C.depth // ROUND) + i), scales + rows)
