"""The eltwise algorithms and their derivatives, on f32 blocks, for Triton and Gluon kernels alike.

alpha and beta are scalars, at run time or constant. NaN propagates, and an infinity gives the function's limit.
Set `FAST` where the result will be rounded to 16 bits or fewer.
"""

import triton
import triton.language as tl

from . import elementary as fn
from .elementary import INF, NORMAL_REACH

# gelu_tanh(x) = x * logistic(x * (_GELU_LINEAR + _GELU_CUBIC * x^2))
_GELU_LINEAR = tl.constexpr(1.5957691216057308)
_GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
_SATURATED = tl.constexpr(120.0)  # e^-_SATURATED is zero in f32.


@triton.jit
def _tamed(x, alpha):
    """x, made finite if alpha is 0, so that alpha * x has its limit at infinity."""
    bound = tl.where(alpha == 0.0, 1.0, INF)
    return fn.clamp(x, -bound, bound)


@triton.jit
def _vanishing(x, factor):
    """x * factor, for a factor that reaches 0 before x reaches infinity."""
    return tl.where(factor == 0.0, 0.0, x * factor)


@triton.jit
def _mish_parts(x, FAST: tl.constexpr):
    """e^x, and the n for which tanh(softplus(x)) = n / (n + 2)."""
    e = fn.exp(fn.minimum(x, 40.0), FAST)
    return e, tl.fma(e, e, e + e)


@triton.jit
def eltwise(x, alpha, beta, ALG: tl.constexpr, FAST: tl.constexpr = False):
    alpha, beta = tl.cast(alpha, tl.float32), tl.cast(beta, tl.float32)
    if ALG == "abs":
        y = tl.abs(x)
    elif ALG == "clip" or ALG == "clip_v2":
        y = fn.clamp(x, alpha, beta)
    elif ALG == "elu":
        y = tl.where(x > 0.0, x, alpha * fn.expm1(x, FAST))
    elif ALG == "exp":
        y = fn.exp(x, FAST)
    elif ALG == "gelu_erf":
        a = fn.minimum(tl.abs(x), NORMAL_REACH)
        y = tl.fma(a * -1.0, fn.normal_tail(a), fn.maximum(x, 0.0))
    elif ALG == "gelu_tanh":
        y = fn.times_logistic(x, x * tl.fma(x * x, _GELU_CUBIC, _GELU_LINEAR), 1.0, FAST)
    elif ALG == "hardsigmoid":
        y = fn.clamp(tl.fma(_tamed(x, alpha), alpha, beta), 0.0, 1.0)
    elif ALG == "hardswish":
        y = _vanishing(x, fn.clamp(tl.fma(_tamed(x, alpha), alpha, beta), 0.0, 1.0))
    elif ALG == "linear":
        y = tl.fma(_tamed(x, alpha), alpha, beta)
    elif ALG == "log":
        y = fn.log(x)
    elif ALG == "logistic":
        y = fn.times_logistic(1.0, x, 1.0, FAST)
    elif ALG == "mish":
        _, n = _mish_parts(x, FAST)
        y = _vanishing(x, fn.ratio(n, n + 2.0, FAST))
    elif ALG == "pow":
        y = alpha * _tamed(fn.power(x, beta, FAST), alpha)
    elif ALG == "relu":
        y = fn.maximum(x, tl.where(alpha == 0.0, 0.0, -INF))
        y = tl.where(y < 0.0, alpha * y, y)
    elif ALG == "round":
        y = fn.round_to_even(x)
    elif ALG == "soft_relu":
        v = alpha * x
        y = tl.fma(fn.log1p(fn.exp(-tl.abs(v), FAST), FAST), tl.div_rn(1.0, alpha), tl.where(v > 0.0, x, 0.0))
    elif ALG == "sqrt":
        y = fn.sqrt(x, FAST)
    elif ALG == "square":
        y = x * x
    elif ALG == "swish":
        y = fn.times_logistic(x, tl.where(alpha == 0.0, 0.0, x), alpha, FAST)
    else:
        tl.static_assert(ALG == "tanh", "unknown eltwise algorithm")
        y = fn.tanh(x, FAST)
    return y


