"""A layer's first call, in a new process with an empty Triton cache."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import cache, partial

import torch

import dnnl_torch as dt

from .. import models
from ..case import Case, Figures, Goal

DEVICES = ("cuda",)
GOALS = [
    Goal("the slowest first forward pass, seconds", "forward$", "seconds", 6, 3, reduce=max, at_most=True),
    Goal("with its backward pass", "backward$", "seconds", 12, 6, at_most=True),
]
MODEL = models.MODELS["Qwen3-30B"]
CALLS = {"1, forward": (1, False), "4096, forward": (4096, False), "4096, forward and backward": (4096, True)}


def _seconds(model: models.Model, tokens: int, trained: bool, device: torch.device, folder: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = folder
    hidden = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
    gate_up, down = (models.weights(model.experts, *model.projection(p), hidden.dtype, device) for p in ("up", "down"))
    ids, weights = models.routing(model, tokens, device)
    for leaf in (hidden, gate_up, down, weights):
        leaf.requires_grad_(trained)
    dt.synchronize()
    start = time.perf_counter()
    result = dt.moe(hidden, gate_up, down, ids, weights)
    if trained:
        result.backward(torch.ones_like(result))
    dt.synchronize()
    return time.perf_counter() - start


@cache
def _all_at_once(device: torch.device, tiny: bool) -> dict[str, Future[float]]:
    """Each compiles on about three cores. With fewer than ten they slow each other, so choose one with -k."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(len(CALLS), context) as pool:
        return {
            name: pool.submit(_seconds, MODEL.shrunk(tiny), 4 if tiny else tokens, trained, device, f"{folder}/{index}")
            for index, (name, (tokens, trained)) in enumerate(CALLS.items())
        }


def first_call(name: str, device: torch.device, tiny: bool) -> Figures:
    return {"seconds": _all_at_once(device, tiny)[name].result()}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for name in CALLS:
        yield Case(f"{MODEL.name}, {name}", partial(first_call, name, device, tiny), warm_up=False)
