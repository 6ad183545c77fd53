"""More of transformers' private names, and our patch of `PreTrainedModel`. See also internals.py."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, conversion_mapping, modeling_utils
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter, WeightTransform
from transformers.utils import output_capturing

from ..layout.packed import Packed
from .entries import Entry


class Unread(NamedTuple):
    """Stands in a `state_dict` where transformers would have safetensors' handle on a tensor."""

    entry: Entry

    def get_dtype(self) -> str:
        return next(name for name, dtype in modeling_utils.str_to_torch_dtype.items() if dtype == self.entry.dtype)

    def get_shape(self) -> list[int]:
        return list(self.entry.shape)

    def __getitem__(self, index: types.EllipsisType) -> Tensor:  # type: ignore[override]
        return self.entry.read()[index]


def published_transforms(model: PreTrainedModel) -> list[WeightTransform]:
    """The model's own rules for its float checkpoints."""
    return conversion_mapping.get_model_conversion_mapping(model)


def with_linear_experts(transforms: list[WeightTransform]) -> list[WeightTransform]:
    """With rules for experts that are each a `gate_proj`, an `up_proj` and a `down_proj`, unless there are some.

    Tools that quantize linear layers split any model's experts in this way, whatever its float checkpoint has.
    """
    patterns = [pattern for each in transforms if isinstance(each, WeightConverter) for pattern in each.source_patterns]
    if any("*" in pattern and "down_proj" in pattern for pattern in patterns):
        return transforms
    gate, up, down = (f".experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        *transforms,
        WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]),
        WeightConverter([down], ".experts.down_proj", [MergeModulelist(dim=0)]),
    ]


class DeviceHook(Protocol):
    """What accelerate attaches to each module of a model that is spread over devices."""

    execution_device: torch.device | str | int
    offload: bool
    weights_map: Mapping[str, Tensor]


def device_hook(module: nn.Module) -> DeviceHook | None:
    """A module gets a chain of hooks if the device map also names one that holds it. The last is the module's own."""
    waiting = [vars(module).get("_hf_hook")]
    while waiting:
        if hasattr(hook := waiting.pop(), "offload"):
            return cast(DeviceHook, hook)
        waiting += getattr(hook, "hooks", ())
    return None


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


class _Identity:
    """Equal only to another for the very same object, which it keeps from being freed and its id used again."""

    def __init__(self, held: object) -> None:
        self._held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._held is self._held


def forward_pass() -> object:
    """A value that equals only those from the same call of a model's `forward`. None outside one."""
    collected = output_capturing._active_collector.get()
    return None if collected is None else _Identity(collected)
