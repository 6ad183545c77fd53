"""The worst error of each eltwise algorithm against float64, over every 16-bit value and 131,084 of f32."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import dnnl_torch as dt
from dnnl_torch.core.types import FLOATS
from tools import accuracy

from ..case import Case, Figures, Goal

DEVICES = ("cpu", "cuda")
ABSOLUTE = "absolute, in 1e-6"
GOALS = [
    *(
        Goal(f"{type}, ulp", "", f"{type} ulp", accuracy.ULPS[type.storage], reduce=max, at_most=True)
        for type in FLOATS
    ),
    Goal("where a formula cancels, 1e-6 * max(1, abs(x))", "", ABSOLUTE, 1, reduce=max, at_most=True),
]


def worst(alg: str, device: torch.device, tiny: bool) -> Figures:
    """In a formula that cancels, a result beyond the bound in ulp counts towards the absolute error instead."""
    found: dict[str, float] = {f"{type} ulp": 0.0 for type in FLOATS} | {ABSOLUTE: 0.0}
    for type in FLOATS:
        x = accuracy.inputs(type.storage)[:: 500 if tiny else 1]
        for setting in (setting for setting in accuracy.SETTINGS if setting.alg == alg):
            ulps, absolute = accuracy.errors(x, dt.eltwise(x.to(device), *setting), accuracy.true_value(x, *setting))
            cancels = (ulps > accuracy.ULPS[type.storage]) & (alg in accuracy.CANCELLING)
            found[f"{type} ulp"] = max(found[f"{type} ulp"], float(ulps[~cancels].max()))
            if cancels.any():
                found[ABSOLUTE] = max(found[ABSOLUTE], float(absolute[cancels].max()) / accuracy.ABSOLUTE)
    return {**found}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for alg in accuracy.FORMULAS:
        yield Case(alg, partial(worst, alg, device, tiny))
