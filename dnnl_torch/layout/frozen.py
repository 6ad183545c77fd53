"""A `Packed` has no gradient, and a backward pass that asks for one says so."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.errors import Unimplemented
from ..core.torch_internals import any_requires_grad
from .packed import Packed


def refuse_gradient(result: Tensor, *operands: Tensor | None) -> Tensor:
    """`result`, whose backward raises if it is asked for the gradient of a `Packed` among `operands`."""
    if torch.is_grad_enabled() and (is_dynamo_compiling() or any_requires_grad(*operands)):
        for operand in operands:
            if isinstance(operand, Packed) and operand.requires_grad and result.is_floating_point():
                result = result + _Frozen.apply(operand)
    return result


class _Frozen(torch.autograd.Function):
    """Zero. It is a node of its own so that it runs only when that very gradient is wanted."""

    @staticmethod
    def forward(ctx: object, packed: Packed) -> Tensor:
        return torch.zeros((), device=packed.device)

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> NoReturn:
        raise Unimplemented("quantized or packed weights have no gradient; freeze them with requires_grad_(False)")
