"""Between tokens and their rows in expert order. A block takes WIDTH columns of one token."""

import triton
import triton.language as tl

from ..common.convert import widen
from ..common.signals import wait_for_previous_kernel


@triton.jit
def _place(width, WIDTH: tl.constexpr):
    pieces = (width + WIDTH - 1) // WIDTH
    return tl.program_id(0) // pieces, tl.program_id(0) % pieces * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def _rows_of(routing, count, groups, token, choices, TOP_K: tl.constexpr):
    """The rows of a token's choices, and which of them have an expert."""
    rows = tl.load(routing + count + token * TOP_K + choices, choices < TOP_K, -1)
    return rows.to(tl.int64), (rows >= 0) & (rows < tl.minimum(tl.load(routing + count + count + groups - 1), count))


@triton.jit(do_not_specialize=["count"])
def combine(
    dst, rows, routing_weights, routing, weight_strides, count, groups, width,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """Each token's sum over its rows, in a fixed order, weighted by `routing_weights` unless that is None."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    token, columns = _place(width, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for first in range(0, TOP_K, CHOICES):
        choices = first + tl.arange(0, CHOICES)[:, None]
        indices, live = _rows_of(routing, count, groups, token, choices, TOP_K)
        values = widen(tl.load(rows + indices * width + columns[None, :], live & (columns < width)[None, :], 0.0))
        if routing_weights is not None:
            offsets = token.to(tl.int64) * weight_strides[0] + choices.to(tl.int64) * weight_strides[1]
            values *= widen(tl.load(routing_weights + offsets, live, 0.0))
        total += tl.sum(values, 0)
    tl.store(dst + token.to(tl.int64) * width + columns, total, columns < width)


@triton.jit(do_not_specialize=["count"])
def spread(
    rows, src, routing, strides, count, groups, width,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """A copy of each token in each of its rows."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    token, columns = _place(width, WIDTH)
    values = tl.load(src + token.to(tl.int64) * strides[0] + columns.to(tl.int64) * strides[1], columns < width)
    for first in range(0, TOP_K, CHOICES):
        indices, live = _rows_of(routing, count, groups, token, first + tl.arange(0, CHOICES)[:, None], TOP_K)
        tl.store(rows + indices * width + columns[None, :], values[None, :], live & (columns < width)[None, :])
