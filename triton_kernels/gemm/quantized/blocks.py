"""The kernel in which a block makes one tile, and several share a multiprocessor. It runs on sm_80 and later.

Here and in the other files of this folder, W is the host's `Schedule`, and R its `Reader`.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ...common.signals import wait_for_previous_kernel
from ..ordered import COUNTERS, clear_counters, counters_after
from ..schedule import check_offsets, count_tiles, locate
from .layouts import across, down
from .load import code_buffers, code_places, copy_codes, copy_row_scales, copy_rows, row_buffers
from .multiply import add_product, fetch, finished, in_last_unit, in_next_unit, left_operand, new_sums
from .store import clear_tile, store_tile
from .tables import entry_buffers, request_entries, start_span
from .transposed import multiply_transposed


@gluon.jit
def _copy_src(rows, stage, t, ragged_size, place, k, k_end, C: gl.constexpr):
    copy_rows(rows[0], stage, t, ragged_size, place.start + place.row, k, k_end, C)
    copy_row_scales(rows[1], stage, t, ragged_size, place.start + place.row, k, k_end, C)
    async_copy.commit_group()


@gluon.jit
def _multiply(t, s, ragged_size, place, k_start, k_end, ROWS: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    """The weights are asked for before the wait for the kernel that writes src."""
    codes, entries, rows = code_buffers(W, C), entry_buffers(W, C), row_buffers(ROWS, C)
    requested = request_entries(t, s, place, k_start, W, C)
    places = code_places(t, s, place.group, place.column, W, C)
    for i in gl.static_range(C.stages - 1):
        copy_codes(codes, i, places, k_start + i * C.depth, k_end, W)
    wait_for_previous_kernel(C.dependent_launch, W.launches_dependents)
    for i in gl.static_range(C.stages - 1):
        _copy_src(rows, i, t, ragged_size, place, k_start + i * C.depth, k_end, C)

    sums, stage, freed = new_sums(ROWS, W, C), 0, C.stages - 1
    gl.assume(k_start < k_end)  # With a way around the loop, the assembler may wait for each product.
    for k in range(k_start, k_end, C.depth):
        step_in_span = ((k - k_start) & (W.span - 1)) // C.depth
        if step_in_span == 0:
            requested = start_span(t, s, place, entries, requested, k, k_end, W, C)
        async_copy.wait_group(C.stages - 2)
        fetched = fetch(codes, entries, stage, step_in_span, C)
        for i in gl.static_range(C.depth // C.chunk):
            sums = add_product(sums, left_operand(fetched, i, ROWS, W, C), fetched[1], rows, stage, i, W, C)
            if i == 0:  # Only now is every warp done with the last step's buffers.
                tl.debug_barrier()
                copy_codes(codes, freed, places, k + (C.stages - 1) * C.depth, k_end, W)
                _copy_src(rows, freed, t, ragged_size, place, k + (C.stages - 1) * C.depth, k_end, C)
        sums = sums[0], in_next_unit(sums[1], rows, stage, k + C.depth, k_end, W)
        stage, freed = gl.where(stage == C.stages - 1, 0, stage + 1), stage
    result = in_last_unit(finished(sums, W), rows, freed, W)
    async_copy.wait_group(0)
    return result


@gluon.jit
def _join_slices(sums, partials, counters, tile, slices, C: gl.constexpr):
    """Whether this is the tile's last slice of K to end. That one adds them all up, in the order of K."""
    SIZE: gl.constexpr = C.width * C.rows
    SUMS: gl.constexpr = sums.type.layout
    places = down(C.width, SUMS) * sums.shape[1] + across(sums.shape[1], SUMS)
    gl.store(partials + gl.program_id(0).to(gl.int64) * SIZE + places, sums)
    tl.debug_barrier()
    is_last = gl.atomic_add(counters + tile, 1, sem="acq_rel") == slices - 1
    if is_last:
        sums = gl.zeros_like(sums)
        for i in range(slices):
            sums += gl.load(partials + (tile * slices + i).to(gl.int64) * SIZE + places, cache_modifier=".cg")
    return sums, is_last


@gluon.jit
def _tile(t, partials, s, ragged_size, slicing, place, ROWS: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    """With the fewest rows that cover what is left of the group."""
    if W.least_rows < ROWS and place.size - place.row <= ROWS // 2:
        _tile(t, partials, s, ragged_size, slicing, place, ROWS // 2, W, C)
    elif W.is_transposed:
        store_tile(multiply_transposed(t, s, ragged_size, place, ROWS, W, C), t, s, ragged_size, place, W, C)
    elif partials is None:
        store_tile(_multiply(t, s, ragged_size, place, 0, s.dense_size, ROWS, W, C), t, s, ragged_size, place, W, C)
    else:
        slices, steps = slicing
        k = gl.program_id(0) % slices * steps * C.depth
        sums = _multiply(t, s, ragged_size, place, k, gl.minimum(k + steps * C.depth, s.dense_size), ROWS, W, C)
        counters = counters_after(t.src.data, ragged_size, s.dense_size)
        sums, is_last = _join_slices(sums, partials, counters, gl.program_id(0) // slices, slices, C)
        if is_last:
            store_tile(sums, t, s, ragged_size, place, W, C)


@gluon.jit(do_not_specialize=["ragged_size", "slices", "steps"])
def quantized_blocks(t, partials, s, ragged_size, slices, steps, W: gl.constexpr, C: gl.constexpr):
    """With `partials`, K is cut into `slices` of so many `steps`.

    Where src is ordered, the kernel that wrote it has waited for all earlier ones, and only src has to be waited for.
    """
    wait_for_previous_kernel(C.dependent_launch and W.is_transposed, False)
    groups = gl.arange(0, C.group_lanes, gl.BlockedLayout([C.group_lanes // 32], [32], [C.warps], [0]))
    check_offsets(t, s, ragged_size, groups, C)
    tile = gl.program_id(0) if partials is None else gl.program_id(0) // slices
    place = locate(t, s, ragged_size, count_tiles(t, s, ragged_size, groups, C), tile, C)
    if place.group < s.groups:
        _tile(t, partials, s, ragged_size, (slices, steps), place, C.rows, W, C)
    else:
        wait_for_previous_kernel(C.dependent_launch, W.launches_dependents)
        clear_tile(t, s, place, C)
    if W.orders_dst:
        lanes = gl.arange(0, COUNTERS, gl.BlockedLayout([1], [32], [C.warps], [0]))
        clear_counters(t.dst, ragged_size, s.columns, lanes)
