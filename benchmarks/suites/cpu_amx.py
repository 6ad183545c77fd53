"""A layer of Qwen3-30B's experts on a CPU with AMX, as a share of the rate of a large bf16 `mm` in the same run."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import dnnl_torch as dt
from dnnl_torch.backends.cpu import isa

from .. import models, timing
from ..case import Case, Contest, Figures, Goal
from ._layers import Layer

DEVICES = ("cpu",)
HAS_AMX = "amx_tile" in isa.FEATURES
TOLERANCES = {"bf16": 3e-2, "w8a8": 6e-2, "int4": 3e-2, "w4a8": 6e-2}
SHARE = "share of mm"
MM_SIDE = 4096
CHECKED_TOKENS = 16
DISTINCT_EXPERTS = 8  # The rest are copies, as drawing them all would take longer than timing them.
GOALS = [
    Goal(f"bf16 at {tokens} tokens, as a share of a large mm's rate", f"^bf16: {tokens} ", SHARE, need, aim)
    for tokens, need, aim in ((512, 0.35, 0.6), (4096, 0.65, 0.85))
    if HAS_AMX
]


class Experts(NamedTuple):
    weights: list[Tensor]
    values: dict[str, Tensor]  # What they stand for, as transformers holds them.


@functools.lru_cache(maxsize=1)
def experts(layer: Layer, scheme: str) -> Experts:
    model, plain = layer.model, {}
    for name, projection in (("gate_up_proj", "up"), ("down_proj", "down")):
        few = models.weights(DISTINCT_EXPERTS, *model.projection(projection), torch.bfloat16, layer.device)
        plain[name] = few.mT.repeat(model.experts // DISTINCT_EXPERTS, 1, 1)
    if scheme == "bf16":
        return Experts([value.mT for value in plain.values()], plain)
    packed = {name: dt.quantize(value.mT, scheme) for name, value in plain.items()}
    values = {name: dt.reorder(value.mT, out_dtype=torch.bfloat16) for name, value in packed.items()}
    return Experts(list(packed.values()), values)


@functools.cache
def operands_of_mm(side: int) -> Tensor:
    return torch.randn(2, side, side).bfloat16()


def share(layer: Layer, scheme: str, threads: int | None = None) -> Figures:
    """One token visits each set of experts in turn, so that it finds them out of cache."""
    weights, values = experts(layer._replace(tokens=0), scheme)
    hidden, ids, shares = layer.inputs()
    routings = torch.randperm(layer.model.experts).view(-1, 1, layer.model.top_k) if layer.tokens == 1 else ids[None]
    side, few = 32 if layer.tiny else MM_SIDE, slice(CHECKED_TOKENS)
    a, b = operands_of_mm(side)
    contest = Contest(
        {"ours": lambda: [dt.moe(hidden, *weights, each, shares)[few] for each in routings], "mm": lambda: a @ b.mT},
        lambda: [layer.module("eager", values)(hidden[few], each[few], shares[few]) for each in routings],
        TOLERANCES[scheme],
        unchecked=("mm",),
        rounds=1 if threads == 1 else 3,
        repeats=1 if threads else 3,
    )
    timing.check(contest)
    torch.set_num_threads(threads or torch.get_num_threads())  # The runner restores it.
    seconds, _ = timing.measure(contest, layer.device)
    ours = seconds["ours"] / len(routings)
    rate, mm_rate = layer.flops / ours, 2 * side**3 / seconds["mm"]
    return {"ms": ours * 1e3, "TFLOP/s": rate / 1e12, "mm TFLOP/s": mm_rate / 1e12, SHARE: rate / mm_rate}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    if not (HAS_AMX or tiny):
        return

    def row(scheme: str, tokens: int, threads: int | None = None) -> functools.partial[Figures]:
        return functools.partial(share, Layer("Qwen3-30B", tokens, device, tiny), scheme, threads)

    for scheme in TOLERANCES:
        for tokens in (1, 512, 4096):
            yield Case(f"{tokens} tokens", row(scheme, tokens), scheme, warm_up=False)
    for tokens in (512, 4096):
        for threads in (1, 4, 16):
            yield Case(f"{tokens} tokens, {threads} threads", row("bf16", tokens, threads), "scaling", warm_up=False)
