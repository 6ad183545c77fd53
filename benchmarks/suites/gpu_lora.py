"""The expert layer on a GPU with an adapter of rank 16 on both weights, against the same layer without."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import dnnl_torch as dt

from .. import peers, report
from ..case import Case, Contest, Goal
from ._layers import Layer

DEVICES = ("cuda",)
RANK, SCALE = 16, 2.0
GOALS = [
    Goal("forward and backward, over the frozen layer", "^training", "x frozen", 1 / 1.4, 1 / 1.2, reduce=min),
    Goal("forward, over vLLM's fused adapters", "^forward", report.OVER_RECORDED, 1.12, 1.25),
    Goal("its worst row", "^forward", report.OVER_RECORDED, 1, 1.1, reduce=min),
]
ADAPTED = "bf16 with adapters of rank 16"


def _vllm_over_frozen(layer: Layer) -> float:
    """The speed of vLLM's fused adapters over our frozen layer's, in the recorded run."""
    row = layer.name, layer.tokens
    return peers.figures("bf16", *row)[peers.OURS] / peers.figures(ADAPTED, *row)["vLLM Triton"]


def _factors_as_in_peft(weights: Tensor) -> list[Tensor]:
    """In f32. A has K fastest, and B the experts."""
    groups, k, n = weights.shape
    a, b = (torch.randn(shape, device=weights.device) for shape in ((groups, RANK, k), (n, RANK, groups)))
    return [a.mT * k**-0.5, b.permute(2, 1, 0) * 0.1 * RANK**-0.5]


def _contest(layer: Layer, scheme: str | None, trained: bool) -> Contest:
    (hidden, ids, shares), parameters = layer.inputs(), layer.parameters()
    is_oai = layer.model.activation == "swiglu_oai"
    weights = [parameters[name] if is_oai else parameters[name].mT for name in ("gate_up_proj", "down_proj")]
    biases = {f"{name}_bias": parameters.get(f"{name}_proj_bias") for name in ("gate_up", "down")}
    factors = [factor for each in weights for factor in _factors_as_in_peft(each)]
    factors = [each.requires_grad_() if trained else each.bfloat16().contiguous() for each in factors]
    weights = [dt.quantize(each, scheme) if scheme else each for each in weights]
    leaves, grad = [hidden.requires_grad_(trained), shares.requires_grad_(trained)], torch.randn_like(hidden)

    def step(weights: Sequence[Tensor], factors: Sequence[Tensor], **adapters: object) -> tuple[Tensor, ...]:
        options = {"activation": layer.model.activation, "interleaved": is_oai, **biases, **adapters}
        result = dt.moe(hidden, *weights, ids, shares, **options)
        return (result, *torch.autograd.grad(result, [*leaves, *factors], grad)) if trained else (result,)

    def merged() -> tuple[Tensor, ...]:
        triples = zip(weights, factors[::2], factors[1::2], strict=True)
        return step([(dt.reorder(w, out_dtype="f32") + SCALE * a @ b).bfloat16() for w, a, b in triples], factors)

    adapters = {"gate_up_lora": (*factors[:2], SCALE), "down_lora": (*factors[2:], SCALE)}
    candidates = {"adapted": partial(step, weights, factors, **adapters), "frozen": partial(step, weights, ())}
    figures = {} if trained else {f"x frozen, {report.RECORDED}": _vllm_over_frozen(layer)}
    return Contest(candidates, merged, 4e-2, ("frozen",), figures=figures)


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for name, tokens in peers.rows(ADAPTED):
        layer = Layer(name, tokens, device, tiny)
        yield Case(str(layer), partial(_contest, layer, None, False), "forward")
    for name in ("Qwen3-30B", "OLMoE", "gpt-oss-20b"):
        for scheme in (None, "int4"):
            for tokens in (1024, 4096):
                layer = Layer(name, tokens, device, tiny)
                yield Case(f"{layer}, {scheme or 'bf16'}", partial(_contest, layer, scheme, True), "training")
