"""Elementary functions on f32 blocks, from which the eltwise algorithms are made.

`FAST` trades the last bits for instructions: the relative error grows to a few millionths, which a result
rounded to 16 bits does not show. Nothing here makes a tensor of its own, so Gluon kernels can call all of it.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)
# Adding this to a value below 2^22 rounds it to an integer, which then sits in the low bits of the sum.
ROUNDER = tl.constexpr(1.5 * 2**23)

# Minimax coefficients, highest power first.
# (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2, to 1.3e-8 of expm1(r).
_EXPM1 = tl.constexpr((0.00139464845, 0.0083666062, 0.0416662805, 0.166665435, 0.5))
# (log1p(u) - u) / u^2 for u in [0, 1], to 5.1e-9 and 1.4e-6 of log1p(u).
_LOG1P = tl.constexpr((
    -0.00331835495, 0.020204084, -0.0576635599, 0.106804714, -0.153553501, 0.196953863, -0.249585852, 0.33330512,
    -0.499999315,
))  # fmt: skip
_LOG1P_FAST = tl.constexpr((0.0145876268, -0.0678493157, 0.151025787, -0.236112565, 0.33140409, -0.499907464))
# log2(Phi(-a)) for a in [0, NORMAL_REACH], to 5e-8 of Phi or 0.3% of it, whichever is less.
_LOG2_NORMAL_TAIL = tl.constexpr((
    1.56269664e-10, -1.05289457e-08, 2.95572676e-07, -4.43834824e-06, 3.72795439e-05, -0.000147149578,
    -0.000257832988, 0.00723021943, -0.0526065305, -0.459176272, -1.15110815, -1.0,
))  # fmt: skip
NORMAL_REACH = tl.constexpr(14.5)  # Beyond it the normal distribution's tail and density underflow.


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clamp(x, low, high):
    return minimum(maximum(x, low), high)


@triton.jit
def copy_sign(magnitude, x):
    sign = x.to(tl.uint32, bitcast=True) & 0x80000000
    return (magnitude.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def round_to_even(x):
    size = tl.abs(x)
    return copy_sign(tl.where(size < 2.0**23, (size + 2.0**23) - 2.0**23, size), x)


@triton.jit
def _horner(x, COEFFICIENTS: tl.constexpr):
    total = tl.fma(x, COEFFICIENTS[0], COEFFICIENTS[1])
    for i in tl.static_range(2, len(COEFFICIENTS.value)):
        total = tl.fma(total, x, COEFFICIENTS[i])
    return total


@triton.jit
def ratio(a, b, FAST: tl.constexpr):
    """a / b, for b >= 1. The inverse square root is the one bare reciprocal that every target offers."""
    if FAST:
        root = tl.rsqrt(b)
        y = a * root * root
    else:
        y = tl.div_rn(a, b)
    return y


@triton.jit
def quotient_by_few(a, b):
    """a / b with no branch, where many elements share each divisor. Below 2^-100 and at overflow it may be an ulp off.

    A product with the rounded reciprocal, corrected once by its exact remainder, is the rounded quotient (Markstein).
    Both sides are first scaled by a power of two, so that neither the reciprocal nor the remainder underflows.
    """
    exponent = tl.minimum((b.to(tl.int32, bitcast=True) >> 23) & 255, 252)
    scale = power_of_two(126 - exponent)
    divisor = tl.abs(b) * scale
    # Negated, so that a zero keeps its sign.
    dividend, reciprocal = a * (copy_sign(scale, b) * -1.0), tl.div_rn(-1.0, divisor)
    rough = dividend * reciprocal
    y = tl.fma(tl.fma(rough, divisor, dividend), reciprocal, rough)
    return tl.where(y == y, y, rough)  # An infinity has no remainder.


@triton.jit
def power_of_two(n):
    return ((n + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _reduce(x):
    """The n and m for which e^x = 2^n * (1 + m)."""
    rounded = tl.fma(x, LOG2_E, ROUNDER)
    n = rounded - ROUNDER
    # ln(2) in two parts, the first short enough for its product with n to be exact.
    r = tl.fma(n, -1.42860677e-6, tl.fma(n, -0.693145751953125, x))
    return rounded.to(tl.int32, bitcast=True) - 0x4B400000, tl.fma(_horner(r, _EXPM1), r * r, r)


@triton.jit
def exp(x, FAST: tl.constexpr):
    if FAST:
        root = tl.exp2(x * (LOG2_E / 2))  # The instruction flushes subnormal results; squaring does not.
        y = root * root
    else:
        n, m = _reduce(clamp(x, -105.0, 89.0))
        y = (1.0 + m) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))
    return y


@triton.jit
def expm1(x, FAST: tl.constexpr):
    """For x up to 88."""
    if FAST:
        series = tl.fma(tl.fma(tl.fma(x, 1 / 24, 1 / 6), x, 0.5), x * x, x)
        y = tl.where(tl.abs(x) < 0.125, series, tl.exp2(x * LOG2_E) - 1.0)
    else:
        n, m = _reduce(maximum(x, -20.0))
        scale = power_of_two(n)
        y = tl.fma(m, scale, scale - 1.0)
    return y


@triton.jit
def log1p(u, FAST: tl.constexpr):
    """For u in [0, 1]."""
    return tl.fma(_horner(u, _LOG1P_FAST if FAST else _LOG1P), u * u, u)


@triton.jit
def log(x):
    subnormal = x < 2.0**-126  # The library's logarithm may take these for zero.
    return tl.log(tl.where(subnormal, x * 2.0**24, x)) - tl.where(subnormal, 16.635532333438686, 0.0)


@triton.jit
def sqrt(x, FAST: tl.constexpr):
    subnormal = x < 2.0**-126  # As in `log`.
    normal = tl.where(subnormal, x * 2.0**24, x)
    root = tl.sqrt(normal) if FAST else tl.sqrt_rn(normal)
    return tl.where(subnormal, root * 2.0**-12, root)


@triton.jit
def power(x, p, FAST: tl.constexpr):
    """x^p for a scalar p, which has no value for NaN, nor for a fractional power of anything below zero."""
    if p == 2.0:
        y = x * x
    elif p == 1.0:
        y = x
    elif p == 3.0:
        y = x * x * x
    elif p == 0.0:
        y = tl.where(x == x, 1.0, x)
    else:
        # The exponential multiplies the logarithm's error by up to 88.
        if FAST:
            size = exp(p * log(tl.abs(x)), FAST)
        else:
            size = tl.exp2(p.to(tl.float64) * tl.log2(tl.abs(x.to(tl.float64)))).to(tl.float32)
        size = tl.where(tl.abs(x) == 1.0, 1.0, size)
        keeps_sign = (p - 2.0 * tl.floor(0.5 * p) == 1.0) | (tl.abs(p) == 0.5)  # Square roots keep that of zero.
        y = tl.where(keeps_sign, copy_sign(size, x), size)
        y = tl.where(x < 0.0, y * tl.where(tl.floor(p) == p, 1.0, float("nan")), y)
    return y


@triton.jit
def times_logistic(x, v, scale, FAST: tl.constexpr):
    """x / (1 + e^(-scale * v)), and 0 once the divisor overflows, even for an infinite x of v's sign."""
    e = tl.exp2(v * (scale * -LOG2_E)) if FAST else exp(v * -scale, FAST)
    finite = clamp(x, tl.where(scale > 0.0, -LARGEST, -INF), tl.where(scale < 0.0, LARGEST, INF))
    return ratio(finite, 1.0 + e, FAST)


@triton.jit
def logistic_pair(v, FAST: tl.constexpr):
    """logistic(v) and 1 - logistic(v), neither by cancellation."""
    e = tl.exp2(tl.abs(v) * -LOG2_E) if FAST else exp(-tl.abs(v), FAST)
    large = ratio(1.0, 1.0 + e, FAST)
    small = e * large
    return tl.where(v < 0.0, small, large), tl.where(v < 0.0, large, small)


@triton.jit
def tanh(x, FAST: tl.constexpr):
    m = expm1(2.0 * minimum(tl.abs(x), 10.0), FAST)
    return copy_sign(ratio(m, m + 2.0, FAST), x)


@triton.jit
def normal_tail(a):
    """Phi(-a), for a in [0, NORMAL_REACH]."""
    return tl.exp2(_horner(a, _LOG2_NORMAL_TAIL))
