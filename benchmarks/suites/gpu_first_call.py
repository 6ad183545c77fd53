"""A layer's first call, in a new process with an empty Triton cache."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import dnnl_torch as dt

from .. import models
from ..case import Case, Figures

DEVICES = ("cuda",)


def _seconds(model: models.Model, tokens: int, trained: bool, device: torch.device, cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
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


def first_call(model: models.Model, tokens: int, trained: bool, device: torch.device) -> Figures:
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return {"seconds": pool.submit(_seconds, model, tokens, trained, device, cache).result()}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    model = models.MODELS["Qwen3-30B"].shrunk(tiny)
    for tokens, trained in ((1, False), (4096, False), (4096, True)):
        name = f"{model.name}, {tokens}, {'forward and backward' if trained else 'forward'}"
        yield Case(name, partial(first_call, model, 4 if tiny else tokens, trained, device), warm_up=False)
