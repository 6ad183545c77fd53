"""Hopper's kernel for many rows. A block stays on its multiprocessor, where a producer feeds two consumer warpgroups.

Each consumer takes a tile of C's size, side by side with the other's. D describes the two together.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ...common.signals import wait_for_previous_kernel
from ..gluon_internals import as_matrices, tma_load
from ..hopper import ring as rings
from ..hopper.ring import Shared, all_groups, lanes
from ..ordered import COUNTERS, clear_counters, counters_after
from ..schedule import Place, check_offsets, count_tiles, locate, span
from .load import code_buffers, code_places, copy_codes, copy_row_scales, row_buffers
from .multiply import fetch, in_last_unit, in_next_unit, left_operand, new_sums, right_operand
from .store import clear_tile, store_tile
from .tables import entry_buffers, request_entries, start_span

NOTICE = gl.constexpr(3)  # So many steps before the end of a tile, the producer asks for its next.
PRODUCER_REGISTERS = gl.constexpr(56)  # The consumers share the rest.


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
def _load_rows(src, buffers, full, stage, ragged_size, place, done, C: gl.constexpr):
    """A tile of two parts takes the second only if the group has rows there."""
    PART: gl.constexpr = src.block_type.shape[0]
    PARTS: gl.constexpr = C.rows // PART
    LINES: gl.constexpr = C.depth // buffers.shape[2]
    parts = as_matrices(buffers, buffers.shape[0] * PARTS, PART, buffers.shape[2])
    takes_both = PARTS == 2 and place.size - place.row > PART
    if takes_both:
        mbarrier.expect(full, 2 * LINES * src.block_type.nbytes)
    else:
        mbarrier.expect(full, LINES * src.block_type.nbytes)
    for i in gl.static_range(LINES):
        at = (done * LINES + i) * ragged_size + place.start + place.row
        for j in gl.static_range(PARTS):
            part = parts.index((stage * LINES + i) * PARTS + j)
            tma_load(src, [at + j * PART, 0], full, part, j == 0 or takes_both)


@gluon.jit
def _produce(t, src, s, ragged_size, ring, rows, codes, W: gl.constexpr, C: gl.constexpr, D: gl.constexpr):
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
            _load_rows(src, rows[0], ring.full.index(stage), stage, ragged_size, place, done, C)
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
def _start_any_span(t, s, place, entries, requested, k, W: gl.constexpr, C: gl.constexpr):
    if (k & (W.span - 1) == 0) & (k < s.dense_size):
        requested = start_span(t, s, place, entries, requested, k, s.dense_size, W, C)
    return requested


@gluon.jit
def _fetch_step(ring, buffers, first, done, W: gl.constexpr, C: gl.constexpr):
    gl.assume(first + done >= 0)  # Dividing it by the stages then takes half the instructions.
    rings.wait_until_full(ring, first + done, C)
    return fetch(buffers[1], buffers[2], (first + done) % C.stages, done & (W.span // C.depth - 1), C)


@gluon.jit
def _multiply(t, s, ring, buffers, place, first, requested, ROWS: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    """The sums of the tile that starts at the ring's `first` step. The next step is fetched while products run.

    They are waited for before the loop goes round, or the assembler would wait for each. Decoding further ahead gains
    nothing: it holds more of the stages, and leaves fewer loads in flight.
    """
    rows, _, entries = buffers
    sums, steps = new_sums(ROWS, W, C)[1], _steps(s, C)
    requested = _start_any_span(t, s, place, entries, requested, 0, W, C)
    fetched = _fetch_step(ring, buffers, first, 0, W, C)
    for done in range(steps):
        gl.assume(first + done >= 0)
        stage, next_k = (first + done) % C.stages, (done + 1) * C.depth
        for i in gl.static_range(C.depth // C.chunk):
            if i > 1:  # The registers hold two decoded chunks.
                sums = warpgroup_mma_wait(1, deps=(sums,))
            left = left_operand(fetched, i, ROWS, W, C)
            sums = warpgroup_mma(left, right_operand(rows, stage, i, ROWS, C), sums, is_async=True)
            if i == 1:
                requested = _start_any_span(t, s, place, entries, requested, next_k, W, C)
        fetched = _fetch_step(ring, buffers, first, gl.minimum(done + 1, steps - 1), W, C)
        sums = in_next_unit(warpgroup_mma_wait(0, deps=(sums,)), rows, stage, next_k, s.dense_size, W)
        mbarrier.arrive(ring.empty.index(stage), pred=done + 1 < steps)
    result = in_last_unit(sums.to(gl.float32), rows, (first + steps - 1) % C.stages, W)
    rings.release(ring, first + steps - 1, C)
    return result


@gluon.jit
def _tile(
    t, s, ragged_size, ring, buffers, place, count, requested,
    INDEX: gl.constexpr, ROWS: gl.constexpr, W: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    """With the fewest rows that cover what is left of the group. It gives the next tile, and its first entries."""
    if W.least_rows < ROWS and place.size - place.row <= ROWS // 2:
        following, requested = _tile(t, s, ragged_size, ring, buffers, place, count, requested, INDEX, ROWS // 2, W, C)
    else:
        sums = _multiply(t, s, ring, buffers, place, count * _steps(s, C), requested, ROWS, W, C)
        following = _own_place(ring, count + 1, INDEX, C)
        requested = _request_first(t, s, following, W, C)
        store_tile(sums, t, s, ragged_size, place, W, C)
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
