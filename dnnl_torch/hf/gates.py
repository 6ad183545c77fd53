"""Recognise an experts module's gate: trace it to a formula, and find the `Activation` that has the same one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..problems.activation import Activation
from .formulas import Formula, Symbol, Unknown, unary
from .internals import gate_name
from .recognition import Facts, ask
from .tracing import trace

_Fields = tuple[str, float | None, bool, float | None, float]
"""An Activation's alg, alpha, gated, limit and up_offset, as constants that torch.compile can carry."""


class Experts(nn.Module):
    """For type checking: what transformers' `use_experts_implementation` expects of a module, or gives it."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool
    gate_up_proj: Tensor
    up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor
    up_proj_bias: Tensor
    down_proj_bias: Tensor


def apply_gate(module: Experts, pre_activation: Tensor) -> Tensor:
    result: Tensor = getattr(module, gate_name(module.has_gate))(pre_activation)
    return result


def recognise(module: Experts, intermediate: int) -> Activation | None:
    """The activation that `module` is known to apply, derivative included, or None if its own gate has to run."""
    fields = ask(_identify, module, intermediate, module.has_gate, module.is_concatenated)
    if fields is None:
        return None
    if not torch.compiler.is_dynamo_compiling():
        return _cached_activation(*fields)
    # Dynamo guards the code that it traces. The call has no effect, so it is then removed.
    apply_gate(module, torch.empty(0, 2 * intermediate, device="cpu"))
    return _activation(*fields)


def _activation(alg: str, alpha: float | None, gated: bool, limit: float | None, up_offset: float) -> Activation:
    return Activation(alg, alpha, gated=gated, limit=limit, up_offset=up_offset)


_cached_activation = functools.lru_cache(maxsize=256)(_activation)


def _identify(facts: Facts, intermediate: int, gated: bool, concatenated: bool) -> _Fields | None:
    x = Symbol.input(range(2 * intermediate if gated else intermediate))
    try:
        result = trace(facts, gate_name(gated), x)
    except Unknown:
        return None
    if not isinstance(result, Symbol):
        return None
    for fields, candidate in _candidates(x, gated, concatenated, result.formula):
        if candidate.formula == result.formula:
            return fields
    return None


def _candidates(x: Symbol, gated: bool, concatenated: bool, formula: Formula) -> Iterator[tuple[_Fields, Symbol]]:
    """The activations that can be made with the constants in `formula`, each with what it computes from `x`."""
    alphas = _constants(formula, "product", "leaky_relu")
    if not gated:
        yield ("relu2", None, False, None, 0.0), unary("relu", x) ** 2
        for alg, alpha, value in _spellings(x, alphas):
            yield (alg, alpha, False, None, 0.0), value
        return
    half = x.shape.columns // 2
    gate, up = (x[:, :half], x[:, half:]) if concatenated else (x[:, ::2], x[:, 1::2])
    limit = max((bound for bound in _constants(formula, "clamp") if bound > 0), default=None)
    if limit is not None:
        gate, up = unary("clamp", gate, None, limit), unary("clamp", up, -limit, limit)
    for (alg, alpha, value), offset in itertools.product(_spellings(gate, alphas), {0.0, *_constants(formula, "sum")}):
        yield (alg, alpha, True, limit, offset), value * (up + offset)


def _constants(formula: Formula, *operations: str) -> set[float]:
    values = (value for part in formula.parts() if part.operation in operations for value in part.parameters)
    return {float(value) for value in values if isinstance(value, (int, float)) and math.isfinite(value)}


def _spellings(x: Symbol, alphas: set[float]) -> Iterator[tuple[str, float | None, Symbol]]:
    """Eltwise algorithms and their alpha, with the ways in which models write them."""
    yield "swish", 1.0, unary("silu", x)
    for alpha in {1.0, *alphas}:
        yield "swish", alpha, x * unary("sigmoid", alpha * x)
        yield "relu", alpha, unary("leaky_relu", x, alpha)
    yield "relu", 0.0, unary("relu", x)
    yield "gelu_erf", None, unary("gelu", x, "none")
    yield "gelu_erf", None, x / 2 * (1 + unary("erf", x / math.sqrt(2)))
    yield "gelu_tanh", None, unary("gelu", x, "tanh")
    for root in (math.sqrt(2 / math.pi), 0.7978845608):  # The second is the first to ten digits.
        yield "gelu_tanh", None, x / 2 * (1 + unary("tanh", root * (x + 0.044715 * x**3)))
        yield "gelu_tanh", None, x / 2 * (1 + unary("tanh", root * x * (1 + 0.044715 * x**2)))
    yield "logistic", None, unary("sigmoid", x)
    yield "linear", None, x
    for alg in ("hardswish", "mish", "tanh"):
        yield alg, None, unary(alg, x)
