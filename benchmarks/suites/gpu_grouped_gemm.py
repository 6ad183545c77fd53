"""Grouped GEMM on a GPU against torch.nn.functional.grouped_mm: forward, gradients, f16 and an epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

import dnnl_torch as dt
from dnnl_torch import post

from .. import peers, report
from ..case import Case, Contest, Goal
from ._products import MANY_TOKENS, Product, against_torch, flops, forward, per_expert, products

DEVICES = ("cuda",)
GOALS = [
    Goal("bf16, 1 token, over torch", "^bf16, tokens = 1:", "x torch", 1.34, 1.45),
    Goal("bf16, 16 tokens, over torch", "^bf16, tokens = 16:", "x torch", 1.2, 1.25),
    Goal("bf16, 4096 tokens and up, over torch", "^bf16, many", "x torch", 1.14, 1.22),
    Goal("the worst of those shapes", "^bf16, many", "x torch", 0.95, reduce=min),
    Goal("input gradient, over torch", "^input gradient", "x torch", 1.05, 1.2),
    Goal("weight gradient, over torch", "^weight gradient", "x torch", 1.05, 1.2),
    Goal("f16, over our bf16", "^f16", "x bf16", 0.95, 1),
    Goal("with bias, swish and a row multiplier, over bare", "^epilogue", "x bare", 1 / 1.08, 1 / 1.03),
]


def bf16(product: Product) -> Contest:
    contest, rates = forward(product), peers.figures("product", f"{product.model} {product.projection}", product.tokens)
    contest.figures[f"x torch, {report.RECORDED}"] = rates["best peer"] / rates["torch"]
    return contest


def input_gradient(product: Product) -> Contest:
    src, weights, offsets = product.operands()
    return against_torch(src.new_empty(len(src), weights.shape[-1]).normal_(), weights.mT, offsets)


def weight_gradient(product: Product) -> Contest:
    src, weights, offsets = product.operands()
    return against_torch(src.new_empty(len(src), weights.shape[-1]).normal_().mT, src, offsets)


def f16(product: Product) -> Contest:
    src, weights, offsets = product.operands()
    half_src, half_weights = src.half(), weights.half()
    candidates = {
        "f16": lambda: dt.grouped_gemm(half_src, half_weights, offsets),
        "bf16": lambda: dt.grouped_gemm(src, weights, offsets),
    }
    return Contest(candidates, lambda: per_expert(src, offsets, weights.__getitem__), flops=flops(src, weights))


def epilogue(product: Product) -> Contest:
    src, weights, offsets = product.operands()
    bias, multiplier = torch.randn_like(weights[:, 0]).contiguous(), torch.rand(len(src), 1, device=src.device)
    chain = [post.eltwise("swish"), post.binary("mul", multiplier)]

    def expected() -> torch.Tensor:
        groups = torch.bucketize(torch.arange(len(src), device=src.device), offsets, right=True)
        return functional.silu(per_expert(src, offsets, weights.__getitem__).float() + bias[groups]) * multiplier

    candidates = {
        "fused": lambda: dt.grouped_gemm(src, weights, offsets, bias, post_ops=chain),
        "bare": lambda: dt.grouped_gemm(src, weights, offsets),
    }
    return Contest(candidates, expected, unchecked=("bare",), flops=flops(src, weights))


AT_MANY_TOKENS = {
    "bf16, many tokens": bf16,
    "input gradient": input_gradient,
    "weight gradient": weight_gradient,
    "f16 against our bf16": f16,
    "epilogue of bias, swish and a row multiplier": epilogue,
}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for product in products(device, tiny):
        groups = AT_MANY_TOKENS if product.tokens >= MANY_TOKENS else {f"bf16, tokens = {product.tokens}": bf16}
        for group, build in groups.items():
            yield Case(str(product), partial(build, product), group)
