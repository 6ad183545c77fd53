"""Activations to 8 bits on the fly, with a block for each row."""

import triton
import triton.language as tl

from ..common.convert import narrow, widen
from ..common.signals import wait_for_previous_kernel


@triton.jit
def _load(row, stride, columns, width):
    return widen(tl.load(row + columns.to(tl.int64) * stride, columns < width, 0.0))


@triton.jit
def _magnitudes(x):
    """As integers, which order as the floats do, with NaN on top."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale(largest, LIMIT: tl.constexpr):
    return tl.div_rn(largest.to(tl.float32, bitcast=True), LIMIT)


@triton.jit
def _codes(x, scales, TYPE: tl.constexpr):
    return narrow(tl.div_rn(x, tl.where(scales == 0.0, 1.0, scales)), TYPE)


@triton.jit
def _store(codes, columns, width, x, scales):
    tl.store(codes + columns, _codes(x, scales, codes.dtype.element_ty), columns < width)


@triton.jit
def requantized(blocks, TYPE: tl.constexpr, LIMIT: tl.constexpr):
    """What is left of each row of `blocks`, in f32, once it has been quantized with a scale of its own."""
    scales = _scale(tl.max(_magnitudes(blocks), 1), LIMIT)[:, None]
    return widen(_codes(blocks, scales, TYPE)) * scales


@triton.jit
def quantize_rows(
    codes, scales, src, strides, width,
    LIMIT: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """`codes` and `scales` are dense. There is a scale for each BLOCK columns, or for the row if that is None."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    index = tl.program_id(0).to(tl.int64)
    row, codes, lanes = src + index * strides[0], codes + index * width, tl.arange(0, WIDTH)
    if BLOCK is None:
        largest = tl.zeros((WIDTH,), tl.int32)
        for first in range(0, width, WIDTH):
            largest = tl.maximum(largest, _magnitudes(_load(row, strides[1], first + lanes, width)))
        scale = _scale(tl.max(largest, 0), LIMIT)
        tl.store(scales + index, scale)
        for first in range(0, width, WIDTH):
            _store(codes, first + lanes, width, _load(row, strides[1], first + lanes, width), scale)
    else:
        count = (width + BLOCK - 1) // BLOCK
        for first in range(0, count, WIDTH // BLOCK):
            runs = first + tl.arange(0, WIDTH // BLOCK)
            columns = runs[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
            x = _load(row, strides[1], columns, width)
            found = _scale(tl.max(_magnitudes(x), 1), LIMIT)
            tl.store(scales + index * count + runs, found, runs < count)
            _store(codes, columns, width, x, found[:, None])
