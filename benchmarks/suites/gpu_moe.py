"""The whole expert layer on a GPU, in bf16 and routing included, against transformers' default."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch

from .. import report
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

# The best other library's speed over transformers' default, recorded on an H100: vLLM 0.24 up to 256 tokens, and
# OpenAI's triton_kernels above.
FORWARD = {
    "Qwen3-30B": {1: 105 / 41, 16: 375 / 277, 256: 612 / 445, 4096: 2037 / 760, 16384: 7202 / 2141},
    "OLMoE": {1: 113 / 50, 16: 344 / 246, 4096: 2209 / 792},
    "Mixtral": {1: 377 / 252, 16: 1168 / 936, 4096: 6869 / 4253},
    "Granite": {1: 83 / 26, 16: 121 / 56, 4096: 993 / 249},
}
# The same for a forward and a backward pass, then the fewest MiB that any library kept between the two.
TRAINING = {
    ("Qwen3-30B", 4096): (5524 / 3373, 112),
    ("Qwen3-30B", 16384): (18654 / 7753, 449),
    ("OLMoE", 4096): (5834 / 4020, 144),
    ("Mixtral", 4096): (19640 / 15019, 480),
    ("Granite", 4096): (4476 / 2573, 72),
}
RECORDED = f"x transformers, {report.RECORDED}"


def forward_beside_peer(layer: Layer) -> Contest:
    return dataclasses.replace(forward(layer), figures={RECORDED: FORWARD[layer.name][layer.tokens]})


def training_beside_peer(layer: Layer) -> Contest:
    contest, (ratio, kept) = training(layer), TRAINING[layer.name, layer.tokens]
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
        for tokens in FORWARD.get(name, (1, 16, 4096)):
            layer = Layer(name, tokens, device, tiny)
            if name in FORWARD:
                groups = {"forward": forward_beside_peer}
                groups |= {"one token with no graph": without_graph} if tokens == 1 else {}
                groups |= trained if (name, tokens) in TRAINING else {}
            else:
                groups = {"other shapes": forward} | ({"other shapes, trained": training} if tokens == 4096 else {})
            for group, build in groups.items():
                yield Case(str(layer), partial(build, layer), group)
    for (tokens, depth), histogram in GRANITE_HISTOGRAMS.items():
        layer = Layer("Granite", tokens, device, tiny, histogram)
        yield Case(f"{layer}, layer {depth}", partial(forward, layer), "real routing")
