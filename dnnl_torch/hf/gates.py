"""Recognise an experts module's gate by what it computes: show it a probe, fit an Activation, and check the fit."""

from __future__ import annotations

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..backends.reference.algorithms import FORWARD
from ..core.algorithms import eltwise_algorithm
from ..problems.activation import Activation

_Fit = tuple[str, float | None, bool, float | None, float]
"""An Activation's fields, as constants that torch.compile can carry."""

_NEAR, _FAR = 0.5, 2**30
_OUTSIDE_THE_GATE = ("up_proj", "down_proj", "post_expert_norm")
_WITHOUT_ALPHA = ("gelu_erf", "gelu_tanh", "mish", "hardswish", "logistic", "tanh", "linear")


def apply_gate(module: Any, pre_activation: Tensor) -> Tensor:
    result: Tensor = module._apply_gate(pre_activation) if module.has_gate else module.act_fn(pre_activation)
    return result


def recognise(module: Any, intermediate: int) -> Activation | None:
    """The activation that `module` applies, or None if `moe` has no such thing."""
    if torch.compiler.is_dynamo_compiling():  # The probe is traced, so that its guards stand, and is then dead code.
        return _recognise(module, intermediate)
    attributes = vars(module)
    names, settings, activation = attributes.get("_dnnl_gate", ((), None, None))
    if settings != _settings(module, names):
        # A new thread is free of the caller's modes: fake tensors, autocast, transforms, a default device.
        with ThreadPoolExecutor(1) as pool:
            activation = pool.submit(_try_to_recognise, module, intermediate).result()
        names = ("_apply_gate", *(name for name, value in attributes.items() if isinstance(value, (int, float))))
        attributes["_dnnl_gate"] = names, _settings(module, names), activation
    return activation  # type: ignore[no-any-return]


def _settings(module: Any, names: tuple[str, ...]) -> list[Any]:
    """What a gate is made from. If any of it changes, the gate is probed again."""
    return [getattr(module, "act_fn", None), *map(vars(module).get, names)]


def _try_to_recognise(module: Any, intermediate: int) -> Activation | None:
    try:
        return _recognise(module, intermediate)
    except Exception:  # It may run only on a GPU, say. A real fault comes back when it is called in earnest.
        return None


def _recognise(module: Any, intermediate: int) -> Activation | None:
    state = (*module.named_parameters(), *module.named_buffers())
    if any(not any(part in name for part in _OUTSIDE_THE_GATE) for name, _ in state):
        return None  # The gate has tensors of its own, which may be trained.
    gate, up = _points(intermediate)
    probe = torch.stack((gate, up), 1 if module.is_concatenated else 2).flatten(1) if module.has_gate else gate
    response = apply_gate(module, probe)
    if response.shape != gate.shape or (fit := _fit(response, module.has_gate)) is None:
        return None
    alg, alpha, gated, limit, up_offset = fit
    return Activation(alg, alpha, gated=gated, limit=limit, up_offset=up_offset)


def _points(width: int) -> Tensor:
    """Gate and up values, [2, rows, width]. Neighbouring columns differ, which exposes a gate that mixes them.

    The first four give the parameters. The rest reach past any clamp, and check them. They are written here because
    torch.compile would take a global's floats for variables.
    """
    gates = (-1e4, -30.0, -6.5, -2.7, -1.1, -0.2, 0.0, 0.3, 0.9, 1.9, 3.4, 6.5, 12.0, 150.0, 1e4)
    grid = itertools.product(gates, (-1e4, -4.2, -0.6, 1.3, 1e4))
    pairs = [(_NEAR, 0.0), (_NEAR, _NEAR), (_NEAR, _FAR), (-_NEAR, _NEAR), *grid]
    points, rows = torch.tensor(pairs, dtype=torch.float64, device="cpu"), len(pairs) // width + 2
    return points.T.repeat(1, rows * width // len(pairs) + 1)[:, : rows * width].unflatten(1, (rows, width))


def _tidy(value: Tensor) -> float:
    """The short decimal that a measured parameter stands for."""
    return float(f"{round(float(value), 7):.6g}")


@torch.compiler.assume_constant_result
def _fit(response: Tensor, gated: bool) -> _Fit | None:
    gate, up = _points(response.shape[1]).flatten(1)
    response = response.detach().flatten().double()
    at_zero, at_near, at_far, at_negative = response[:4]
    limit, up_offset, factor = None, 0.0, torch.ones_like(up)
    if gated:
        slope = (at_near - at_zero) / _NEAR
        up_offset, reach = _tidy(at_zero / slope), _tidy((at_far - at_zero) / slope)
        if not (math.isfinite(up_offset) and reach > 0):
            return None
        if reach < _FAR / 2:
            limit, gate, up = reach, gate.clamp(max=reach), up.clamp(-reach, reach)
        factor = up + up_offset
    alphas = {"relu": at_negative / factor[3] / -_NEAR, "swish": (at_near / factor[1] / _NEAR).logit() / _NEAR}
    guesses: dict[str, float | None] = {alg: _tidy(alpha) for alg, alpha in alphas.items() if alpha.isfinite()}
    guesses |= dict.fromkeys(_WITHOUT_ALPHA if gated else (*_WITHOUT_ALPHA, "relu2"))
    for alg, alpha in guesses.items():
        values = gate.relu().square() if alg == "relu2" else FORWARD[alg](gate, *eltwise_algorithm(alg, alpha)[1:])
        if ((response - values * factor).abs() <= 1e-5 * (values.abs() + 0.1) * factor.abs()).all():
            return alg, alpha, gated, limit, up_offset
    return None
