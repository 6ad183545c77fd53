"""Granite 3.1 1B's perplexity on Moby-Dick, and the size of its weights, under each scheme. It downloads 2.5 GB."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch
from torch import nn

import dnnl_torch.hf
from dnnl_torch.formats.schemes import SCHEMES
from dnnl_torch.hf.projections import projections_of

from ..case import Case, Figures, Goal
from . import _granite, _llama_cpp

DEVICES = ("cpu", "cuda")
WINDOWS, WINDOW, TINY_WINDOW = 8, 2048, 16
RISE, SIZE = "rise %", "share of bf16's bytes"
EIGHT_BITS, FOUR_BITS = "^(int8|w8a8|fp8|fp8_block)$", "^(int4|w4a8|mxfp4)$"
WITH_DENSE = (("int8", "int8"), ("int4", "int8"), ("int4", "int4"), ("w4a8", "w8a8"), ("w4a8", "w4a8"))
GOALS = [
    Goal("8-bit schemes: the most that perplexity rises, %", EIGHT_BITS, RISE, 1, reduce=max, at_most=True),
    Goal("int4: the rise of perplexity, %", "^int4$", RISE, 5, reduce=max, at_most=True),
    Goal("mxfp4: the rise of perplexity, %", "^mxfp4$", RISE, 9, reduce=max, at_most=True),
    Goal("8-bit schemes: the most memory, over bf16's", EIGHT_BITS, SIZE, 0.53, reduce=max, at_most=True),
    Goal("4-bit schemes: the most memory, over bf16's", FOUR_BITS, SIZE, 0.32, reduce=max, at_most=True),
]


def _perplexity(model: nn.Module, device: torch.device, tiny: bool) -> float:
    window = TINY_WINDOW if tiny else WINDOW
    windows = _granite.tokens(WINDOWS * window, tiny).view(WINDOWS, 1, window).to(device)
    with torch.inference_mode(), dnnl_torch.override():
        losses = [float(model(tokens, labels=tokens, use_cache=False).loss) for tokens in windows]
    return math.exp(sum(losses) / WINDOWS)


def _model(device: torch.device, tiny: bool) -> nn.Module:
    model = _granite.model(tiny).to(device)
    model.set_experts_implementation("dnnl")
    return model


@functools.cache
def _measure(scheme: str | None, device: torch.device, tiny: bool) -> tuple[float, int]:
    """The perplexity, and the bytes in the experts."""
    model = _model(device, tiny)
    if scheme:
        dnnl_torch.hf.quantize(model, scheme)
    return _perplexity(model, device, tiny), sum(projection.get().nbytes for projection in projections_of(model))


def quality(scheme: str | None, device: torch.device, tiny: bool) -> Figures:
    (unquantized, full_size), (perplexity, size) = (_measure(each, device, tiny) for each in (None, scheme))
    rise = 100 * (perplexity / unquantized - 1)
    return {"perplexity": f"{perplexity:.3f}", RISE: rise, "experts MiB": size / 2**20, SIZE: size / full_size}


def _against_unquantized(model: nn.Module, device: torch.device, tiny: bool) -> Figures:
    perplexity, (unquantized, _) = _perplexity(model, device, tiny), _measure(None, device, tiny)
    return {"perplexity": f"{perplexity:.3f}", RISE: 100 * (perplexity / unquantized - 1)}


def with_dense(scheme: str, dense: str, device: torch.device, tiny: bool) -> Figures:
    model = dnnl_torch.hf.quantize(_model(device, tiny), scheme, dense=dense)
    size = sum(parameter.nbytes for parameter in model.parameters())
    return _against_unquantized(model, device, tiny) | {"model MiB": size / 2**20}


def q4_0(device: torch.device, tiny: bool) -> Figures:
    """The values in llama.cpp's own Q4_0 file. The activations stay in bf16, which favours it."""
    if tiny:  # llama.cpp cannot convert a model that has no tokenizer.
        return _against_unquantized(_model(device, tiny), device, tiny)
    model = dnnl_torch.hf.load(_llama_cpp.prepare(_granite.NAME, "Q4_0")[1], device_map=device)
    model.dequantize()
    return _against_unquantized(model, device, tiny)


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for scheme in (None, *SCHEMES):
        yield Case(scheme or "unquantized", functools.partial(quality, scheme, device, tiny), warm_up=False)
    group = "dense layers too"
    for scheme, dense in WITH_DENSE:
        yield Case(f"{scheme}, dense {dense}", functools.partial(with_dense, scheme, dense, device, tiny), group, False)
    yield Case("llama.cpp's Q4_0", functools.partial(q4_0, device, tiny), group, False)
