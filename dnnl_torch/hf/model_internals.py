"""More of transformers' private names, and our patch of `PreTrainedModel`. See also internals.py."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils
from transformers.utils import output_capturing

from ..layout.packed import Packed
from .internals import Entry


class Unread(NamedTuple):
    """Stands in a `state_dict` where transformers would have safetensors' handle on a tensor."""

    entry: Entry

    def get_dtype(self) -> str:
        return next(name for name, dtype in modeling_utils.str_to_torch_dtype.items() if dtype == self.entry.dtype)

    def get_shape(self) -> list[int]:
        return list(self.entry.shape)

    def __getitem__(self, index: types.EllipsisType) -> Tensor:  # type: ignore[override]
        return self.entry.read()[index]


class DeviceHook(Protocol):
    """What accelerate attaches to each module of a model that is spread over devices."""

    execution_device: torch.device | str | int
    offload: bool
    weights_map: Mapping[str, Tensor]


def device_hook(module: nn.Module) -> DeviceHook | None:
    return vars(module).get("_hf_hook")


def patch_memory_footprint() -> None:
    """transformers multiplies a parameter's size by that of its type, and a `Packed` shows the type it stands for."""
    stock = PreTrainedModel.get_memory_footprint

    @functools.wraps(stock)
    def get_memory_footprint(self: PreTrainedModel, return_buffers: bool = True) -> int:
        packed = (each for each in self.parameters() if isinstance(each, Packed))
        return stock(self, return_buffers) + sum(each.nbytes - each.numel() * each.element_size() for each in packed)

    PreTrainedModel.get_memory_footprint = get_memory_footprint


def save_as_published(model: PreTrainedModel) -> None:
    """Undo `save_as_held`."""
    model._weight_conversions = None


def may_want_attention_weights() -> bool:
    """False only within a model's `forward` that is not collecting them."""
    collected = output_capturing._active_collector.get()
    return collected is None or any("attentions" in name for name in collected)
