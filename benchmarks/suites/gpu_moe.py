"""The whole expert layer on a GPU, in bf16 and routing included, against transformers' default."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch

from .. import peers, report
from ..case import Case, Contest, Goal
from ..models import GRANITE_HISTOGRAMS, MODELS
from ._layers import Layer, forward, training

DEVICES = ("cuda",)
KEPT = "kept over the recorded best"
GOALS = [
    Goal("forward, over transformers", "^forward", "x transformers", 2.3, 2.5),
    Goal("its worst row, over the best peer", "^forward", report.OVER_RECORDED, 0.93, reduce=min),
    Goal("one Qwen3-30B token with no graph, us", "no graph: Qwen3-30B", "ours us", 70, 45, at_most=True),
    Goal("forward and backward, over transformers", "^training", "x transformers", 2.2, 2.6),
    Goal("its worst row, over the best peer", "^training", report.OVER_RECORDED, 0.93, reduce=min),
    Goal("most memory kept, over the best peer's", "^training", KEPT, 1.05, reduce=max, at_most=True),
    Goal("other shapes and real routing: the worst row", "^other|^real", "x transformers", 1, reduce=min),
]

RECORDED = f"x transformers, {report.RECORDED}"


def _recorded_speed_up(table: str, layer: Layer) -> float:
    times = peers.figures(table, layer.name, layer.tokens)
    return times["transformers"] / times["best peer"]


def forward_beside_peer(layer: Layer) -> Contest:
    return dataclasses.replace(forward(layer), figures={RECORDED: _recorded_speed_up("forward", layer)})


def training_beside_peer(layer: Layer) -> Contest:
    contest, ratio = training(layer), _recorded_speed_up("training", layer)
    kept = peers.figures("kept", layer.name, layer.tokens)["best peer"]
    contest.figures = {RECORDED: ratio, **contest.figures, KEPT: float(contest.figures["ours MiB kept"]) / kept}
    return contest


def training_in_graph(layer: Layer) -> Contest:
    """Without the host, which limits small layers where autograd's thread is slow."""
    return dataclasses.replace(training(layer), clock="graph")


def without_graph(layer: Layer) -> Contest:
    return dataclasses.replace(forward(layer), clock="wall")


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    trained = {"training": training_beside_peer, "trained in a graph": training_in_graph}
    for name in MODELS:
        recorded = [tokens for shape, tokens in peers.rows("forward") if shape == name]
        for tokens in recorded or (1, 16, 4096):
            layer = Layer(name, tokens, device, tiny)
            if recorded:
                groups = {"forward": forward_beside_peer}
                groups |= {"one token with no graph": without_graph} if tokens == 1 else {}
                groups |= trained if (name, tokens) in peers.rows("training") else {}
            else:
                groups = {"other shapes": forward} | ({"other shapes, trained": training} if tokens == 4096 else {})
            for group, build in groups.items():
                yield Case(str(layer), partial(build, layer), group)
    for (tokens, depth), histogram in GRANITE_HISTOGRAMS.items():
        layer = Layer("Granite", tokens, device, tiny, histogram)
        yield Case(f"{layer}, layer {depth}", partial(forward, layer), "real routing")
