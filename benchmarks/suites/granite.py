"""All of Granite 3.1 1B in bf16 on the CPU, against transformers' default. It downloads the model (2.5 GB)."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import dnnl_torch as dt
import dnnl_torch.hf

from ..case import Case, Figures, Goal
from . import _granite, _layers

DEVICES = ("cpu",)
PROMPT, SHORT_PROMPT, GENERATED, ROUNDS = 512, 16, 8, 3


class Way(NamedTuple):
    experts: str
    override: bool = False
    scheme: str | None = None


DEFAULT = Way(_layers.DEFAULT)
WAYS = {
    "dnnl": Way("dnnl"),
    "dnnl and the override": Way("dnnl", override=True),
    "dnnl, the override and int4": Way("dnnl", override=True, scheme="int4"),
}
GOALS = [
    Goal("prompt, over transformers", "^prompt.*: dnnl$", "speed-up", 3, 3.4),
    Goal("the same with the override", "^prompt.*override$", "speed-up", 6, 8),
    Goal("generating, over transformers", "^generating: dnnl$", "speed-up", 1.4, 1.65),
    Goal("the same with the override", "^generating.*override$", "speed-up", 1.7, 2),
    Goal("the same with int4 experts too", "^generating.*int4$", "speed-up", 2.3, 2.9),
]


@functools.cache
def _model(scheme: str | None, tiny: bool) -> nn.Module:
    model = _granite.model(tiny)
    if scheme:
        dnnl_torch.hf.quantize(model, scheme)
    return model


@torch.inference_mode()
def _run(model: nn.Module, way: Way, tokens: Tensor, generating: bool) -> tuple[float, Tensor]:
    """Tokens a second, and the last logits. Every way is fed the same tokens, so that it does the same work."""
    model.set_experts_implementation(way.experts)
    with dt.override() if way.override else contextlib.nullcontext():
        cache = model(tokens[:, :SHORT_PROMPT]).past_key_values if generating else None
        steps = tokens[:, SHORT_PROMPT:][:, :GENERATED].split(1, 1) if generating else [tokens[:, :PROMPT]]
        start = time.perf_counter()
        for step in steps:
            logits = model(step, past_key_values=cache, logits_to_keep=1).logits
        return sum(step.numel() for step in steps) / (time.perf_counter() - start), logits.float()


@functools.cache
def _rates(generating: bool, tiny: bool) -> dict[Way, float]:
    """All the ways take turns. A short prompt first brings their weights into memory."""
    tokens = _granite.tokens(PROMPT, tiny)
    models = {way: _model(way.scheme, tiny) for way in (DEFAULT, *WAYS.values())}
    for way, model in models.items():
        _run(model, way, tokens[:, : 2 * SHORT_PROMPT], generating=False)
    rounds = [{way: _run(model, way, tokens, generating) for way, model in models.items()} for _ in range(ROUNDS)]
    _, expected = rounds[0][DEFAULT]
    for way, (_, logits) in rounds[0].items():
        error = float((logits - expected).norm() / expected.norm())
        if not error <= (0.5 if way.scheme else 0.1):
            raise AssertionError(f"the logits of {way} are off by {error:.3g}")
    return {way: statistics.median(results[way][0] for results in rounds) for way in models}


def rate(way: Way, generating: bool, tiny: bool) -> Figures:
    rates = _rates(generating, tiny)
    return {"tokens/s": rates[way], "transformers tokens/s": rates[DEFAULT], "speed-up": rates[way] / rates[DEFAULT]}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for group, generating in ((f"prompt of {PROMPT}", False), ("generating", True)):
        for name, way in WAYS.items():
            yield Case(name, functools.partial(rate, way, generating, tiny), group, warm_up=False)
