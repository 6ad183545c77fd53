"""The sums of a tile whose 4-bit codes run along its columns, as they do in the product that carries a gradient back.

A pair of codes now comes from two neighbouring depths, each with its own scale. A thread holds 16 bits of both, which
are four of its columns. src is read as it lies, a line at each step.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..gluon_internals import as_matrices, as_plain_words, copy_to_shared
from . import pairs
from .decode import decode_pair
from .layouts import across, along_rows, down
from .load import row_buffers
from .multiply import add_product, finished, new_sums
from .tables import look_up, prepared, values_of

WIDTH = gl.constexpr(128)
UNITS = gl.constexpr(32)  # Of 16 bits, in a depth of the tile.
CHUNK = gl.constexpr(32)


@gluon.constexpr_function
def _codes_layout():
    """Of a chunk's [depths, units]."""
    lanes = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout([[1, 0], [8, 0], [16, 0]], lanes, [[0, 8], [0, 16]], [], [32, 32])


@gluon.constexpr_function
def _entries_layout(blocks):
    """Of its [blocks, depths], so that each thread holds those of its codes."""
    lanes, warps = ([[unit * blocks // UNITS.value, 0] for unit in units] for units in ((1, 2, 4), (8, 16)))
    return gl.DistributedLinearLayout([[0, 1], [0, 8], [0, 16]], [[0, 2], [0, 4], *lanes], warps, [], [blocks, 32])


@gluon.jit
def _entry(table, strides, where, BLOCK: gl.constexpr):
    group, depths, columns = where
    return look_up(table, strides, group, depths, columns // BLOCK.inner, BLOCK, 1)


@gluon.jit
def _request_entries(t, s, place, k, W: gl.constexpr, C: gl.constexpr):
    """Each table's [W.span, blocks]. Past an edge any will do."""
    R: gl.constexpr = W.reader
    B: gl.constexpr = C.weights_across
    LAYOUT: gl.constexpr = along_rows(WIDTH // R.depth, 1, C.warps)
    columns = gl.minimum(place.column + across(WIDTH // R.depth, LAYOUT) * R.depth, s.columns - 1).to(gl.uint32)
    where = place.group, gl.minimum(k + down(W.span, LAYOUT), s.dense_size - 1), columns
    w, strides = t.weights, s.weights_across
    return (
        _entry(w.scales, strides.scales, where, B.scale_block),
        0 if R.zero_points == "" else _entry(w.zero_points, strides.zero_points, where, B.zero_block),
        0 if R.second_scales == "" else _entry(w.second_scales, strides.further[0], where, B.second_block),
        0 if R.float_offsets == "" else _entry(w.float_offsets, strides.further[1], where, B.offset_block),
        0 if R.offset_scales == "" else _entry(w.offset_scales, strides.further[2], where, B.offset_scale_block),
    )


@gluon.jit
def _share_entries(buffers, requested, W: gl.constexpr, C: gl.constexpr):
    R: gl.constexpr = W.reader
    BLOCKS: gl.constexpr = WIDTH // R.depth
    values = (
        values_of(requested[0], R.scales),
        0.0 if R.zero_points == "" else values_of(requested[1], R.zero_points),
        1.0 if R.second_scales == "" else values_of(requested[2], R.second_scales),
        0.0 if R.float_offsets == "" else values_of(requested[3], R.float_offsets),
        1.0 if R.offset_scales == "" else values_of(requested[4], R.offset_scales),
    )
    words = prepared(values, R, C.operand)
    for i in gl.static_range(R.words):
        by_chunk = words[i].reshape((W.span // CHUNK, CHUNK, BLOCKS)).permute((0, 2, 1))
        as_plain_words(buffers[i], W.span // CHUNK * BLOCKS, CHUNK).store(
            by_chunk.reshape((W.span // CHUNK * BLOCKS, CHUNK))
        )


@gluon.jit
def _copy(codes, rows, stage, t, s, ragged_size, place, k, C: gl.constexpr):
    LAYOUT: gl.constexpr = along_rows(32, 8, C.warps)
    ROWS: gl.constexpr = rows.shape[1]
    lanes, depths = across(32, LAYOUT), k + down(C.depth, LAYOUT)
    first = (t.weights.data + place.group.to(gl.int64) * s.weights.data.group).to(gl.pointer_type(gl.int16))
    units = place.column // WIDTH * UNITS + lanes
    pointers = gl.multiple_of(first, 16) + (depths * (s.weights.data.inner // 16) * 8 + units)
    wanted = (depths < s.dense_size) & (units // 8 < s.columns // 32)
    buffer = as_matrices(codes, C.stages, C.depth, UNITS).index(stage)
    copy_to_shared(buffer, pointers, wanted, cache_modifier=".cg")

    LINE: gl.constexpr = along_rows(C.depth, 8, C.warps)
    own = gl.minimum(place.start + place.row + down(ROWS, LINE), ragged_size - 1).to(gl.int64)
    depths = k + across(C.depth, LINE)
    pointers = t.src.data + own * s.src.data.outer + depths
    copy_to_shared(rows.index(stage), pointers, depths < s.dense_size, cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def _for_each_unit(by_block, like):
    """This only renames registers."""
    BLOCKS: gl.constexpr = by_block.shape[1]
    SPLIT: gl.constexpr = like.reshape((CHUNK // 2, BLOCKS, UNITS // BLOCKS)).type.layout
    spread = gl.convert_layout(by_block, gl.SliceLayout(2, SPLIT), assert_trivial=True)[:, :, None]
    spread = spread.broadcast_to((CHUNK // 2, BLOCKS, UNITS // BLOCKS)).reshape(like.shape)
    return gl.convert_layout(spread, like.type.layout, assert_trivial=True)


@gluon.jit
def _decoded(codes, entries, chunk, LAYOUT: gl.constexpr, R: gl.constexpr, TYPE: gl.constexpr):
    """[WIDTH, CHUNK], with its columns in the order of `weight_columns`."""
    BLOCKS: gl.constexpr = WIDTH // R.depth
    even, odd = codes.load(_codes_layout()).reshape((CHUNK // 2, 2, UNITS)).permute((0, 2, 1)).split()
    words = pairs.of_halves(even, odd)
    own = ()
    for i in gl.static_range(R.words):
        by_depth = entries[i].index(chunk).load(_entries_layout(BLOCKS)).reshape((BLOCKS, CHUNK // 2, 2))
        first, second = by_depth.permute((1, 0, 2)).split()
        for half in gl.static_range(2):
            pair = pairs.pick_bytes(first, second, 0x7632 - 0x2222 * half)
            own += (_for_each_unit(pair, words),)
    found = ()
    for i in gl.static_range(4):
        found += (pairs.halves(decode_pair(words >> (i // 2 * 8), own, i % 2, R, TYPE), TYPE),)
    by_column = gl.join(gl.join(found[0], found[1]), gl.join(found[2], found[3]))
    values = by_column.reshape((CHUNK // 2, 4, 8, 2, 2, 2)).permute((5, 1, 4, 2, 0, 3)).reshape((WIDTH, CHUNK))
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@gluon.jit
def multiply_transposed(t, s, ragged_size, place, ROWS: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    R: gl.constexpr = W.reader
    CHUNKS: gl.constexpr = C.depth // CHUNK
    codes = gl.allocate_shared_memory(gl.int16, [C.stages * CHUNKS, CHUNK, UNITS], gl.NVMMASharedLayout(64, 16, rank=2))
    rows, entries = row_buffers(ROWS, C), ()
    for _ in gl.static_range(R.words):
        entries += (
            gl.allocate_shared_memory(
                gl.int32, [W.span // CHUNK, WIDTH // R.depth, CHUNK], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
            ),
        )
    requested = _request_entries(t, s, place, 0, W, C)
    for i in gl.static_range(C.stages - 1):
        _copy(codes, rows[0], i, t, s, ragged_size, place, i * C.depth, C)

    sums, stage, freed = new_sums(ROWS, W, C), 0, C.stages - 1
    LEFT: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 2)
    for step in range(gl.maximum((s.dense_size + C.depth - 1) // C.depth, 1)):
        step_in_span = step & (W.span // C.depth - 1)
        if step_in_span == 0:
            _share_entries(entries, requested, W, C)
            requested = _request_entries(t, s, place, step * C.depth + W.span, W, C)
        async_copy.wait_group(C.stages - 2)
        for i in gl.static_range(CHUNKS):
            left = _decoded(codes.index(stage * CHUNKS + i), entries, step_in_span * CHUNKS + i, LEFT, R, C.operand)
            sums = add_product(sums, left, (), rows, stage, i, W, C)
            if i == 0:  # Only now is every warp done with the last step's buffers.
                tl.debug_barrier()
                _copy(codes, rows[0], freed, t, s, ragged_size, place, (step + C.stages - 1) * C.depth, C)
        stage, freed = gl.where(stage == C.stages - 1, 0, stage + 1), stage
    result = finished(sums, W)
    async_copy.wait_group(0)
    return result
