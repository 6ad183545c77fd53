"""The producer warps: TMA for both factors, and asynchronous copies for gathered rows and for scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.tools.ragged_tma import to_ragged_indices

from ..gluon_internals import as_matrices, copy_to_shared, tma_load
from ..load import entry_offset, entry_pointers
from ..schedule import count_tiles, locate, source_rows, strip
from .prefetch import prefetch_weights
from .ring import EDGE, all_groups, lanes, measure, post, wait_until_empty

NOTICE = gl.constexpr(4)  # So many steps before the end of a tile, the producer asks for its next.


@gluon.jit
def _gathered(t, s, first_row, height, C: gl.constexpr):
    """Pointers to the tile's rows at depth 0, their mask, and each column's depth."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, C.depth // 8], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, C.rows, gl.SliceLayout(1, LAYOUT))[:, None]
    depths = gl.arange(0, C.depth, gl.SliceLayout(0, LAYOUT))[None, :]
    sources = source_rows(t, first_row + rows, rows < height, C)
    return t.src.data + sources.to(gl.int64) * s.src.data.outer + depths, rows < height, depths


@gluon.jit
def _load_src(src, place, k, BLOCK: gl.constexpr, full, buffer, wanted, C: gl.constexpr):
    _, start, size, row, _ = place
    if C.ragged_k:
        a, b, c = to_ragged_indices(start, size, k)
        tma_load(src, [a, b, c, row + BLOCK * EDGE], full, buffer, wanted)
    else:  # The next group's rows do no harm: they are not stored.
        tma_load(src, [start + row + BLOCK * EDGE, k], full, buffer, wanted)


@gluon.jit
def _load_weights(weights, s, place, k, STRIP: gl.constexpr, full, buffer, C: gl.constexpr):
    group, start, size, _, column = place
    first, _ = strip(s, column, STRIP, EDGE, C)
    if C.ragged_k:
        a, b, c = to_ragged_indices(start, size, k)
        tma_load(weights, [a, b, c, first], full, buffer)
    elif C.weights.k_major:
        tma_load(weights, [group, first, k], full, buffer)
    else:
        tma_load(weights, [group, k, first], full, buffer)


@gluon.jit
def _row_scales(t, s, first_row, height, C: gl.constexpr):
    """Pointers for each block. A row that is not stored takes any scale."""
    pointers = ()
    for i in gl.static_range(2):
        rows = first_row + gl.minimum(i * EDGE + lanes(EDGE), height - 1)
        pointers += (
            entry_pointers(t.src.scales, s.src.scales, 0, source_rows(t, rows, rows >= 0, C), C.src.scale_block),
        )
    return pointers


@gluon.jit
def _load_strip_scale(t, s, place, k, STRIP: gl.constexpr, buffer, C: gl.constexpr):
    """A strip lies within one block of scales."""
    first, bound = strip(s, place.column, STRIP, EDGE, C)
    pointer = entry_pointers(
        t.weights.scales, s.weights.scales, place.group, gl.minimum(first, bound - 1), C.weights.scale_block
    )
    pointer += entry_offset(s.weights.scales, k, C.weights.scale_block)
    copy_to_shared(buffer, pointer + lanes(1))


@gluon.jit
def _by_tma(src, weights, s, ring, stage, place, height, k, C: gl.constexpr):
    STRIPS: gl.constexpr = C.width // EDGE
    WEIGHT_BYTES: gl.constexpr = STRIPS * weights.block_type.nbytes
    full = ring.full.index(stage)
    if C.gather:
        mbarrier.expect(full, WEIGHT_BYTES)
    else:
        mbarrier.expect(full, WEIGHT_BYTES + 2 * src.block_type.nbytes, height > EDGE)
        mbarrier.expect(full, WEIGHT_BYTES + src.block_type.nbytes, height <= EDGE)
    for i in gl.static_range(STRIPS):
        _load_weights(weights, s, place, k, i, full, ring.weights.index(stage * STRIPS + i), C)
    for i in gl.static_range(0 if C.gather else 2):
        _load_src(src, place, k, i, full, ring.src.index(stage * 2 + i), height > i * EDGE, C)


@gluon.jit
def _by_copies(t, s, ring, stage, place, gathered, row_scales, k, C: gl.constexpr):
    STRIPS: gl.constexpr = C.width // EDGE
    if C.gather:
        pointers, mask, depths = gathered
        buffer = as_matrices(ring.src, C.stages, C.rows, C.depth).index(stage)
        mask = mask if C.even_k else mask & (depths < s.dense_size - k)
        copy_to_shared(buffer, pointers + k, mask, cache_modifier=".cg")
    if C.src.scaled == "step":
        for i in gl.static_range(2):
            at_depth = row_scales[i] + entry_offset(s.src.scales, k, C.src.scale_block)
            copy_to_shared(ring.row_scales.index(stage * 2 + i), at_depth)
    if C.weights.scaled == "step":
        for i in gl.static_range(STRIPS):
            _load_strip_scale(t, s, place, k, i, ring.strip_scales.index(stage * STRIPS + i), C)
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def load_tiles(t, src, weights, taken, s, ragged_size, ring, C: gl.constexpr):
    """`taken` counts the tiles handed out after each multiprocessor's first.

    Tiles differ in cost. Taking them in order keeps those that share operands close in time, so that L2 serves them.
    """
    tile_ends = count_tiles(t, s, ragged_size, all_groups(C), C)
    place = locate(t, s, ragged_size, tile_ends, gl.program_id(0), C)
    step, count, threads = 0, 0, lanes(32 * gl.num_warps())
    post(ring, count, place)
    while place.group < s.groups:
        height, steps = measure(s, place, C)
        gathered = _gathered(t, s, place.start + place.row, height, C) if C.gather else None
        row_scales = _row_scales(t, s, place.start + place.row, height, C) if C.src.scaled == "step" else None
        ticket = threads
        for k in range(0, steps * C.depth, C.depth):
            wait_until_empty(ring, step, C)
            if k == gl.maximum(steps - NOTICE, 0) * C.depth:  # As one thread's value, it is not waited for here.
                ticket = gl.atomic_add(taken + threads, threads + 1, threads == 0, sem="relaxed")
            _by_tma(src, weights, s, ring, step % C.stages, place, height, k, C)
            if C.prefetches_weights:
                prefetch_weights(t, s, place, k, C)
            if C.copies:
                _by_copies(t, s, ring, step % C.stages, place, gathered, row_scales, k, C)
            step += 1
        place = locate(
            t, s, ragged_size, tile_ends, gl.num_programs(0) + gl.sum(gl.where(threads == 0, ticket, 0), 0), C
        )
        count += 1
        post(ring, count, place)
