"""Each algorithm and its derivative. x is the input, y the output, and a and b are alpha and beta."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, where

Formula = Callable[[Tensor, float, float], Tensor]

_C, _K = math.sqrt(2 / math.pi), 0.044715


def _scale(a: float, x: Tensor) -> Tensor:
    """a * x, whose limit at infinity is 0 if a is."""
    return a * x if a else where(x.isnan(), x, 0)


def _gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * gate, for a gate that closes faster than x can grow."""
    return where(x.isinf() & (gate == 0), 0, x) * gate


def _ramp(x: Tensor, a: float, b: float) -> Tensor:
    return (_scale(a, x) + b).clamp(0, 1)


def _indicator(condition: Tensor, x: Tensor) -> Tensor:
    return condition.to(x.dtype)


def _softplus(x: Tensor, a: float = 1.0) -> Tensor:
    return where(a * x > 0, x + (-a * x).clamp(max=0).exp().log1p() / a, (a * x).clamp(max=0).exp().log1p() / a)


def _power(x: Tensor, a: float, b: float) -> Tensor:
    """a * x**b, which has no value for NaN, nor for a fractional power of anything below zero."""
    return where(x.isnan() | ((x < 0) & (b % 1 > 0)), math.nan, _scale(a, x.pow(b)))


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(x * -math.sqrt(0.5)) / 2


def _bell(v: Tensor) -> Tensor:
    """The logistic function's slope."""
    return v.sigmoid() * (-v).sigmoid()


def _cubic(x: Tensor) -> Tensor:
    """gelu_tanh's gate, (1 + tanh(u)) / 2, is sigmoid(2u), which does not cancel. This is 2u."""
    return 2 * _C * x * (1 + _K * x * x)


FORWARD: dict[str, Formula] = {
    "abs": lambda x, a, b: x.abs(),
    "clip": lambda x, a, b: x.clamp(x.new_ones(()) * a, x.new_ones(()) * b),
    "clip_v2": lambda x, a, b: FORWARD["clip"](x, a, b),
    "elu": lambda x, a, b: where(x > 0, x, a * x.expm1()),
    "exp": lambda x, a, b: x.exp(),
    "gelu_erf": lambda x, a, b: _gate(x, _normal_cdf(x)),
    "gelu_tanh": lambda x, a, b: _gate(x, _cubic(x).sigmoid()),
    "hardsigmoid": _ramp,
    "hardswish": lambda x, a, b: _gate(x, _ramp(x, a, b)),
    "linear": lambda x, a, b: _scale(a, x) + b,
    "log": lambda x, a, b: x.log(),
    "logistic": lambda x, a, b: x.sigmoid(),
    "mish": lambda x, a, b: _gate(x, _softplus(x).tanh()),
    "pow": _power,
    "relu": lambda x, a, b: where(x > 0, x, _scale(a, x)),
    "round": lambda x, a, b: x.round(),
    "soft_relu": lambda x, a, b: _softplus(x, a),
    "sqrt": lambda x, a, b: x.sqrt(),
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: _gate(x, _scale(a, x).sigmoid()),
    "tanh": lambda x, a, b: x.tanh(),
}

DERIVATIVE: dict[str, Formula] = {
    "abs": lambda x, a, b: x.sign(),
    "clip": lambda x, a, b: _indicator((a < x) & (x <= b), x),
    "clip_v2": lambda x, a, b: _indicator((a < x) & (x < b), x),
    "elu": lambda x, a, b: where(x > 0, 1, a * x.clamp(max=0).exp()),
    "exp": lambda x, a, b: x.exp(),
    "gelu_erf": lambda x, a, b: _normal_cdf(x) + _gate(x, (-x * x / 2).exp()) / math.sqrt(2 * math.pi),
    "gelu_tanh": lambda x, a, b: _cubic(x).sigmoid() + _gate(2 * _C * x * (1 + 3 * _K * x * x), _bell(_cubic(x))),
    "hardsigmoid": lambda x, a, b: a * DERIVATIVE["clip_v2"](_ramp(x, a, b), 0, 1),
    "hardswish": lambda x, a, b: _ramp(x, a, b) + _gate(x, DERIVATIVE["hardsigmoid"](x, a, b)),
    "linear": lambda x, a, b: torch.full_like(x, a),
    "log": lambda x, a, b: x.reciprocal(),
    "logistic": lambda x, a, b: _bell(x),
    "mish": lambda x, a, b: _softplus(x).tanh() + _gate(x, x.sigmoid() * 4 * _bell(2 * _softplus(x))),
    "pow": lambda x, a, b: _power(x, a * b, b - 1) if b else torch.zeros_like(x),
    "relu": lambda x, a, b: where(x > 0, 1, torch.full_like(x, a)),
    "round": lambda x, a, b: torch.zeros_like(x),
    "soft_relu": lambda x, a, b: (a * x).sigmoid(),
    "sqrt": lambda x, a, b: 0.5 / x.sqrt(),
    "square": lambda x, a, b: 2 * x,
    "swish": lambda x, a, b: (v := _scale(a, x)).sigmoid() + _gate(v, _bell(v)),
    "tanh": lambda x, a, b: 4 * _bell(2 * x),
}

DERIVATIVE_FROM_DST: dict[str, Formula] = {
    "clip_v2": DERIVATIVE["clip_v2"],
    "elu": lambda y, a, b: where(y > 0, 1, y + a),
    "exp": lambda y, a, b: y,
    "logistic": lambda y, a, b: y * (1 - y),
    "relu": DERIVATIVE["relu"],
    "sqrt": lambda y, a, b: 0.5 / y,
    "tanh": lambda y, a, b: 1 - y * y,
}

FORMULAS = {"eltwise": FORWARD, "derivative": DERIVATIVE, "derivative_from_dst": DERIVATIVE_FROM_DST}
"""By the kind of step."""

BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
    "ge": torch.ge,
    "gt": torch.gt,
    "le": torch.le,
    "lt": torch.lt,
    "eq": torch.eq,
    "ne": torch.ne,
}
