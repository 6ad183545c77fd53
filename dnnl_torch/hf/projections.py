"""The stacked weights of a model's experts, seen as [G, K, N] however their module stores them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Projection(NamedTuple):
    module: Any
    name: str
    path: str  # Its key in the model's state_dict.

    def turned(self, tensor: Tensor) -> Tensor:
        """From the module's order of dimensions to [G, K, N], or back."""
        return tensor if self.module.is_transposed else tensor.mT

    def get(self) -> Tensor:
        return self.turned(getattr(self.module, self.name))

    def freeze(self, weights: Tensor) -> None:
        setattr(self.module, self.name, torch.nn.Parameter(self.turned(weights), requires_grad=False))


def layers_of(model: torch.nn.Module) -> list[list[Projection]]:
    """The two projections of each module that `experts_implementation` can switch."""
    return [
        [Projection(module, name, f"{path}.{name}") for name in ("gate_up_proj" if gated else "up_proj", "down_proj")]
        for path, module in model.named_modules()
        if (gated := getattr(module, "has_gate", None)) is not None and hasattr(module, "is_transposed")
    ]


def projections_of(model: torch.nn.Module) -> list[Projection]:
    return [projection for layer in layers_of(model) for projection in layer]
