"""Mark a model's experts as the host's, so that they stay there wherever the model goes."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..projections import layers_of
from ..torch_internals import patch_conversions
from . import link

_ATTRIBUTE = "_dnnl_host"


class Residence:
    """What the experts modules of one model share. It keeps none of them alive."""

    def __init__(self) -> None:
        self.layers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._ahead: deque[tuple[object, link.Upload]] = deque(maxlen=1)

    def __reduce__(self) -> tuple[type[Residence], tuple[()]]:
        """A copy starts empty, and gets the layers that are copied with it."""
        return Residence, ()

    def keep_upload(self, owner: object, upload: link.Upload) -> None:
        self._ahead.append((owner, upload))

    def take_upload(self, owner: object) -> link.Upload | None:
        """The one that was kept last, if it was for an equal owner. Either way it is kept no longer."""
        try:
            kept_for, upload = self._ahead.pop()
        except IndexError:
            return None
        return upload if kept_for == owner else None


class Place:
    """What marks an experts module, and says which of its model's layers it is."""

    def __init__(self, residence: Residence, index: int, layer: nn.Module | None) -> None:
        self.residence, self._index = residence, index
        if layer is not None:  # A shallow copy of the module may have outlived it.
            residence.layers[index] = layer
            patch_conversions(type(layer), conversion_for)

    def __getstate__(self) -> tuple[Residence, int, nn.Module | None]:
        return self.residence, self._index, self.neighbour(0)

    def __setstate__(self, state: tuple[Residence, int, nn.Module | None]) -> None:
        Place.__init__(self, *state)

    def neighbour(self, step: int) -> nn.Module | None:
        """The layer `step` places after this one."""
        return self.residence.layers.get(self._index + step)


def keep_on_host(model: nn.Module) -> None:
    """From now on `model.to` moves all but its experts."""
    residence = Residence()
    for index, (projection, _) in enumerate(layers_of(model)):
        vars(projection.module)[_ATTRIBUTE] = Place(residence, index, projection.module)


def place_of(module: nn.Module) -> Place:
    place: Place = vars(module)[_ATTRIBUTE]
    return place


def is_kept(module: nn.Module) -> bool:
    return _ATTRIBUTE in module.__dict__


def conversion_for(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `Module.to` and its like do to each tensor of an experts module, in place of `convert`."""
    return functools.partial(_staying, convert) if is_kept(module) else convert


def _staying(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """A tensor that is sent to a GPU takes the type that it would have there, and is pinned instead."""
    sample = convert(torch.empty(0, dtype=tensor.dtype, device="cpu"))
    if link.is_remote(sample.device) and not tensor.is_meta:
        return link.pinned(tensor.to("cpu", sample.dtype))
    return convert(tensor)


def pin_new_weights(model: nn.Module, device: torch.device) -> None:
    """For a model on `device` whose experts have been given other tensors."""
    for module in model.modules():
        if is_kept(module) and link.is_remote(device):
            module.to(device)
