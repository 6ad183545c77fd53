"""One block for each multiprocessor, going through the tiles in a flat loop and loading them by TMA."""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from ..common.signals import wait_for_previous_kernel
from .finish import finish, rescale
from .schedule import Masked, check_offsets, count_tiles, locate, span
from .store import clear_tile, strip_columns


@triton.jit(do_not_specialize=["ragged_size"])
def persistent(t, dst, src, weights, s, ragged_size, C: tl.constexpr):
    wait_for_previous_kernel(C.dependent_launch)
    groups = tl.arange(0, C.group_lanes)
    check_offsets(t, s, ragged_size, groups, C)
    tile_ends = count_tiles(t, s, ragged_size, groups, C)
    for tile in tl.range(tl.program_id(0), tl.max(tile_ends, 0), tl.num_programs(0), flatten=True):
        group, start, size, row, column = locate(t, s, ragged_size, tile_ends, tile, C)
        sums = tl.zeros((C.rows, C.columns), C.accumulator)
        for k in range(0, s.dense_size, C.depth):
            if C.weights.k_major:
                w = weights.load([group, column, k]).reshape((C.columns, C.depth)).T
            else:
                w = weights.load([group, k, column]).reshape((C.depth, C.columns))
            x = src.load([start + row, k])  # The next group's rows do no harm: they are not stored.
            sums = tl.dot(x, w, sums, C.precision, max_num_imprecise_acc=C.imprecise_depth, out_dtype=C.accumulator)
        indices = start + row + tl.arange(0, C.rows)[:, None]
        rows, columns = Masked(indices, indices < start + size), strip_columns(s, column, 0, C)
        result = finish(rescale(sums, t, s, group, rows, columns, C), t, s, group, rows, columns, dst.dtype, C)
        a, b, c = to_ragged_indices(start, size, row)
        dst.store([a, b, c, column], result.reshape((1, 1, C.rows, C.columns)))

    if C.clears_tail:
        tail, _ = span(t, s, ragged_size, s.groups + tl.zeros((), tl.int32), C)
        for tile in range(tl.program_id(0), tl.cdiv(ragged_size - tail, C.rows) * s.column_tiles, tl.num_programs(0)):
            cleared = tail + tile // s.column_tiles * C.rows + tl.arange(0, C.rows)[:, None]
            clear_tile(t, s, Masked(cleared, cleared < ragged_size), tile % s.column_tiles * C.columns, C)
