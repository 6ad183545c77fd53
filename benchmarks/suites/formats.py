"""An expert layer in each format that checkpoints come in, against our own scheme of the same width."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import dnnl_torch as dt

from .. import models
from ..case import Case, Contest, Goal
from . import _formats
from ._layers import Layer

DEVICES = ("cpu", "cuda")


class Setting(NamedTuple):
    model: str
    tokens: tuple[int, ...]
    most_time: float  # Over the scheme's.


SETTINGS = {"cpu": Setting("Granite", (1, 512), 1.3), "cuda": Setting("Qwen3-30B", (1, 16, 4096), 1.15)}
GOALS = [
    Goal(f"{device}, tokens = {tokens}, over {scheme}", f"^{device}, tokens = {tokens}, .* {scheme}:", f"x {scheme}",
         1 / setting.most_time, 1, reduce=min)
    for device, setting in SETTINGS.items()
    for tokens in setting.tokens
    for scheme in _formats.BASELINES
    if device == "cpu" or scheme == "int4"
]  # fmt: skip


def contest(layer: Layer, name: str, scheme: str) -> Contest:
    """On a CPU one token passes through every expert in turn, so that it finds each out of cache, as in a model."""
    hidden, ids, shares = layer.inputs()
    plain = [value.mT for value in layer.parameters().values()]
    ours, baseline = ([_formats.weights(each, like) for like in plain] for each in (name, scheme))
    takes_turns = layer.tokens == 1 and layer.device.type == "cpu"
    routings = torch.randperm(layer.model.experts).view(-1, 1, layer.model.top_k) if takes_turns else ids[None]

    def passes(weights: list[dt.Packed]) -> Callable[[], list[Tensor]]:
        copies = [weights, *([each.clone() for each in weights] for _ in range(3 * takes_turns))]
        calls = list(itertools.product(copies, routings))
        return lambda: [dt.moe(hidden, *weights, ids, shares) for weights, ids in calls]

    def expected() -> list[Tensor]:
        values = [dt.reorder(value.mT, out_dtype=torch.float32) for value in ours]
        module = layer.module("eager", dict(zip(layer.parameters(), values, strict=True)))
        return [module(hidden.float(), ids, shares.float()) for ids in routings] * (1 + 3 * takes_turns)

    chosen = dt.explain(dt.moe, hidden, *ours, ids, shares)
    readers = sorted({kernel.variant.partition(",")[0] for kernel in chosen.kernels} - {""})
    return Contest(
        {"ours": passes(ours), scheme: passes(baseline)},
        expected,
        _formats.TOLERANCE,
        (scheme,),
        figures={"impl": chosen.impl, "readers": ", ".join(readers)},
        evict=not layer.tiny,
        rounds=9,
        repeats=1 if layer.device.type == "cpu" else 4,
    )


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    setting = SETTINGS[device.type]
    for tokens in setting.tokens:
        histogram = models.GRANITE_HISTOGRAMS.get((tokens, 15)) if setting.model == "Granite" else None
        layer = Layer(setting.model, tokens, device, tiny, histogram)
        for scheme, names in _formats.BASELINES.items():
            for name in names:
                group = f"{device.type}, tokens = {tokens}, against {scheme}"
                yield Case(name, functools.partial(contest, layer, name, scheme), group)
