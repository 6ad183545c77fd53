"""Conversions between f32 and the stored types. Gluon kernels can call them."""

import triton
import triton.language as tl

from . import elementary as fn
from .elementary import ROUNDER


@triton.jit
def widen(x):
    """Any stored type as f32."""
    if x.dtype.is_fp8e5():  # The top half of an f16.
        y = (x.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        y = x.to(tl.float32)
    return y


@triton.jit
def _to_e5m2(x):
    # The instruction saturates where this type has an infinity, and older GPUs round twice. So round in f32 first.
    size = fn.minimum(tl.abs(x), 65536.0)
    binade = (fn.maximum(size, 2.0**-14).to(tl.uint32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    rounder = binade * 2.0**21
    half = fn.copy_sign((size + rounder) - rounder, x).to(tl.float16)
    return (half.to(tl.uint16, bitcast=True) >> 8).to(tl.uint8).to(tl.float8e5, bitcast=True)


@triton.jit
def to_range(x, LOW: tl.constexpr, HIGH: tl.constexpr):
    """The nearest integer from LOW to HIGH, or 0 for NaN, in the low 22 bits of an int32."""
    x = tl.where(x > 0.0, x, 0.0) if LOW == 0 else fn.maximum(tl.where(x == x, x, 0.0), LOW * 1.0)
    return (fn.minimum(x, HIGH * 1.0) + ROUNDER).to(tl.int32, bitcast=True)


@triton.jit
def _to_integer(x, TYPE: tl.constexpr):
    LOW: tl.constexpr = TYPE.get_int_min_value()
    HIGH: tl.constexpr = TYPE.get_int_max_value()
    if TYPE.primitive_bitwidth <= 16:
        y = to_range(x, LOW, HIGH).to(TYPE)
    else:
        x = tl.where(x == x, x, 0.0)
        above = x >= (HIGH + 1) * 1.0  # f32 cannot hold HIGH itself.
        y = tl.where(above, HIGH, fn.round_to_even(tl.where(above, 0.0, fn.maximum(x, LOW * 1.0))).to(TYPE))
    return y


@triton.jit
def narrow(x, TYPE: tl.constexpr):
    """f32 as TYPE, rounded once to nearest even. Integers saturate and take NaN to 0; e4m3 saturates at 448."""
    if TYPE.is_bool():
        y = x != 0.0
    elif TYPE.is_int():
        y = _to_integer(x, TYPE)
    elif TYPE.is_fp8e5():
        y = _to_e5m2(x)
    elif TYPE.is_fp8e4nv():
        y = fn.clamp(x, -448.0, 448.0).to(TYPE)
    else:
        y = x.to(TYPE)
    return y
