"""Hopper's kernel for many rows. A block stays on its multiprocessor, where a producer feeds two consumer warpgroups.

Each consumer takes a tile of C's size, side by side with the other's. D describes the two together.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common.signals import wait_for_previous_kernel
from ..gluon_internals import tma_load
from ..hopper import ring as rings
from ..hopper.ring import Shared, all_groups, lanes
from ..ordered import COUNTERS, clear_counters, counters_after
from ..schedule import Place, check_offsets, count_tiles, locate, span
from .load import code_buffers, code_places, copy_codes, copy_row_scales, row_buffers
from .multiply import fetch, finished, multiply_chunk, new_sums
from .store import clear_tile, store_tile
from .tables import entry_buffers, request_entries, share_entries

NOTICE = gl.constexpr(3)  # So many steps before the end of a tile, the producer asks for its next.


class Ring(NamedTuple):
    """The barriers and the queue of hopper/ring.py."""

    full: Shared
    empty: Shared
    places: Shared
    posted: Shared


@gluon.jit
def _steps(s, C: gl.constexpr):
    return gl.maximum((s.dense_size + C.depth - 1) // C.depth, 1)


@gluon.jit
def _produce(t, src, s, ragged_size, ring, rows, codes, W: gl.constexpr, C: gl.constexpr, D: gl.constexpr):
    CHUNKS: gl.constexpr = C.depth // rows[0].shape[2]
    tile_ends = count_tiles(t, s, ragged_size, all_groups(C), D)
    place = locate(t, s, ragged_size, tile_ends, gl.program_id(0), D)
    taken = counters_after(t.src.data, ragged_size, s.dense_size)
    step, count, threads = 0, 0, lanes(128)
    rings.post(ring, count, place)
    while place.group < s.groups:
        places, ticket = (), threads
        for i in gl.static_range(len(codes)):
            places += (code_places(t, s, place.group, place.column + i * C.columns, W, C),)
        for done in range(_steps(s, C)):
            rings.wait_until_empty(ring, step, C)
            if done == gl.maximum(_steps(s, C) - NOTICE, 0):  # As one thread's value, it is not waited for here.
                ticket = gl.atomic_add(taken + threads, threads + 1, threads == 0, sem="relaxed")
            stage, first_row = step % C.stages, place.start + place.row
            mbarrier.expect(ring.full.index(stage), CHUNKS * src.block_type.nbytes)
            for i in gl.static_range(CHUNKS):
                at = (done * CHUNKS + i) * ragged_size + first_row
                tma_load(src, [at, 0], ring.full.index(stage), rows[0].index(stage * CHUNKS + i))
            copy_row_scales(rows[1], stage, t, ragged_size, first_row, done * C.depth, s.dense_size, C)
            for i in gl.static_range(len(codes)):
                copy_codes(codes[i], stage, places[i], done * C.depth, s.dense_size, W)
            async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
            step += 1
        tile = gl.num_programs(0) + gl.sum(gl.where(threads == 0, ticket, 0), 0)
        place, count = locate(t, s, ragged_size, tile_ends, tile, D), count + 1
        rings.post(ring, count, place)


@gluon.jit
def _own_place(ring, count, INDEX: gl.constexpr, C: gl.constexpr):
    group, start, size, row, column = rings.posted_place(ring, count)
    return Place(group, start, size, row, (column // C.columns + INDEX) * C.columns)


@gluon.jit
def _request_first(t, s, place, W: gl.constexpr, C: gl.constexpr):
    """Past the last tile, any group's entries will do."""
    return request_entries(t, s, Place(gl.minimum(place.group, s.groups - 1), 0, 0, 0, place.column), 0, W, C)


