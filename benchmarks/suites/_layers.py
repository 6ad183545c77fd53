"""Whole expert layers as transformers' modules, shared by the suites."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

import dnnl_torch.hf  # noqa: F401

from .. import models
from ..case import Contest

DEFAULT = "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"
"""What transformers chooses when `experts_implementation` is not given."""

_CLASSES = {"swiglu": (MixtralConfig, MixtralExperts), "swiglu_oai": (GptOssConfig, GptOssExperts)}


class Layer(NamedTuple):
    name: str
    tokens: int
    device: torch.device
    tiny: bool
    histogram: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.name}, {self.tokens}"

    @property
    def model(self) -> models.Model:
        return models.MODELS[self.name].shrunk(self.tiny)

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """hidden, expert ids and routing weights."""
        model, device = self.model, self.device
        if self.histogram:
            ids, weights = models.routing_like(self.histogram, model.top_k, device)
        else:
            ids, weights = models.routing(model, self.tokens, device)
        if self.tiny:
            ids, weights = ids[:4], weights[:4]
        return torch.randn(len(ids), model.hidden, dtype=torch.bfloat16, device=device), ids, weights.bfloat16()

    def parameters(self) -> dict[str, Tensor]:
        """As the model's checkpoint stores them."""
        model, result = self.model, {}
        for name, projection in (("gate_up_proj", "up"), ("down_proj", "down")):
            k, n = model.projection(projection)
            weights = models.weights(model.experts, k, n, torch.bfloat16, self.device).mT
            result[name] = weights.view(model.experts, k, n) if model.activation == "swiglu_oai" else weights
            if model.bias:
                result[f"{name}_bias"] = weights.new_empty(model.experts, n).normal_()
        return result

    def module(self, implementation: str, parameters: dict[str, Tensor], trained: bool = False) -> nn.Module:
        model = self.model
        config_class, experts_class = _CLASSES[model.activation]
        sizes = {"hidden_size": model.hidden, "intermediate_size": model.intermediate}
        config = config_class(num_local_experts=model.experts, experts_implementation=implementation, **sizes)
        with torch.device("meta"):
            module = experts_class(config)
        for name, value in parameters.items():
            setattr(module, name, nn.Parameter(value, requires_grad=trained))
        return module

    def modules(self, trained: bool = False) -> dict[str, nn.Module]:
        """Ours and transformers' default, over the same memory."""
        parameters = self.parameters()
        return {
            "ours": self.module("dnnl", parameters, trained),
            "transformers": self.module(DEFAULT, parameters, trained),
        }

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.model.top_k * self.model.hidden * self.model.intermediate


def forward(layer: Layer) -> Contest:
    inputs, parameters = layer.inputs(), layer.parameters()
    candidates = {name: lambda module=module: module(*inputs) for name, module in layer.modules().items()}
    active = len(inputs[1].unique()) / layer.model.experts
    return Contest(candidates, flops=layer.flops, bytes=active * sum(value.nbytes for value in parameters.values()))


def training(layer: Layer) -> Contest:
    hidden, ids, weights = layer.inputs()
    leaves, grad = (hidden.requires_grad_(), weights.requires_grad_()), torch.randn_like(hidden)
    modules = layer.modules(trained=True)

    def step(module: nn.Module) -> tuple[Tensor, ...]:
        result = module(hidden, ids, weights)
        return result, *torch.autograd.grad(result, (*leaves, *module.parameters()), grad)

    def kept(module: nn.Module) -> float:
        """MiB, the output included."""
        module(hidden, ids, weights)  # A first call may set up a workspace for good.
        before = torch.cuda.memory_allocated()
        _result = module(hidden, ids, weights)
        return (torch.cuda.memory_allocated() - before) / 2**20

    candidates = {name: lambda module=module: step(module) for name, module in modules.items()}
    figures = {f"{name} MiB kept": kept(module) for name, module in modules.items()}
    contest = Contest(candidates, tolerance=4e-2, flops=3 * layer.flops, figures=figures, clock="events")
    if layer.model.bias:  # transformers sums a bias's gradient in the bias's own type, and bf16 is too short for that.
        wide = {name: p.float() if p.ndim == 2 else p for name, p in modules["ours"].state_dict().items()}
        contest.expected = lambda: step(layer.module(DEFAULT, wide, trained=True))
        contest.unchecked = ("transformers",)
    return contest
