"""A model's weights, seen as [G, K, N] or [K, N] however their module stores them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Role = Literal["experts", "dense", "head"]
"""A quantized model has one scheme for each."""


class Projection(NamedTuple):
    module: torch.nn.Module
    name: str
    path: str  # Its key in the model's state_dict.
    role: Role = "experts"

    @property
    def is_transposed(self) -> bool:
        """Whether the module holds [G, K, N], where `nn.Linear`'s order would be [G, N, K]."""
        return self.role == "experts" and bool(self.module.is_transposed)

    def turned(self, tensor: Tensor) -> Tensor:
        """From the module's order of dimensions to [G, K, N], or back."""
        return tensor if self.is_transposed else tensor.mT

    def get(self) -> Tensor:
        return self.turned(getattr(self.module, self.name))

    def freeze(self, weights: Tensor, tied: Sequence[Projection] = ()) -> None:
        parameter = torch.nn.Parameter(self.turned(weights), requires_grad=False)
        for holder in (self, *tied):
            setattr(holder.module, holder.name, parameter)


def layers_of(model: torch.nn.Module) -> list[list[Projection]]:
    """The two projections of each module that `experts_implementation` can switch."""
    layers = []
    for path, module in model.named_modules():
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
            layers.append([Projection(module, name, f"{path}.{name}") for name in names])
    return layers


def projections_of(model: torch.nn.Module) -> list[Projection]:
    return [projection for layer in layers_of(model) for projection in layer]
