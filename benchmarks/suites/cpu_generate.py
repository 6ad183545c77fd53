"""`generate()` on Granite 3.1 1B after `hf.optimize`, against llama.cpp. It downloads the model and builds that."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator

import torch
from torch import nn

from dnnl_torch import hf

from ..case import Case, Figures, Goal
from . import _generating, _granite, _llama_cpp
from ._llama_cpp import Rates

DEVICES = ("cpu",)
GOALS = [
    Goal("generating in w4a8, over llama.cpp's Q4_0", "w4a8", "speed-up, generating", 1.1, 1.6),
    Goal("a prompt in w4a8, over llama.cpp's Q4_0", "w4a8", "speed-up, prompt", 3.5, 5),
]
PROMPT, SHORT_PROMPT, GENERATED, ROUNDS = 512, 16, 64, 3


def _rates(model: nn.Module, tiny: bool) -> Rates:
    """As llama-bench takes them: a prompt up to its first token, and generating with next to nothing cached."""
    generating = _generating.rate(model, _granite.tokens(SHORT_PROMPT, tiny), 8 if tiny else GENERATED, ROUNDS)
    prompt = _granite.tokens(PROMPT, tiny)
    return Rates(PROMPT / statistics.median(_generating.seconds(model, prompt, 1) for _ in range(ROUNDS)), generating)


def race(gguf_type: str, *, shares_file: bool, tiny: bool) -> Figures:
    """We run the peer's own file, or else the original model quantized to `w4a8`."""
    if shares_file and not tiny:
        model = hf.load(_llama_cpp.prepare(_granite.NAME, gguf_type)[1])
    else:
        model = hf.quantize(_granite.model(tiny), "w4a8", dense="w4a8")
    ours = _rates(hf.optimize(model), tiny)
    if tiny:  # It has no tokenizer, so llama.cpp cannot convert it, and transformers stands in.
        peer = _rates(_granite.model(tiny), tiny)
    else:
        sizes = {"prompt": PROMPT, "generated": GENERATED, "rounds": ROUNDS}
        peer = _llama_cpp.rates(_granite.NAME, torch.get_num_threads(), weights=gguf_type, **sizes)
    figures: Figures = {}
    for job, our_rate, peer_rate in zip(Rates._fields, ours, peer, strict=True):
        figures |= {f"tokens/s, {job}": our_rate, f"peer's, {job}": peer_rate, f"speed-up, {job}": our_rate / peer_rate}
    return figures


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for name, gguf_type, shares_file in (
        ("w4a8 experts and dense layers", "Q4_0", False),
        ("the same Q4_0 file", "Q4_0", True),
        ("the same Q4_K_M file", "Q4_K_M", True),
    ):
        yield Case(name, functools.partial(race, gguf_type, shares_file=shares_file, tiny=tiny), warm_up=False)