@triton.jit
def _derivative_from_dst(y, alpha, beta, ALG: tl.constexpr):
    if ALG == "elu":
        d = tl.where(y > 0.0, 1.0, y + alpha)
    elif ALG == "exp":
        d = y
    elif ALG == "logistic":
        d = y * (1.0 - y)
    elif ALG == "sqrt":
        d = tl.div_rn(0.5, y)
    else:
        tl.static_assert(ALG == "tanh", "this algorithm's derivative needs its input")
        d = (1.0 - y) * (1.0 + y)
    return d


@triton.jit
def derivative(x, alpha, beta, ALG: tl.constexpr, FROM_DST: tl.constexpr = False, FAST: tl.constexpr = False):
    """d eltwise / d input. With `FROM_DST`, x is the forward output."""
    alpha, beta = tl.cast(alpha, tl.float32), tl.cast(beta, tl.float32)
    if ALG == "relu":
        d = tl.where(x > 0.0, 1.0, alpha)
    elif ALG == "clip_v2":
        d = tl.where((alpha < x) & (x < beta), 1.0, 0.0)
    elif FROM_DST:
        d = _derivative_from_dst(x, alpha, beta, ALG)
    elif ALG == "abs":
        d = tl.where(x == 0.0, 0.0, fn.clamp(x * INF, -1.0, 1.0))
    elif ALG == "clip":
        d = tl.where((alpha < x) & (x <= beta), 1.0, 0.0)
    elif ALG == "elu":
        d = tl.where(x > 0.0, 1.0, alpha * fn.exp(x, FAST))
    elif ALG == "exp":
        d = fn.exp(x, FAST)
    elif ALG == "gelu_erf":
        near = fn.clamp(x, -NORMAL_REACH, NORMAL_REACH)
        tail = fn.normal_tail(tl.abs(near))
        density = tl.exp2(tl.fma(near * near, -0.5 * fn.LOG2_E, -1.3257480647361592))  # log2(1 / sqrt(2 pi))
        d = tl.fma(near, density, tl.where(x < 0.0, tail, 1.0 - tail))
    elif ALG == "gelu_tanh":
        near = fn.clamp(x, -_SATURATED, _SATURATED)
        s, rest = fn.logistic_pair(near * tl.fma(near * near, _GELU_CUBIC, _GELU_LINEAR), FAST)
        d = tl.fma(near * tl.fma(near * near, 3 * _GELU_CUBIC, _GELU_LINEAR) * rest, s, s)
    elif ALG == "hardsigmoid":
        v = _tamed(x, alpha) * alpha + beta
        d = tl.where((v > 0.0) & (v < 1.0), alpha, 0.0)
    elif ALG == "hardswish":
        scaled = _tamed(x, alpha) * alpha
        v = scaled + beta
        d = tl.where(v <= 0.0, 0.0, tl.where(v >= 1.0, 1.0, scaled + v))
    elif ALG == "linear":
        d = tl.where(x == x, alpha, x)
    elif ALG == "log":
        d = tl.div_rn(1.0, x)
    elif ALG == "logistic":
        s, rest = fn.logistic_pair(x, FAST)
        d = s * rest
    elif ALG == "mish":
        near = fn.clamp(x, -_SATURATED, 40.0)
        e, n = _mish_parts(near, FAST)
        inverse = fn.ratio(1.0, n + 2.0, FAST)
        d = tl.fma(4.0 * near * inverse, tl.fma(e, e, e), n) * inverse
    elif ALG == "pow":
        d = alpha * beta * _tamed(fn.power(x, tl.where(beta == 0.0, 0.0, beta - 1.0), FAST), alpha * beta)
    elif ALG == "round":
        d = tl.where(x == x, 0.0, x)
    elif ALG == "soft_relu":
        d = fn.times_logistic(1.0, x, alpha, FAST)
    elif ALG == "sqrt":
        d = tl.div_rn(0.5, fn.sqrt(x, FAST))
    elif ALG == "square":
        d = x + x
    elif ALG == "swish":
        bound = tl.where(alpha == 0.0, 1.0, tl.div_rn(_SATURATED, tl.abs(alpha)))
        v = alpha * fn.clamp(x, -bound, bound)
        if FAST:
            s = fn.ratio(1.0, 1.0 + tl.exp2(v * -fn.LOG2_E), FAST)
            rest = 1.0 - s
        else:
            s, rest = fn.logistic_pair(v, FAST)
        d = tl.fma(v * rest, s, s)
    else:
        tl.static_assert(ALG == "tanh", "unknown eltwise algorithm")
        s, rest = fn.logistic_pair(x + x, FAST)
        d = 4.0 * s * rest
    return d
