"""The calls that a shortcut leaves to the model's own code."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from ...core.errors import InvalidArguments

Forward = Callable[..., object]
"""Takes a module and the arguments of its `forward`."""

_ORDINARY = (Tensor, nn.Parameter)


def is_ordinary(tensor: object) -> bool:
    """Whether our kernels can read it. A DTensor or another subclass knows only PyTorch's operators."""
    return type(tensor) in _ORDINARY and (tensor.is_cuda or tensor.is_cpu)  # type: ignore[attr-defined]


def guarded(shortcut: Forward, own: Forward) -> Forward:
    """`shortcut`, unless it returns None or an operator refuses its arguments, such as a weight to broadcast."""

    def forward(module: nn.Module, *arguments: object, **options: object) -> object:
        if arguments and not options and is_ordinary(arguments[0]):
            try:
                if (result := shortcut(module, *arguments)) is not None:
                    return result
            except InvalidArguments:
                pass
        return own(module, *arguments, **options)

    return forward
