"""The names of the eltwise and binary algorithms, and the parameters that each takes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from .errors import InvalidArguments
from .spec import Spec
from .types import F64

REQUIRED = math.nan
"""Stands for the default of a parameter that has none."""


class Eltwise(NamedTuple):
    """Defaults of alpha and beta, with None for one that the algorithm does not use."""

    alpha: float | None = None
    beta: float | None = None
    from_dst: bool = False  # The derivative can be had from the output.
    keeps_integers: bool = False  # An integer src needs no out_dtype.


ELTWISE = {
    "abs": Eltwise(keeps_integers=True),
    "clip": Eltwise(REQUIRED, REQUIRED, keeps_integers=True),
    "clip_v2": Eltwise(REQUIRED, REQUIRED, from_dst=True, keeps_integers=True),
    "elu": Eltwise(1.0, from_dst=True),
    "exp": Eltwise(from_dst=True),
    "gelu_erf": Eltwise(),
    "gelu_tanh": Eltwise(),
    "hardsigmoid": Eltwise(1 / 6, 0.5),
    "hardswish": Eltwise(1 / 6, 0.5),
    "linear": Eltwise(1.0, 0.0, keeps_integers=True),
    "log": Eltwise(),
    "logistic": Eltwise(from_dst=True),
    "mish": Eltwise(),
    "pow": Eltwise(REQUIRED, REQUIRED),
    "relu": Eltwise(0.0, from_dst=True, keeps_integers=True),
    "round": Eltwise(keeps_integers=True),
    "soft_relu": Eltwise(1.0),
    "sqrt": Eltwise(from_dst=True),
    "square": Eltwise(keeps_integers=True),
    "swish": Eltwise(1.0),
    "tanh": Eltwise(from_dst=True),
}

# PyTorch's name: oneDNN's, and the default of alpha if it differs.
ALIASES = {
    "gelu": ("gelu_erf", None),
    "leaky_relu": ("relu", 0.01),
    "sigmoid": ("logistic", None),
    "silu": ("swish", None),
    "softplus": ("soft_relu", None),
}

ARITHMETIC = ("add", "sub", "mul", "div", "min", "max")
COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")
BINARY = (*ARITHMETIC, *COMPARISONS, "select")


def _known(alg: object, prefix: str, names: Iterable[str]) -> str:
    name = alg.strip().lower().removeprefix(f"{prefix}_") if isinstance(alg, str) else ""
    if name not in names:
        raise InvalidArguments(f"alg is {alg!r:.60}; the {prefix} algorithms are {', '.join(sorted(names))}")
    return name


def number(value: object, argument: str) -> float:
    """Python's and NumPy's real numbers, as a float."""
    if not isinstance(value, (float, int, numbers.Real)):
        shown = "a tensor" if isinstance(value, (Tensor, Spec)) else f"{value!r:.60}"
        raise InvalidArguments(f"{argument} is {shown}; expected a number")
    if isinstance(value, int) and abs(value) > F64.max:
        raise InvalidArguments(f"{argument} has {value.bit_length()} bits; expected a number that a float can hold")
    return float(value)


def _parameter(alg: str, name: str, given: float | None, default: float | None) -> float:
    given = None if given is None else number(given, name)
    if default is None:
        if given:
            raise InvalidArguments(f"{name} is {given}; {alg} does not use it")
        return 0.0
    value = default if given is None else given
    if value != value:  # math.isnan cannot take the symbolic floats of torch.compile(dynamic=True).
        raise InvalidArguments(f"{name} is {given}; {alg} needs a number for it")
    return value


def eltwise_algorithm(alg: str, alpha: float | None = None, beta: float | None = None) -> tuple[str, float, float]:
    """oneDNN's name for `alg`, with alpha and beta checked and filled in."""
    name = _known(alg, "eltwise", [*ELTWISE, *ALIASES])
    name, alias_alpha = ALIASES.get(name, (name, None))
    alpha = _parameter(name, "alpha", alpha, alias_alpha or ELTWISE[name].alpha)
    beta = _parameter(name, "beta", beta, ELTWISE[name].beta)
    if name in ("clip", "clip_v2") and beta < alpha:
        raise InvalidArguments(f"beta is {beta}; {name} needs it to be at least alpha, {alpha}")
    if name == "soft_relu" and alpha == 0:
        raise InvalidArguments("alpha is 0; soft_relu divides by it")
    return name, alpha, beta


def binary_algorithm(alg: str) -> str:
    return _known(alg, "binary", BINARY)
