"""Time `generate()` itself."""

from __future__ import annotations

import statistics
import time

import torch
from torch import Tensor, nn

import dnnl_torch as dt

FEW = 4
MOST_ROUNDS = 50


def seconds(model: nn.Module, prompt: Tensor, count: int) -> float:
    """Of one greedy call that makes `count` tokens for each sequence."""
    mask = torch.ones_like(prompt)
    dt.synchronize()
    start = time.perf_counter()
    text = model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=None)
    dt.synchronize()
    took = time.perf_counter() - start
    if text.shape[1] != prompt.shape[1] + count:
        raise AssertionError(f"asked for {count} tokens, and got {text.shape[1] - prompt.shape[1]}")
    return took


def rate(model: nn.Module, prompt: Tensor, count: int, rounds: int = 3) -> float:
    """Tokens a second, from the extra time that a call takes to make `count` more of them."""
    seconds(model, prompt, FEW)
    extra: list[float] = []
    # For a tiny model, noise can exceed the difference. More rounds then find its sign.
    while len(extra) < rounds or (statistics.median(extra) <= 0 and len(extra) < MOST_ROUNDS):
        extra.append(seconds(model, prompt, FEW + count) - seconds(model, prompt, FEW))
    return len(prompt) * count / statistics.median(extra)
