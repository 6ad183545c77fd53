"""LoRA on an optimized model's linear layers, computed in bf16 as it would be under autocast.

PEFT keeps factors in f32, and widens every input and result to match. Narrowing the factors moves far less memory.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .shortcuts.guards import is_ordinary
from .torch_internals import calls_only_forward

_MARK = "_dnnl_narrows_adapters"
_DEVICES = ("cuda",)  # On many CPUs, PyTorch's products are much slower in bf16 than in f32.


def mark(model: nn.Module) -> None:
    """The layers hold the mark, so it reaches adapters that wrap them later."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            vars(module)[_MARK] = True


def narrows(layer: nn.Module, x: Tensor) -> bool:
    """Whether the layer's adapters take this input in its own type. Small factors and gradients would vanish in f16."""
    if torch.compiler.is_compiling() or _MARK not in vars(layer):
        return False
    return is_ordinary(x) and x.dtype is torch.bfloat16 and x.device.type in _DEVICES


def is_bare(factor: nn.Module) -> bool:
    """Whether calling it only multiplies by its weight. Sharding and offloading add hooks, or replace `forward`."""
    is_unchanged = type(factor) is nn.Linear and "forward" not in vars(factor) and calls_only_forward(factor)
    return is_unchanged and factor.bias is None and is_ordinary(factor.weight)


def add_update(result: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """For the weights of A [r, K] and B [N, r]."""
    return torch.add(result, F.linear(F.linear(x, a.to(x.dtype)), b.to(x.dtype)), alpha=scale)
