"""`generate()` on Granite 3.1 1B after `hf.optimize`, against llama.cpp. It downloads the model and builds that."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from dnnl_torch import hf

from ..case import Case, Figures, Goal
from . import _generating, _granite, _llama_cpp

DEVICES = ("cpu",)
GOALS = [Goal("Granite in w4a8, over llama.cpp's Q4_0", "w4a8", "speed-up", 1.1, 1.6)]
PROMPT, GENERATED = 16, 64


def generating(tiny: bool) -> Figures:
    model = hf.optimize(hf.quantize(_granite.model(tiny), "w4a8", dense="w4a8"))
    rate = _generating.rate(model, _granite.tokens(PROMPT, tiny), 8 if tiny else GENERATED)
    if tiny:  # It has no tokenizer, so llama.cpp cannot convert it, and transformers stands in.
        peer = _generating.rate(_granite.model(tiny), _granite.tokens(PROMPT, tiny), 8)
    else:
        peer = _llama_cpp.rates(_granite.NAME, torch.get_num_threads(), prompt=PROMPT, generated=GENERATED).generating
    return {"tokens/s": rate, "peer's tokens/s": peer, "speed-up": rate / peer}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    yield Case("w4a8 experts and dense layers", functools.partial(generating, tiny), "generating", warm_up=False)
