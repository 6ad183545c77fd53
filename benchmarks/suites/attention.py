"""A decode step's attention and a prompt's rotary embedding, against PyTorch's attention and transformers' formula."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from dnnl_torch.ops.attend import attend
from dnnl_torch.ops.rotate import rotate

from ..case import Case, Contest

DEVICES = ("cpu", "cuda")


class Heads(NamedTuple):
    queries: int
    keys: int
    channels: int
    has_norms: bool


MODELS = {"Qwen3-30B": Heads(32, 4, 128, True), "Granite": Heads(16, 8, 64, False)}
TINY = Heads(4, 2, 16, True)


def _dtype(device: torch.device) -> torch.dtype:
    """PyTorch's attention in bf16 is many times slower than in f32 on a CPU without bf16 instructions."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def _tables(rows: int, channels: int, device: torch.device) -> tuple[Tensor, Tensor]:
    angles = 6 * torch.rand(rows, channels // 2, device=device).repeat(1, 2)
    return angles.cos().to(_dtype(device)), angles.sin().to(_dtype(device))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def step(heads: Heads, sequences: int, cached: int, layers: int, device: torch.device) -> Contest:
    """Each layer has its own cache, as in a model. "SDPA alone" is handed a finished query and a written cache."""
    normal = partial(torch.randn, dtype=_dtype(device), device=device)
    counts, channels = (heads.queries, heads.keys, heads.keys), heads.channels
    qkv, caches = (
        normal(sequences, sum(counts), channels),
        normal(layers, 2, sequences, heads.keys, cached + 64, channels),
    )
    position, (cos, sin) = torch.tensor([cached], device=device), _tables(1, channels, device)
    norm = 1 + normal(channels) / 8 if heads.has_norms else None
    options = {"heads": heads.queries, "scale": channels**-0.5, "q_norm": norm, "k_norm": norm}
    pairs, flat, query = [tuple(cache) for cache in caches], qkv.flatten(1), qkv[:, : heads.queries, None]

    def sdpa(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        seen = keys[:, :, : cached + 1], values[:, :, : cached + 1]
        return scaled_dot_product_attention(q, *seen, enable_gqa=True).flatten(1)

    def whole(keys: Tensor, values: Tensor) -> Tensor:
        q, k, v = qkv.split(counts, 1)
        q, k = (_rotated(x if norm is None else rms_norm(x, (channels,), norm, 1e-6), cos, sin) for x in (q, k))
        keys[:, :, cached], values[:, :, cached] = k, v
        return sdpa(q[:, :, None], keys, values)

    candidates = {
        "ours": lambda: [attend(flat, *pair, position, cos, sin, **options) for pair in pairs],
        "PyTorch": lambda: [whole(*pair) for pair in pairs],
        "SDPA alone": lambda: [sdpa(query, *pair) for pair in pairs],
    }
    moved = caches[..., : cached + 1, :].numel() * caches.element_size()
    return Contest(candidates, tolerance=5e-2, unchecked=("SDPA alone",), bytes=moved, repeats=3)


def prompt(heads: Heads, tokens: int, device: torch.device) -> Contest:
    q, k = (
        torch.randn(1, tokens, count, heads.channels, dtype=_dtype(device), device=device).transpose(1, 2)
        for count in (heads.queries, heads.keys)
    )
    cos, sin = (table[None] for table in _tables(tokens, heads.channels, device))
    candidates = {"ours": lambda: rotate(q, k, cos, sin), "PyTorch": lambda: [_rotated(x, cos, sin) for x in (q, k)]}
    return Contest(candidates, bytes=2 * (q.nbytes + k.nbytes), repeats=3)


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    on_gpu, dtype = device.type == "cuda", str(_dtype(device)).removeprefix("torch.")
    layers, tokens, batches = (8, 4096, (1, 16)) if on_gpu else (2, 512, (1, 4))
    for name, heads in MODELS.items():
        for sequences, cached in itertools.product(batches, (200, 4096)):
            build = partial(step, TINY if tiny else heads, sequences, 9 if tiny else cached, layers, device)
            yield Case(f"{name}, {sequences} x {cached} cached", build, f"attend in {dtype}, {layers} layers")
        build = partial(prompt, TINY if tiny else heads, 9 if tiny else tokens, device)
        yield Case(f"{name}, {tokens} tokens", build, f"rotate in {dtype}")
