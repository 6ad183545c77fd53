"""The grouped GEMMs of real models, shared by the GPU suites."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import dnnl_torch as dt

from .. import models
from ..case import Contest

# Tokens: the best other library's speed over torch.nn.functional.grouped_mm's, recorded on an H100 in bf16.
# It is vLLM 0.24 at 1 and 16 tokens, and mostly QuACK 0.3 above.
RECORDED = {
    ("Qwen3-30B", "up"): {1: 2128 / 1531, 16: 2966 / 2620, 4096: 480 / 453, 16384: 678 / 555},
    ("Qwen3-30B", "down"): {1: 1636 / 1025, 16: 2859 / 2213, 4096: 456 / 391, 16384: 648 / 500},
    ("OLMoE", "up"): {1: 2323 / 1775, 16: 2914 / 2591, 4096: 622 / 574},
    ("Mixtral", "up"): {1: 2827 / 2269, 16: 3044 / 2311, 4096: 696 / 640},
    ("Mixtral", "down"): {1: 2743 / 2173, 16: 2988 / 2461, 4096: 678 / 602},
    ("DeepSeek-V3", "up"): {1: 2934 / 2605, 16: 3041 / 2688, 4096: 695 / 654},
    ("DeepSeek-V3", "down"): {1: 2771 / 2047, 16: 3007 / 2643, 4096: 660 / 616},
    ("gpt-oss-20b", "up"): {1: 2492 / 1916, 16: 2935 / 2411, 4096: 630 / 496},
    ("Granite", "up"): {1: 1408 / 927, 16: 2253 / 1638, 4096: 607 / 531},
}
MANY_TOKENS = 4096


class Product(NamedTuple):
    model: str
    projection: str
    tokens: int
    device: torch.device
    tiny: bool

    def __str__(self) -> str:
        return f"{self.model} {self.projection}, {self.tokens}"

    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        """src, weights and offsets, in bf16."""
        model = models.MODELS[self.model].shrunk(self.tiny)
        ids, _ = models.routing(model, min(self.tokens, 16) if self.tiny else self.tokens, self.device)
        k, n = model.projection(self.projection)
        src = torch.randn(ids.numel(), k, dtype=torch.bfloat16, device=self.device)
        return src, models.weights(model.experts, k, n, src.dtype, self.device), models.offsets(ids, model.experts)


def products(device: torch.device, tiny: bool) -> list[Product]:
    return [Product(*shape, tokens, device, tiny) for shape, counts in RECORDED.items() for tokens in counts]


def flops(src: Tensor, weights: Tensor) -> int:
    return 2 * src.numel() * weights.shape[-1]


def per_expert(src: Tensor, offsets: Tensor, weights: Callable[[int], Tensor]) -> Tensor:
    """The product as a loop of dense ones."""
    return torch.cat([rows @ weights(group) for group, rows in enumerate(src.tensor_split(offsets[:-1].tolist()))])


def against_torch(src: Tensor, weights: Tensor, offsets: Tensor) -> Contest:
    candidates = {
        "ours": lambda: dt.grouped_gemm(src, weights, offsets),
        "torch": lambda: functional.grouped_mm(src, weights, offs=offsets),
    }
    impl = dt.explain(dt.grouped_gemm, src, weights, offsets).impl
    return Contest(candidates, flops=flops(src, weights), figures={"impl": impl})


def forward(product: Product) -> Contest:
    src, weights, offsets = product.operands()
    contest = against_torch(src, weights, offsets)
    active = int(offsets.diff(prepend=offsets.new_zeros(1)).count_nonzero())
    contest.bytes = active * weights[0].nbytes + len(src) * sum(weights.shape[1:]) * src.itemsize
    return contest
