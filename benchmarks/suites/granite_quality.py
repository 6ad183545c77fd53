"""Granite 3.1 1B's perplexity on Moby-Dick, and the size of its experts, under each scheme. It downloads 2.5 GB."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch

import dnnl_torch.hf
from dnnl_torch.formats.schemes import SCHEMES
from dnnl_torch.hf.projections import projections_of

from ..case import Case, Figures, Goal
from . import _granite

DEVICES = ("cpu", "cuda")
WINDOWS, WINDOW, TINY_WINDOW = 8, 2048, 16
RISE, SIZE = "rise %", "share of bf16's bytes"
GOALS = [
    Goal("8-bit schemes: the most that perplexity rises, %", "8", RISE, 1, reduce=max, at_most=True),
    Goal("int4: the rise of perplexity, %", "int4", RISE, 5, reduce=max, at_most=True),
    Goal("mxfp4: the rise of perplexity, %", "mxfp4", RISE, 9, reduce=max, at_most=True),
    Goal("8-bit schemes: the most memory, over bf16's", "8", SIZE, 0.53, reduce=max, at_most=True),
    Goal("4-bit schemes: the most memory, over bf16's", "4", SIZE, 0.32, reduce=max, at_most=True),
]


@functools.cache
def _measure(scheme: str | None, device: torch.device, tiny: bool) -> tuple[float, int]:
    """The perplexity, and the bytes in the experts."""
    model, window = _granite.model(tiny).to(device), TINY_WINDOW if tiny else WINDOW
    model.set_experts_implementation("dnnl")
    if scheme:
        dnnl_torch.hf.quantize(model, scheme)
    windows = _granite.tokens(WINDOWS * window, tiny).view(WINDOWS, 1, window).to(device)
    with torch.inference_mode():
        losses = [float(model(tokens, labels=tokens, use_cache=False).loss) for tokens in windows]
    return math.exp(sum(losses) / WINDOWS), sum(projection.get().nbytes for projection in projections_of(model))


def quality(scheme: str | None, device: torch.device, tiny: bool) -> Figures:
    (unquantized, full_size), (perplexity, size) = (_measure(each, device, tiny) for each in (None, scheme))
    rise = 100 * (perplexity / unquantized - 1)
    return {"perplexity": f"{perplexity:.3f}", RISE: rise, "experts MiB": size / 2**20, SIZE: size / full_size}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for scheme in (None, *SCHEMES):
        yield Case(scheme or "unquantized", functools.partial(quality, scheme, device, tiny), warm_up=False)
