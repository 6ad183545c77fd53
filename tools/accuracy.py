"""True values of the eltwise algorithms in float64, and how far a result lies from them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_FAR = 1e100
"""Stands in for infinity where a formula would give NaN in place of its limit."""


def _expm1(x: Tensor) -> Tensor:
    """Autograd's derivative of expm1 cancels far below zero."""
    return torch.where(x > -1, torch.expm1(x), torch.exp(x) - 1)


def _softplus(x: Tensor) -> Tensor:
    return torch.logaddexp(x, torch.zeros_like(x))


FORMULAS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "abs": lambda x, a, b: torch.abs(x),
    "clip": lambda x, a, b: torch.where(x <= a, a, torch.where(x > b, b, x)),
    "clip_v2": lambda x, a, b: torch.where(x <= a, a, torch.where(x >= b, b, x)),
    "elu": lambda x, a, b: torch.where(x > 0, x, a * _expm1(torch.where(x > 0, 0, x))),
    "exp": lambda x, a, b: torch.exp(x),
    "gelu_erf": lambda x, a, b: x * torch.special.log_ndtr(x).exp(),
    "gelu_tanh": lambda x, a, b: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "hardsigmoid": lambda x, a, b: torch.nn.functional.hardtanh(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: x * torch.nn.functional.hardtanh(a * x + b, 0, 1),
    "linear": lambda x, a, b: a * x + b,
    "log": lambda x, a, b: torch.log(x),
    "logistic": lambda x, a, b: torch.sigmoid(x),
    "mish": lambda x, a, b: x * torch.tanh(_softplus(x)),
    "pow": lambda x, a, b: a * x**b,
    "relu": lambda x, a, b: torch.nn.functional.leaky_relu(x, a),
    "round": lambda x, a, b: torch.round(x),
    "soft_relu": lambda x, a, b: _softplus(a * x) / a,
    "sqrt": lambda x, a, b: torch.sqrt(x),
    "square": lambda x, a, b: torch.square(x),
    "swish": lambda x, a, b: x * torch.sigmoid(a * x),
    "tanh": lambda x, a, b: torch.tanh(x),
}
"""Autograd's derivatives of these are oneDNN's, at the kinks too."""

CANCELLING = ("gelu_erf", "gelu_tanh", "hardsigmoid", "hardswish", "linear", "mish", "soft_relu", "swish")
"""In these a tail or a zero crossing magnifies an earlier rounding, so they may meet the absolute bound instead."""

ULPS = {torch.float32: 4, torch.bfloat16: 1, torch.float16: 1}
ABSOLUTE = 1e-6


class Setting(NamedTuple):
    alg: str
    alpha: float = 0.0
    beta: float = 0.0

    def __str__(self) -> str:
        return self.alg + (f"({self.alpha:.4g}, {self.beta:.4g})" if self.alpha or self.beta else "")


_PARAMETERS = {
    "clip": [(-2, 3)],
    "clip_v2": [(-2, 3)],
    "elu": [(1,), (-2,)],
    "hardsigmoid": [(1 / 6, 0.5), (-2, 3)],
    "hardswish": [(1 / 6, 0.5), (-2, 3)],
    "linear": [(-0.75, 3), (0, 2)],
    "pow": [(1, 1.5), (2, -1), (1, 3), (1, 0.5), (1, -0.5), (3, 0), (1, 2), (-1, -2.25)],
    "relu": [(0,), (0.25,), (-2,)],
    "soft_relu": [(1,), (-1,), (2,)],
    "swish": [(1,), (1.702,), (-2,), (0,)],
}
SETTINGS = [Setting(alg, *values) for alg in FORMULAS for values in _PARAMETERS.get(alg, [()])]
USUAL = [Setting(alg, *_PARAMETERS.get(alg, [()])[0]) for alg in FORMULAS]


def true_value(x: Tensor, alg: str, alpha: float = 0.0, beta: float = 0.0) -> Tensor:
    """In float64, for alpha and beta as f32 holds them. NaN gives NaN, and an infinity the limit."""
    x, (alpha, beta) = x.cpu().double(), torch.tensor([alpha, beta], dtype=torch.float32).tolist()
    y = FORMULAS[alg](x, alpha, beta)
    if bool(x.isfinite().all()):
        return y
    far = FORMULAS[alg](x.clamp(-_FAR, _FAR), alpha, beta)
    return torch.where(x.isnan(), x, torch.where(x.isinf() & (y.isnan() | far.isnan()), far, y))


def inputs(dtype: torch.dtype) -> Tensor:
    """Every 16-bit value. For f32: as many spread over all exponents, and as many again where functions bend."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype.itemsize == 2:
        return patterns.short().view(dtype)
    generator = torch.Generator().manual_seed(0)
    low_bits = torch.randint(2**16, patterns.shape, generator=generator, dtype=torch.int32)
    bends = [scale * torch.randn(2**14, generator=generator) for scale in (0.5, 2, 6, 50)]
    exact = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.0, 3.0, -3.0, math.inf, -math.inf, math.nan])
    return torch.cat([exact, (patterns << 16 | low_bits).view(dtype), *bends])


class Errors(NamedTuple):
    """For each element. A wrong NaN or infinity counts as infinitely wrong."""

    ulps: Tensor
    absolute: Tensor  # Over max(1, |x|).


def errors(x: Tensor, actual: Tensor, expected: Tensor) -> Errors:
    """`expected` is in float64. Below f32's normal range, a unit is at least that range's smallest value."""
    limits, got = torch.finfo(actual.dtype), actual.cpu().double()
    beyond = 2.0 ** math.frexp(limits.max)[1]  # Infinity is the next value after the largest.
    distance = (got.clamp(-beyond, beyond) - expected.clamp(-beyond, beyond)).abs().nan_to_num(math.inf, math.inf)
    distance = torch.where(got.isnan() & expected.isnan(), 0, distance)
    size = expected.abs().nan_to_num(1.0).clamp(limits.tiny, limits.max)
    unit = torch.ldexp(torch.full_like(size, limits.eps / 2), torch.frexp(size).exponent)
    subnormal = torch.finfo(torch.float32).tiny
    unit = torch.where(expected.abs() < subnormal, unit.clamp(min=subnormal), unit)
    return Errors(distance / unit, distance / x.cpu().double().abs().nan_to_num(1.0, 1.0).clamp(min=1))
