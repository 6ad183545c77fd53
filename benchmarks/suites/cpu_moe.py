"""A layer of Granite's experts on the CPU: training against transformers, and quantized weights against our bf16."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

import dnnl_torch as dt

from .. import models
from ..case import Case, Contest, Goal
from ._layers import DEFAULT, Layer, forward

DEVICES = ("cpu",)
TOLERANCES = {"int8": 3e-2, "w8a8": 6e-2, "int4": 3e-2, "w4a8": 6e-2, "mxfp4": 3e-2}
LAYERS = 4
GOALS = [
    Goal("training in bf16, over transformers in f32", "^training", "x transformers in f32", 1.5, 2.5),
    *(Goal(f"{s}, one token, over our bf16", f"^16 layers.*: {s}$", "x bf16", 1.6, 1.9) for s in ("int8", "w8a8")),
    *(Goal(f"{s}, one token, over our bf16", f"^16 layers.*: {s}$", "x bf16", 2.2, 3.2) for s in ("int4", "mxfp4")),
    Goal("w4a8, one token, over our bf16", "^16 layers.*: w4a8", "x bf16", 2.4, 3.2),
    Goal("w4a8, 512 tokens, over our bf16", "^512.*: w4a8", "x bf16", 1.4, 1.8),
    Goal("w8a8, 512 tokens, over our bf16", "^512.*: w8a8", "x bf16", 1.2, 1.8),
    Goal("weight-only schemes, the same, the least", "^512.*: (int|mx)", "x bf16", 0.85, 1, reduce=min),
]


def training(layer: Layer) -> Contest:
    hidden, ids, weights = layer.inputs()
    parameters, grad = layer.parameters(), torch.randn_like(hidden)

    def step(module: nn.Module, hidden: Tensor, weights: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        result = module(hidden, ids, weights)
        return result, *torch.autograd.grad(result, (hidden, weights, *module.parameters()), grad)

    def prepare(implementation: str, dtype: torch.dtype) -> functools.partial[tuple[Tensor, ...]]:
        module = layer.module(implementation, {name: value.to(dtype) for name, value in parameters.items()}, True)
        leaves = (tensor.to(dtype).detach().requires_grad_() for tensor in (hidden, weights))
        return functools.partial(step, module, *leaves, grad.to(dtype))

    candidates = {"ours": prepare("dnnl", torch.bfloat16), "transformers in f32": prepare(DEFAULT, torch.float32)}
    return Contest(candidates, tolerance=4e-2, flops=3 * layer.flops, repeats=2)


def quantized(layer: Layer, scheme: str) -> Contest:
    """One token passes through 16 sets of experts, so that it finds each out of cache, as in a model."""
    hidden, ids, shares = layer.inputs()
    plain = [value.mT for value in layer.parameters().values()]
    packed = [dt.quantize(value, scheme) for value in plain]
    routings = torch.randperm(layer.model.experts).view(-1, 1, layer.model.top_k) if layer.tokens == 1 else ids[None]
    copies = LAYERS if layer.tokens == 1 else 1

    def passes(layers: Sequence[Sequence[Tensor]]) -> Callable[[], list[Tensor]]:
        calls = list(itertools.product(layers, routings))
        return lambda: [dt.moe(hidden, *weights, ids, shares) for weights, ids in calls]

    def expected() -> list[Tensor]:
        values = {
            name: dt.reorder(value.mT, out_dtype=torch.float32)
            for name, value in zip(layer.parameters(), packed, strict=True)
        }
        return [layer.module("eager", values)(hidden.float(), ids, shares.float()) for ids in routings] * copies

    candidates = {
        name: passes([[value.clone() for value in weights] for _ in range(copies)])
        for name, weights in (("quantized", packed), ("bf16", plain))
    }
    flops = layer.flops * copies * len(routings)
    impl = dt.explain(dt.moe, hidden, *packed, ids, shares).impl
    return Contest(
        candidates,
        expected,
        TOLERANCES[scheme],
        ("bf16",),
        flops,
        figures={"impl": impl},
        evict=not layer.tiny,
        rounds=9,
        repeats=1,
    )


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    def granite(tokens: int) -> Layer:
        return Layer("Granite", tokens, device, tiny, models.GRANITE_HISTOGRAMS.get((tokens, 15)))

    for tokens in (1, 16, 512):
        yield Case(f"{tokens} tokens", functools.partial(forward, granite(tokens)), "forward")
    yield Case("128 tokens", functools.partial(training, granite(128)), "training")
    for tokens, group in ((1, "16 layers, one token"), (512, "512 tokens")):
        for scheme in TOLERANCES:
            yield Case(scheme, functools.partial(quantized, granite(tokens), scheme), group)
