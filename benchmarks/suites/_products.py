"""The grouped GEMMs of real models, shared by the GPU suites."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import dnnl_torch as dt

from .. import models, peers
from ..case import Contest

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
    return [Product(*shape.split(), tokens, device, tiny) for shape, tokens in peers.rows("product")]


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
