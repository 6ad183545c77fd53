"""What `moe` computes between its two products."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..core.algorithms import eltwise_algorithm, number
from ..core.errors import InvalidArguments


class Gate(NamedTuple):
    """Gated: alg(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Otherwise alg(x), squared for relu2.

    The gate is the pre-activation's first half, or its even columns if interleaved. No limit is inf.
    """

    alg: str
    alpha: float
    beta: float
    gated: bool
    interleaved: bool
    limit: float
    up_offset: float
    squared: bool = False


@dataclass(frozen=True)
class Activation:
    """`alg(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, or `alg(x)` if not `gated`.

    `alg` is an eltwise algorithm and `alpha` its parameter. Ungated, it may also be "relu2", the square of relu.
    """

    alg: str
    alpha: float | None = None
    _: KW_ONLY
    gated: bool = True
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        _gate(self.alg, False, self.gated, self.alpha, self.limit, self.up_offset)
        for name in ("alpha", "limit", "up_offset"):
            if isinstance(value := getattr(self, name), np.generic):
                object.__setattr__(self, name, float(value))  # type: ignore[arg-type]


Activation.__module__ = "dnnl_torch"  # Saved files name the class by this path.
torch.serialization.add_safe_globals([Activation])


def describe_gate(
    activation: str, interleaved: bool, gated: bool | None, alpha: float | None, limit: float | None, up_offset: float
) -> Gate:
    """The operator's arguments as a gate. `activation` names a preset, or an algorithm if `gated` is given."""
    if gated is not None:
        return _gate(activation, interleaved, gated, alpha, limit, up_offset)
    preset = PRESETS.get(activation.strip().lower()) if isinstance(activation, str) else None
    if preset is None:
        raise InvalidArguments(f"activation is {activation!r}; expected an Activation or one of {', '.join(PRESETS)}")
    if alpha is not None or limit is not None or up_offset:
        raise InvalidArguments(f"{activation} is a preset; alpha, limit and up_offset need an algorithm and `gated`")
    return _gate(preset.alg, interleaved, preset.gated, preset.alpha, preset.limit, preset.up_offset)


def _gate(alg: str, interleaved: bool, gated: bool, alpha: float | None, limit: float | None, up_offset: float) -> Gate:
    for name, flag in (("gated", gated), ("interleaved", interleaved)):
        if not isinstance(flag, bool):
            raise InvalidArguments(f"{name} is {flag!r}; expected True or False")
    if limit is not None and not number(limit, "limit") > 0:
        raise InvalidArguments(f"limit is {limit!r}; expected a positive number or None")
    if not abs(number(up_offset, "up_offset")) < math.inf:
        raise InvalidArguments(f"up_offset is {up_offset!r}; expected a finite number")
    for name, given in (("limit", limit), ("up_offset", up_offset), ("interleaved", interleaved)):
        if given and not gated:
            raise InvalidArguments(f"{name} is {given}; only a gated activation uses it")
    squared = isinstance(alg, str) and alg.strip().lower() == "relu2"
    if squared and gated:
        raise InvalidArguments("alg is 'relu2'; it needs gated=False")
    name, alpha, beta = eltwise_algorithm("relu" if squared else alg, alpha)
    return Gate(name, alpha, beta, gated, interleaved, float(limit or math.inf), float(up_offset), squared)


PRESETS = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "reglu": Activation("relu"),
    "swiglu_oai": Activation("swish", 1.702, limit=7.0, up_offset=1.0),
    **{name: Activation(name, gated=False) for name in ("gelu", "relu", "relu2", "silu")},
}
