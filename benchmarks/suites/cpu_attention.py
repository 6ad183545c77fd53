"""A prompt's attention on the CPU, against PyTorch's scaled_dot_product_attention."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from ..case import Case
from ._prompts import Prompt, contest

DEVICES = ("cpu",)
MODELS = {"Granite": (16, 8, 64), "Qwen3-30B": (32, 4, 128), "OLMoE": (16, 16, 128)}
LENGTHS = {
    **{f"{tokens} tokens": (tokens,) for tokens in (32, 128, 512, 2048)},
    "64 tokens after 2048": (64, 2048),
    "1024 tokens, window of 128": (1024, 0, 128),
}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for dtype, model, length in itertools.product(("float32", "bfloat16", "float16"), MODELS, LENGTHS):
        sizes = (*MODELS[model], *LENGTHS[length])
        prompt = Prompt(4, 2, 16, *(size // 32 for size in sizes[3:])) if tiny else Prompt(*sizes)
        yield Case(f"{model}, {length}", partial(contest, prompt, getattr(torch, dtype)), f"attend_prompt in {dtype}")
