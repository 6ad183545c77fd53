"""Token counts from 1 to 65,536, to show any cliff where the choice of kernel changes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import torch

from .. import report
from ..case import Case, Contest, Goal
from . import _layers, _products

DEVICES = ("cuda",)
TOKENS = sorted({2**power for power in range(17)} | {3 * 2**power for power in range(11)})
SHAPES = (("Qwen3-30B", "up"), ("Mixtral", "down"))
GOALS = [
    goal
    for name, projection in SHAPES
    for group, peer in ((f"{name} layer", "transformers"), (f"{name} {projection}", "torch"))
    for goal in (
        Goal(
            f"{group}: the steepest fall in time", f"^{group}:", report.OVER_LESS_WORK, report.STEEPEST_FALL, reduce=min
        ),
        Goal(f"{group}: the worst row, over {peer}", f"^{group}:", f"x {peer}", 1, reduce=min),
    )
]


def briefly(build: Callable[[], Contest], tokens: int) -> Contest:
    """Large calls gain nothing from a graph, which would double their memory."""
    return dataclasses.replace(build(), rounds=2, repeats=2, clock="graph" if tokens <= 4096 else "events")


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for name, projection in SHAPES:
        for tokens in TOKENS:
            builds = {
                f"{name} layer": partial(_layers.forward, _layers.Layer(name, tokens, device, tiny)),
                f"{name} {projection}": partial(
                    _products.forward, _products.Product(name, projection, tokens, device, tiny)
                ),
            }
            for group, build in builds.items():
                yield Case(str(tokens), partial(briefly, build, tokens), group, warm_up=tokens <= 4096, swept=True)
