"""Grouped GEMM in fp8, with activations quantized beforehand, against torch.nn.functional.grouped_mm in bf16."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import dnnl_torch as dt

from ..case import Case, Contest, Goal
from ._products import MANY_TOKENS, Product, flops, per_expert, products

DEVICES = ("cuda",)
GOALS = [
    Goal("fp8 with row scales, over torch's bf16", "^row scales", "x torch bf16", 1.65, 1.95),
    Goal("fp8 with block scales, over torch's bf16", "^block scales", "x torch bf16", 1.55, 1.9),
]
BLOCK = 128


def _dequantized(data: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    scales = scales.repeat_interleave(block[0], 0)[: data.shape[0]].repeat_interleave(block[1], 1)[:, : data.shape[1]]
    return (data.float() * scales).bfloat16()


def fp8(product: Product, blocks: bool) -> Contest:
    src, weights, offsets = product.operands()
    groups, k, n = weights.shape
    src8, weights8 = src.to(torch.float8_e4m3fn), (weights * k**0.5).to(torch.float8_e4m3fn)  # Both keep K fastest.
    src_block, weight_block = ((1, BLOCK), (BLOCK, BLOCK)) if blocks else ((1, k), (k, 1))
    k_blocks, n_blocks = math.ceil(k / weight_block[0]), math.ceil(n / weight_block[1])
    src_scales = torch.rand(len(src), k_blocks, device=src.device) + 0.5
    weight_scales = (torch.rand(groups, n_blocks, k_blocks, device=src.device).mT + 0.5) * k**-0.5
    scales = (
        {"src_scales": src_scales, "weight_scales": weight_scales, "src_block": src_block, "weight_block": weight_block}
        if blocks
        else {"src_scales": src_scales[:, 0], "weight_scales": weight_scales[:, 0]}
    )

    def expected() -> Tensor:
        rows = _dequantized(src8, src_scales, src_block)
        return per_expert(rows, offsets, lambda g: _dequantized(weights8[g], weight_scales[g], weight_block))

    ours = partial(dt.grouped_gemm, src8, weights8, offsets, **scales)
    candidates = {"ours": ours, "torch bf16": lambda: functional.grouped_mm(src, weights, offs=offsets)}
    figures = {"impl": dt.explain(ours).impl}
    return Contest(candidates, expected, unchecked=("torch bf16",), flops=flops(src, weights), figures=figures)


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for product in products(device, tiny):
        if product.tokens >= MANY_TOKENS:
            yield Case(str(product), partial(fp8, product, blocks=False), "row scales")
            yield Case(str(product), partial(fp8, product, blocks=True), "block scales")
