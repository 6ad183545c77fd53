"""Quantized weights that a `device_map` offloads.

accelerate can neither store a `Packed` nor put one back. So such a weight stays its module's parameter, on the CPU, and
"disk" means that its memory is a mapped file. A CPU then reads only the experts that it uses.
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..core.errors import InvalidArguments
from ..layout.packed import Packed, from_stored, stored
from .internals import Load
from .model_internals import device_hook
from .projections import Projection

DISK = "disk"


def device_of(load: Load, path: str) -> torch.device:
    """Where one of the model's weights is put together."""
    return torch.device("cpu" if (device := load.device(path)) == DISK else device)


def on_disk(weights: Packed, path: str, folder: str | None) -> Packed:
    """The same weights in files that have no name, which no other load can overwrite and which go when they do."""
    if folder is None:
        raise InvalidArguments(f"the device_map puts {path} on the disk; give an offload_folder for its codes")

    def mapped(part: Tensor) -> Tensor:
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            file.write(part.contiguous().flatten().view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, size=part.numel(), dtype=part.dtype, device="cpu").view(part.shape)

    return from_stored(
        stored(weights).map(lambda part: mapped(part.mT).mT if part.ndim > 1 else mapped(part)), weights.dtype
    )


def is_offloaded(projection: Projection) -> bool:
    """Whether accelerate fetches it for each call."""
    hook = device_hook(projection.module)
    return hook is not None and hook.offload


def was_taken_over(module: nn.Module) -> bool:
    """Whether `take_over` gave it its weights. accelerate gives a map of weights only to modules that it offloads."""
    hook = device_hook(module)
    return hook is not None and not hook.offload and hook.weights_map is not None


def offloaded_values(projection: Projection) -> Tensor:
    """Of a float weight that `is_offloaded`, as its module would hold them."""
    hook = device_hook(projection.module)
    assert hook is not None
    return hook.weights_map[projection.name].cpu()


def take_over(holders: Sequence[Projection], weights: Packed) -> None:
    """Give the weights to the modules that share them, and stop accelerate from offloading those modules."""
    holders[0].freeze(weights, holders[1:])
    for module, name, *_ in holders:
        hook = device_hook(module)
        assert hook is not None
        hook.offload = False
        if torch.device(hook.execution_device) != weights.device:
            visit = _Visit(name)
            module.register_forward_pre_hook(visit.begin)
            module.register_forward_hook(visit.end, always_call=True)
        for other, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.is_meta and tensor.is_floating_point():  # A bias, which is small enough to stay.
                values = hook.weights_map[other].to(hook.execution_device, tensor.dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(module, other, nn.Parameter(values, tensor.requires_grad) if is_parameter else values)


class _Visit:
    """Hooks that give a module a copy of one weight, on the device where it runs, for the length of a call."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._own: Tensor | None = None

    def begin(self, module: nn.Module, inputs: object) -> None:
        if (hook := device_hook(module)) is not None:
            self._own = own = getattr(module, self._name)
            setattr(module, self._name, nn.Parameter(own.to(hook.execution_device), requires_grad=False))

    def end(self, module: nn.Module, inputs: object, output: object) -> None:
        if self._own is not None:
            setattr(module, self._name, self._own)
            self._own = None
