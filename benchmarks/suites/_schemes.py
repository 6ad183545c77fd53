"""An expert layer's operands in any scheme, and its result in plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import dnnl_torch as dt

from .. import models
from ..case import Contest

BF16 = "bf16"
WEIGHT_ONLY_TOLERANCE = 3e-2
TOLERANCES = {"w8a8": 8e-2, "w4a8": 0.12, "fp8": 0.12, "fp8_block": 0.12}
"""The check multiplies by the dequantized weights, so only schemes that also quantize activations need these."""


class Point(NamedTuple):
    name: str
    scheme: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.weights}: {self.tokens}"

    @property
    def weights(self) -> str:
        return f"{self.name} {self.scheme}"

    @property
    def rows_an_expert(self) -> float:
        model = models.MODELS[self.name]
        return self.tokens * model.top_k / model.experts


def plain_weights(model: models.Model, device: torch.device) -> list[Tensor]:
    return [models.weights(model.experts, *model.projection(which), torch.bfloat16, device) for which in ("up", "down")]


@functools.lru_cache(maxsize=1)
def _weights(model: models.Model, scheme: str, device: torch.device) -> list[Tensor]:
    plain = plain_weights(model, device)
    return plain if scheme == BF16 else [dt.quantize(each, scheme) for each in plain]


@functools.lru_cache(maxsize=1)
def _dequantized(model: models.Model, scheme: str, device: torch.device) -> list[Tensor]:
    weights = _weights(model, scheme, device)
    return weights if scheme == BF16 else [dt.reorder(each.mT, out_dtype=torch.bfloat16).mT for each in weights]


def _activate(model: models.Model, pre_activation: Tensor) -> Tensor:
    if model.activation == "swiglu":
        gate, up = pre_activation.chunk(2, -1)
        return functional.silu(gate).mul_(up)
    gate, up = pre_activation[:, ::2].clamp(max=7), pre_activation[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


class Layer:
    """Layers that follow each other with the same model and scheme share their weights."""

    def __init__(self, point: Point, device: torch.device, tiny: bool) -> None:
        model = models.MODELS[point.name].shrunk(tiny)
        self.model = model = model._replace(experts=model.top_k + 2) if tiny else model
        self.scheme, self.device = point.scheme, device
        self.ids, shares = models.routing(model, min(point.tokens, 4) if tiny else point.tokens, device)
        self.shares = shares.bfloat16()
        self.hidden = torch.randn(len(self.ids), model.hidden, dtype=torch.bfloat16, device=device)
        widths = {"gate_up_bias": 2 * model.intermediate, "down_bias": model.hidden} if model.bias else {}
        self.biases = {name: self.hidden.new_empty(model.experts, width).normal_() for name, width in widths.items()}

    @property
    def weights(self) -> list[Tensor]:
        return _weights(self.model, self.scheme, self.device)

    def call(self, weights: list[Tensor]) -> Callable[[], Tensor]:
        gate = {"activation": self.model.activation, "interleaved": self.model.activation == "swiglu_oai"}
        return functools.partial(dt.moe, self.hidden, *weights, self.ids, self.shares, **gate, **self.biases)

    def expected(self) -> Tensor:
        gate_up, down = _dequantized(self.model, self.scheme, self.device)
        experts, slots = self.ids.flatten().sort()
        ends = models.offsets(self.ids, self.model.experts)

        def product(rows: Tensor, weights: Tensor, bias: str) -> Tensor:
            result = functional.grouped_mm(rows, weights, offs=ends)
            return result.add_(self.biases[bias][experts]) if self.biases else result

        active = _activate(self.model, product(self.hidden[slots // self.model.top_k], gate_up, "gate_up_bias"))
        outputs = product(active, down, "down_bias")[slots.argsort()].unflatten(0, self.ids.shape)
        return outputs.mul_(self.shares[..., None]).sum(1)

    def contest(self, ours: Callable[[], Tensor], others: dict[str, Callable[[], object]]) -> Contest:
        """Only ours is checked."""
        model = self.model
        return Contest(
            {"ours": ours, **others},
            self.expected,
            TOLERANCES.get(self.scheme, WEIGHT_ONLY_TOLERANCE),
            unchecked=tuple(others),
            flops=6 * self.ids.numel() * model.hidden * model.intermediate,
            bytes=len(self.ids.unique()) / model.experts * sum(each.nbytes for each in self.weights),
            eager=False,
        )
