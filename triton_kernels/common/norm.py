"""RMS normalization of rows that are in registers: a block [N] or [rows, N], with zeros past the row's `width`."""

import triton
import triton.language as tl


@triton.jit
def add_residual(x, residual, TYPE: tl.constexpr):
    """The sum in f32, rounded as it will be stored in TYPE. The norm is of that, as if the sum had been read back."""
    return (x.to(tl.float32) + residual.to(tl.float32)).to(TYPE).to(tl.float32)


@triton.jit
def inverse_rms(x, eps, width):
    """Of f32 rows. It broadcasts against them."""
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) * (1.0 / width) + eps)


@triton.jit
def rms_normalize(x, weight, eps, width):
    """In f32. `weight` holds values that broadcast against the rows, or is None."""
    y = x.to(tl.float32)
    y *= inverse_rms(y, eps, width)
    if weight is not None:
        y *= weight.to(tl.float32)
    return y
