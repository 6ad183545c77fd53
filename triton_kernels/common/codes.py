"""The types that Triton lacks: s4, u4, f4_e2m1 and e8m0. A code has a uint8 to itself."""

import triton
import triton.language as tl

from . import elementary as fn
from .convert import to_range


@triton.constexpr_function
def is_half(code):
    return code in ("s4", "u4", "f4_e2m1")


@triton.jit
def f4_values(nibbles):
    """As f32. Moved to the sign and the bottom of an f16's exponent, any code is its value times 2^-14."""
    half = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 2.0**14


@triton.jit
def e8m0_values(codes):
    """As f32. Code 0 is the subnormal 2^-127, and the multiply-add turns code 255 from infinity into NaN."""
    values = tl.maximum(codes.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return tl.fma(values, 0.0, values)


@triton.jit
def e4m3_values(codes):
    """As f32, with no fp8 instruction. Placed as in `f4_values`, a code is its value times 2^-8."""
    half = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where(codes & 0x7F == 0x7F, float("nan"), half.to(tl.float32) * 2.0**8)


@triton.jit
def decode(code, CODE: tl.constexpr):
    """The same values in a type that Triton has. Where CODE is "", they are in one already."""
    if CODE == "s4":
        y = (code << 4).to(tl.int8) >> 4
    elif CODE == "f4_e2m1":
        y = f4_values(code.to(tl.uint16))
    elif CODE == "e8m0":
        y = e8m0_values(code)
    else:
        y = code
    return y


@triton.jit
def encode(x, CODE: tl.constexpr):
    """f32 as codes: nearest even and saturating, but for e8m0, which keeps the exponent's bits as oneDNN does."""
    if CODE == "s4":
        code = to_range(x, -8, 7) & 15
    elif CODE == "u4":
        code = to_range(x, 0, 15)
    elif CODE == "f4_e2m1":
        size = tl.where(tl.abs(x) < 6.0, tl.abs(x), 6.0)  # NaN too.
        # Codes are evenly spaced below 2, from 2 to 4, and from 4 to 6: the least of three lines, each rounded.
        lower = tl.minimum(tl.fma(size, 2.0, fn.ROUNDER), size + (fn.ROUNDER + 2))
        code = tl.minimum(lower, tl.fma(size, 0.5, fn.ROUNDER + 4)).to(tl.int32, bitcast=True)
        code += tl.where((x.to(tl.int32, bitcast=True) < 0) & (x == x), 8, 0)
    else:
        code = x.to(tl.int32, bitcast=True) >> 23
    return code.to(tl.uint8)
