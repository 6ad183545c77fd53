"""Hopper's loader: TMA for both factors, and asynchronous copies for gathered rows and for scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.tools.ragged_tma import to_ragged_indices

from .gluon_internals import as_matrices
from .hopper_ring import EDGE, all_groups, measure, wait_until_empty
from .load import scale_offset, scale_pointers
from .schedule import count_tiles, locate, source_rows, strip

BUFFER_BYTES = gl.constexpr(64 * 128)


@gluon.jit
def _gathered(t, s, first_row, height, C: gl.constexpr):
    """Pointers to the tile's rows at depth 0, their mask, and each column's depth."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, C.depth // 8], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, C.rows, gl.SliceLayout(1, LAYOUT))[:, None]
    depths = gl.arange(0, C.depth, gl.SliceLayout(0, LAYOUT))[None, :]
    sources = source_rows(t, first_row + rows, rows < height, C)
    return t.src[0] + sources.to(gl.int64) * s.src[0][1] + depths, rows < height, depths


@gluon.jit
def _load_src(src, place, k, BLOCK: gl.constexpr, full, buffer, wanted, C: gl.constexpr):
    _, start, size, row, _ = place
    if C.cuts_k:
        a, b, c = to_ragged_indices(start, size, k)
        tma.async_copy_global_to_shared(src, [a, b, c, row + BLOCK * EDGE], full, buffer, wanted)
    else:  # The next group's rows do no harm: they are not stored.
        tma.async_copy_global_to_shared(src, [start + row + BLOCK * EDGE, k], full, buffer, wanted)


@gluon.jit
def _load_weights(weights, s, place, k, STRIP: gl.constexpr, full, buffer, C: gl.constexpr):
    group, start, size, _, column = place
    first, _ = strip(s, column, STRIP, EDGE, C)
    if C.cuts_k:
        a, b, c = to_ragged_indices(start, size, k)
        tma.async_copy_global_to_shared(weights, [a, b, c, first], full, buffer)
    else:
        tma.async_copy_global_to_shared(
            weights, [group, first, k] if C.weights.k_major else [group, k, first], full, buffer
        )


@gluon.jit
def _lanes(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _row_scales(t, s, first_row, height, C: gl.constexpr):
    """Pointers for each block. A row that is not stored takes any scale."""
    pointers = ()
    for i in gl.static_range(2):
        rows = first_row + gl.minimum(i * EDGE + _lanes(EDGE), height - 1)
        pointers += (scale_pointers(t.src, s.src, 0, source_rows(t, rows, rows >= 0, C), C.src),)
    return pointers


@gluon.jit
def _load_strip_scale(t, s, place, k, STRIP: gl.constexpr, buffer, C: gl.constexpr):
    """A strip lies within one block of scales."""
    first, bound = strip(s, place[4], STRIP, EDGE, C)
    pointer = scale_pointers(t.weights, s.weights, place[0], gl.minimum(first, bound - 1), C.weights)
    async_copy.async_copy_global_to_shared(buffer, pointer + scale_offset(s.weights, k, C.weights) + _lanes(1))


@gluon.jit
def load_tiles(t, src, weights, s, cut, ring, C: gl.constexpr):
    STRIPS: gl.constexpr = C.width // EDGE
    tile_ends = count_tiles(t, s, cut, all_groups(C), C)
    step = 0
    for tile in range(gl.program_id(0), gl.max(tile_ends, 0), gl.num_programs(0)):
        place = locate(t, s, cut, tile_ends, tile, C)
        height, steps = measure(s, place, C)
        if C.gather:
            pointers, mask, depths = _gathered(t, s, place[1] + place[3], height, C)
        if C.src.scaled == "step":
            row_scales = _row_scales(t, s, place[1] + place[3], height, C)
        for k in range(0, steps * C.depth, C.depth):
            stage = step % C.stages
            full = ring.full.index(stage)
            wait_until_empty(ring, step, C)
            if C.gather:
                mbarrier.expect(full, STRIPS * BUFFER_BYTES)
            else:
                mbarrier.expect(full, (STRIPS + 2) * BUFFER_BYTES, height > EDGE)
                mbarrier.expect(full, (STRIPS + 1) * BUFFER_BYTES, height <= EDGE)
            for i in gl.static_range(STRIPS):
                _load_weights(weights, s, place, k, i, full, ring.weights.index(stage * STRIPS + i), C)
            if C.gather:
                buffer = as_matrices(ring.src, C.stages, C.rows, C.depth).index(stage)
                async_copy.async_copy_global_to_shared(
                    buffer, pointers + k, mask if C.even_k else mask & (depths < s.whole - k), cache_modifier=".cg"
                )
            else:
                for i in gl.static_range(2):
                    _load_src(src, place, k, i, full, ring.src.index(stage * 2 + i), height > i * EDGE, C)
            if C.src.scaled == "step":
                for i in gl.static_range(2):
                    at_depth = row_scales[i] + scale_offset(s.src, k, C.src)
                    async_copy.async_copy_global_to_shared(ring.row_scales.index(stage * 2 + i), at_depth)
            if C.weights.scaled == "step":
                for i in gl.static_range(STRIPS):
                    _load_strip_scale(t, s, place, k, i, ring.strip_scales.index(stage * STRIPS + i), C)
            if C.copies:
                async_copy.mbarrier_arrive(full, increment_count=False)
            step += 1
