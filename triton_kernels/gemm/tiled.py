"""A block for each tile, loading through pointers: any strides, any types, any GPU.

With C.swap the weights take the tensor cores' wide side, which suits few rows and weights decoded in registers.
"""

import triton
import triton.language as tl

from ..common.signals import wait_for_previous_kernel
from .load import load_scales, load_tile
from .schedule import Masked, check_offsets, count_tiles, locate, source_rows, strip, token_rows
from .store import clear_tile, store_tile


@triton.jit
def _load_weights(t, s, group, columns, first, bound, k, k_end, C: tl.constexpr):
    """[columns, depth], whichever way the codes run."""
    GATHERS: tl.constexpr = C.ragged_k and C.gather != 0
    if C.weights.k_inner and not GATHERS:
        region = (group, columns, columns < bound, k, k_end)
        tile = load_tile(t.weights, s.weights, region, C.depth, C.even_k, C.weights, C)
    else:
        depths = k + tl.arange(0, C.depth)
        rows = token_rows(t, depths, depths < k_end, C) if GATHERS else depths
        region = (group, rows, depths < k_end, first, bound)
        tile = load_tile(t.weights, s.weights_across, region, C.columns, False, C.weights_across, C).T
    return tile


@triton.jit
def _along_rows(values, C: tl.constexpr):
    return values[None, :] if C.swap else values[:, None]


@triton.jit
def _along_columns(values, C: tl.constexpr):
    return values[:, None] if C.swap else values[None, :]


@triton.jit
def _product(x, w, sums, C: tl.constexpr):
    if C.src.decoder == "u8_to_s8":
        sums += _along_columns(128 * tl.sum(w.to(tl.int32), 1), C)
    a, b = (w, x.T) if C.swap else (x, w.T)
    return tl.dot(a, b, sums, C.precision, max_num_imprecise_acc=C.imprecise_depth, out_dtype=sums.dtype)


@triton.jit
def _step(sums, x, t, s, group, src_rows, row_mask, column, k, k_end, INDEX: tl.constexpr, C: tl.constexpr):
    first, bound = strip(s, column, INDEX, C.columns, C)
    columns = first + tl.arange(0, C.columns)
    w = _load_weights(t, s, group, columns, first, bound, k, k_end, C)
    if C.stepwise:
        part = _product(x, w, tl.zeros(sums.shape, C.accumulator), C).to(tl.float32)
        if C.src.scaled == "step":
            part *= _along_rows(load_scales(t.src, s.src, 0, src_rows, k, row_mask, C.src), C)
        if C.weights.scaled == "step":
            part *= _along_columns(load_scales(t.weights, s.weights, group, columns, k, columns < bound, C.weights), C)
        sums += part
    else:
        sums = _product(x, w, sums, C)
    return sums


@triton.jit
def _multiply(t, s, group, src_rows, row_mask, column, k_start, k_end, C: tl.constexpr):
    first = tl.zeros(
        (C.columns, C.rows) if C.swap else (C.rows, C.columns), tl.float32 if C.stepwise else C.accumulator
    )
    second = first
    for k in range(k_start, k_end, C.depth):
        x = load_tile(t.src, s.src, (0, src_rows, row_mask, k, k_end), C.depth, C.even_k, C.src, C)
        first = _step(first, x, t, s, group, src_rows, row_mask, column, k, k_end, 0, C)
        if C.gated:
            second = _step(second, x, t, s, group, src_rows, row_mask, column, k, k_end, 1, C)
    if C.swap:
        first, second = first.T, second.T
    return (first, second) if C.gated else (first,)


@triton.jit(do_not_specialize=["ragged_size"])
def tiled(t, s, ragged_size, C: tl.constexpr):
    # Launched early, the next product's blocks would crowd onto the first multiprocessors that fall idle.
    wait_for_previous_kernel(C.dependent_launch, LAUNCH_DEPENDENTS=False)
    groups = tl.arange(0, C.group_lanes)
    check_offsets(t, s, ragged_size, groups, C)
    group, start, size, row, column = locate(
        t, s, ragged_size, count_tiles(t, s, ragged_size, groups, C), tl.program_id(0), C
    )
    if C.ragged_k:
        first_row, row_end, k_start, k_end = row, s.dense_size, start, start + size
    else:
        first_row, row_end, k_start, k_end = start + row, start + size, 0, s.dense_size
    if first_row < row_end:
        indices = first_row + tl.arange(0, C.rows)
        mask = indices < row_end
        if group < s.groups:
            sums = _multiply(t, s, group, source_rows(t, indices, mask, C), mask, column, k_start, k_end, C)
            store_tile(sums, t, s, group, Masked(indices[:, None], mask[:, None]), column, C)
        else:
            clear_tile(t, s, Masked(indices[:, None], mask[:, None]), column, C)