@gluon.jit
def _tile(
    t, s, ragged_size, ring, buffers, place, count, requested,
    INDEX: gl.constexpr, ROWS: gl.constexpr, W: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    """With the fewest rows that cover what is left of the group. It gives the next tile, and its first entries."""
    rows, codes, entries = buffers
    if W.least_rows < ROWS and place.size - place.row <= ROWS // 2:
        following, requested = _tile(t, s, ragged_size, ring, buffers, place, count, requested, INDEX, ROWS // 2, W, C)
    else:
        sums, step = new_sums(ROWS, W, C), count * _steps(s, C)
        for done in range(_steps(s, C)):
            step_in_span = done & (W.span // C.depth - 1)
            if step_in_span == 0:
                share_entries(entries, requested, W, C)
                if done * C.depth + W.span < s.dense_size:
                    requested = request_entries(t, s, place, done * C.depth + W.span, W, C)
            rings.wait_until_full(ring, step + done, C)
            stage = (step + done) % C.stages
            fetched = fetch(codes, entries, stage, step_in_span, C)
            for i in gl.static_range(C.depth // rows[0].shape[2]):
                sums = multiply_chunk(sums, fetched, rows, stage, i, W, C)
            rings.release(ring, step + done, C)
        following = _own_place(ring, count + 1, INDEX, C)
        requested = _request_first(t, s, following, W, C)
        store_tile(finished(sums, W), t, s, ragged_size, place, W, C)
    return following, requested


@gluon.jit
def _clear_tail(t, s, ragged_size, C: gl.constexpr):
    tail, _ = span(t, s, ragged_size, s.groups + gl.program_id(0) * 0, C)
    column_tiles = (s.columns + C.columns - 1) // C.columns
    for i in range(gl.program_id(0), gl.cdiv(ragged_size - tail, C.rows) * column_tiles, gl.num_programs(0)):
        clear_tile(
            t, s, Place(i, tail, ragged_size - tail, i // column_tiles * C.rows, i % column_tiles * C.columns), C
        )


@gluon.jit
def _consume(t, s, ragged_size, ring, rows, codes, entries, INDEX: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    count, buffers = 0, (rows, codes[INDEX], entries[INDEX])
    place = _own_place(ring, count, INDEX, C)
    requested = _request_first(t, s, place, W, C)
    while place.group < s.groups:
        place, requested = _tile(t, s, ragged_size, ring, buffers, place, count, requested, INDEX, C.rows, W, C)
        count += 1
    if INDEX == 0:
        _clear_tail(t, s, ragged_size, C)
        check_offsets(t, s, ragged_size, all_groups(C), C)


@gluon.jit(do_not_specialize=["ragged_size"])
def quantized_persistent(t, src, s, ragged_size, W: gl.constexpr, C: gl.constexpr, D: gl.constexpr):
    PRODUCER_REGISTERS: gl.constexpr = 56 if C.rows * C.width * (1 + (W.period > 0)) >= 128 * 128 else 88
    ring = Ring(
        rings.barriers(C.stages, 1 + 128),  # TMA arrives, and each of the producer's threads.
        rings.barriers(C.stages, 2),
        rings.vectors(gl.int32, rings.QUEUE * rings.PLACE_FIELDS, 1),
        rings.barriers(rings.QUEUE, 1),
    )
    rows, codes = row_buffers(C.rows, C), (code_buffers(W, C), code_buffers(W, C))
    entries = entry_buffers(W, C), entry_buffers(W, C)
    wait_for_previous_kernel(C.dependent_launch)
    if W.orders_dst:
        clear_counters(t.dst, ragged_size, s.columns, lanes(COUNTERS))
    gl.warp_specialize(
        [
            (_consume, (t, s, ragged_size, ring, rows, codes, entries, 0, W, C)),
            (_consume, (t, s, ragged_size, ring, rows, codes, entries, 1, W, C)),
            (_produce, (t, src, s, ragged_size, ring, rows, codes, W, C, D)),
        ],
        [4, 4],
        [(504 - PRODUCER_REGISTERS) // 2, PRODUCER_REGISTERS],
    )
    rings.retire(ring.full)
    rings.retire(ring.empty)
    rings.retire(ring.posted)
