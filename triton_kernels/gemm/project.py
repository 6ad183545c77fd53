"""A decode step's dense products in one launch. A block keeps all of K for a few columns in its registers.

It loads and decodes them before it waits for the previous kernel, so the weights stream in while that one runs. Every
block then adds the residual and normalizes the row for itself, which costs less than another launch would.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.convert import widen
from ..common.signals import wait_for_previous_kernel
from .dynamic import requantized
from .load import load_scales, load_tile


class Weights(NamedTuple):
    """The fields of a `Stored` that load.py reads."""

    data: tl.tensor
    scales: tl.tensor | None
    zero_points: tl.tensor | None
    second_scales: tl.tensor | None
    float_offsets: tl.tensor | None
    offset_scales: tl.tensor | None


@triton.jit
def _pick(index, pointers):
    picked = pointers[0]
    for i in tl.static_range(1, len(pointers)):
        picked = tl.where(index == i, pointers[i], picked)
    return picked


@triton.jit
def _locate(widths, COLUMNS: tl.constexpr):
    """Which product this block belongs to, that product's width and first column in dst, and the block's own column."""
    column = tl.program_id(0) * COLUMNS
    product, width, start = column * 0, column * 0 + widths[0], column * 0
    for i in tl.static_range(1, len(widths)):
        covered = (width + COLUMNS - 1) // COLUMNS * COLUMNS
        is_later = (product == i - 1) & (column >= covered)
        column, start = tl.where(is_later, column - covered, column), tl.where(is_later, start + width, start)
        product, width = tl.where(is_later, i, product), tl.where(is_later, widths[i], width)
    return product, width, start, column


@triton.jit(do_not_specialize=["rows"])
def project(
    weights, biases, dst, total, normed, src, residual, norm,
    s, widths, rows, src_stride, residual_stride, eps, residual_scale,
    CODES: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """`weights`, `biases` and `widths` have an entry for each product. With CODES, rows are quantized on the fly."""
    TYPE: tl.constexpr = dst.dtype.element_ty
    product, width, start, column = _locate(widths, C.columns)
    first = weights[0]
    own = Weights(
        _pick(product, [w.data for w in weights]),
        None if first.scales is None else _pick(product, [w.scales for w in weights]),
        None if first.zero_points is None else _pick(product, [w.zero_points for w in weights]),
        None if first.second_scales is None else _pick(product, [w.second_scales for w in weights]),
        None if first.float_offsets is None else _pick(product, [w.float_offsets for w in weights]),
        None if first.offset_scales is None else _pick(product, [w.offset_scales for w in weights]),
    )
    columns, depths = column + tl.arange(0, C.columns), tl.arange(0, C.depth)
    in_width, in_depth = columns < width, depths < s.dense_size
    tile = load_tile(own, s.weights, (0, columns, in_width, 0, s.dense_size), C.depth, C.even_k, C.weights, C)
    if C.weights.scaled == "finish":
        column_scales = load_scales(own, s.weights, 0, columns, 0, in_width, C.weights)
    if biases[0] is not None:
        addends = widen(tl.load(_pick(product, biases) + columns * s.bias.inner, in_width, 0.0))
    if norm is not None:
        gains = tl.load(norm + depths, in_depth, 0.0)
    wait_for_previous_kernel(C.dependent_launch)

    for row in range(rows):
        x = widen(tl.load(src + row * src_stride + depths, in_depth, 0.0))
        if norm is not None:
            is_stored = in_depth & (tl.program_id(0) == 0)
            if residual is not None:
                x = (widen(tl.load(residual + row * residual_stride + depths, in_depth, 0.0)) + x * residual_scale).to(
                    TYPE
                )
                tl.store(total + row * s.dense_size + depths, x, is_stored)
                x = widen(x)
            x = (x * tl.rsqrt(tl.sum(x * x, 0) / s.dense_size + eps) * widen(gains)).to(TYPE)
            tl.store(normed + row * s.dense_size + depths, x, is_stored)
            x = widen(x)
        if CODES is not None:
            x = requantized(x.reshape((C.depth // BLOCK, BLOCK)), CODES, LIMIT).reshape((C.depth,))
        sums = tl.sum(widen(tile) * x[None, :], 1)
        if C.weights.scaled == "finish":
            sums *= column_scales
        if biases[0] is not None:
            sums += addends
        tl.store(dst + row * s.dst.outer + start + columns, sums.to(TYPE), in_width)
