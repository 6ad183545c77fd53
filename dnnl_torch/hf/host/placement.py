"""Mark a model's experts as the host's, so that they stay there wherever the model goes."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..projections import layers_of
from ..torch_internals import patch_conversions
from . import link

_ATTRIBUTE = "_dnnl_host"


class Residence:
    """What the experts modules of one model share. It keeps none of them alive."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = list(map(weakref.ref, layers))
        self._ahead: deque[tuple[object, link.Upload]] = deque(maxlen=1)
        for layer in layers:
            patch_conversions(type(layer), conversion_for)

    def __getstate__(self) -> tuple[list[nn.Module]]:
        return ([layer for reference in self._layers if (layer := reference()) is not None],)

    def __setstate__(self, state: tuple[list[nn.Module]]) -> None:
        Residence.__init__(self, *state)

    def keep_upload(self, owner: object, upload: link.Upload) -> None:
        self._ahead.append((owner, upload))

    def take_upload(self, owner: object) -> link.Upload | None:
        """The one that was kept last, if it was for an equal owner. Either way it is kept no longer."""
        try:
            kept_for, upload = self._ahead.pop()
        except IndexError:
            return None
        return upload if kept_for == owner else None

    def neighbour(self, module: nn.Module, step: int) -> nn.Module | None:
        """The layer `step` places after this one."""
        for index, reference in enumerate(self._layers):
            if reference() is module and 0 <= index + step < len(self._layers):
                return self._layers[index + step]()
        return None


def keep_on_host(model: nn.Module) -> None:
    """From now on `model.to` moves all but its experts, which must be on the CPU."""
    layers = [layer[0].module for layer in layers_of(model)]
    residence = Residence(layers)
    for layer in layers:
        vars(layer)[_ATTRIBUTE] = residence


def residence_of(module: nn.Module) -> Residence:
    residence: Residence = vars(module)[_ATTRIBUTE]
    return residence


def is_kept(module: nn.Module) -> bool:
    return _ATTRIBUTE in module.__dict__


def conversion_for(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `Module.to` and its like do to each tensor of an experts module, in place of `convert`."""
    return functools.partial(_staying, convert) if is_kept(module) else convert


def _staying(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """A tensor that is sent to a GPU takes the type that it would have there, and is pinned instead."""
    sample = convert(torch.empty(0, dtype=tensor.dtype, device="cpu"))
    if link.is_remote(sample.device) and tensor.is_cpu:
        return link.pinned(tensor.to(sample.dtype))
    return convert(tensor)


def pin_new_weights(model: nn.Module, device: torch.device) -> None:
    """For a model on `device` whose experts have been given other tensors."""
    for module in model.modules():
        if is_kept(module) and link.is_remote(device):
            module.to(device)
