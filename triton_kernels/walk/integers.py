"""Binary algorithms and conversions that are exact on integers, and saturate. Every value must fit in int64."""

import triton
import triton.language as tl

from ..common import convert
from ..common.chain import compare


@triton.constexpr_function
def holding(first, second):
    """The type in which to compute."""
    return tl.int32 if max(first.primitive_bitwidth, second.primitive_bitwidth) <= 8 else tl.int64


@triton.constexpr_function
def _may_overflow(first, second):
    return any(each.is_int64() or each.is_uint32() for each in (first, second))


@triton.jit
def _arithmetic(a, b, ALG: tl.constexpr):
    return a + b if ALG == "add" else a - b if ALG == "sub" else a * b


@triton.jit
def binary(first, second, cond, ALG: tl.constexpr):
    WORK: tl.constexpr = holding(first.dtype, second.dtype)
    a, b = first.to(WORK), second.to(WORK)
    if ALG == "add" or ALG == "sub" or ALG == "mul":
        y = _arithmetic(a, b, ALG)
        if _may_overflow(first.dtype, second.dtype):  # A result that wrapped is a multiple of 2^64 from an estimate.
            lost = _arithmetic(a.to(tl.float32), b.to(tl.float32), ALG) - y.to(tl.float32)
            y = tl.where(lost > 2.0**63, 2**63 - 1, tl.where(lost < -(2.0**63), -(2**63), y))
    elif ALG == "min":
        y = tl.minimum(a, b)
    elif ALG == "max":
        y = tl.maximum(a, b)
    elif ALG == "select":
        y = tl.where(cond != 0.0, a, b)
    else:
        y = compare(a, b, ALG).to(WORK)
    return y


@triton.jit
def _round_to_odd(x):
    """An f32 that a narrower type rounds as it would have rounded x, which is at most 2^62 in size."""
    nearest = x.to(tl.float32)
    back = nearest.to(x.dtype)
    toward_zero = nearest.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(x)).to(tl.int32)
    return (toward_zero | (back != x).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def narrow(x, TYPE: tl.constexpr):
    """int32 or int64 as TYPE."""
    if TYPE.is_bool():
        y = x != 0
    elif TYPE.is_int():
        y = tl.maximum(x, max(TYPE.get_int_min_value(), x.dtype.get_int_min_value()))
        y = tl.minimum(y, min(TYPE.get_int_max_value(), x.dtype.get_int_max_value())).to(TYPE)
    elif TYPE.is_fp32():
        y = x.to(TYPE)
    else:
        y = convert.narrow(_round_to_odd(x), TYPE)
    return y
