"""What a reader is given, and what it must do."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...core.errors import InvalidArguments, Unimplemented
from ..entries import Entry, read_stacked
from .rows import Rows

Settings = Mapping[str, object]
"""`quantization_config`, as config.json has it but with its text in lower case."""

SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Weight(NamedTuple):
    """A quantized matrix of a checkpoint, or a stack of them."""

    keys: Mapping[str, str]  # Of the tensors that hold it, by the reader's name for each.
    shape: tuple[int, ...] | None = None  # None says that it is an nn.Linear's, which is never transposed.


def linear(module: str, entries: Collection[str], required: Sequence[str], optional: Sequence[str] = ()) -> Weight:
    """The weight whose tensors have these names within one module."""
    names = *required, *(name for name in optional if f"{module}.{name}" in entries)
    return Weight({name: f"{module}.{name}" for name in names})


class Parts(NamedTuple):
    """The tensors of a batch of weights that are alike in their types and shapes, so that one pass converts them all.

    They come from a file, so each is checked as it is read.
    """

    weights: Sequence[Weight]
    stored: Mapping[str, Entry]  # By the checkpoint's keys.
    k_first: bool  # Whether a float checkpoint has a weight as [..., K, N].

    @property
    def keys(self) -> Mapping[str, str]:
        """Of the first weight."""
        return self.weights[0].keys

    def entry(self, name: str) -> Entry:
        """Of the first weight."""
        return self.stored[self.keys[name]]

    def matrix_shape(self, name: str) -> tuple[int, ...]:
        if len(shape := self.entry(name).shape) != 2 or 0 in shape:
            raise self.fault(name, f"has shape {list(shape)}; expected a matrix")
        return shape

    def read(self, name: str, shape: Sequence[int] | None = None, dtypes: Sequence[torch.dtype] = ()) -> Tensor:
        """Each weight's tensor of this `shape`, stacked along a new first dimension. It must not be written to."""
        entry = self.entry(name)
        if shape is not None and entry.shape != tuple(shape):
            raise self.fault(name, f"has shape {list(entry.shape)}; expected {list(shape)}")
        if dtypes and entry.dtype not in dtypes:
            raise self.fault(name, f"is {entry.dtype}; expected {' or '.join(map(str, dtypes))}")
        return read_stacked([self.stored[weight.keys[name]] for weight in self.weights])

    def scalar(self, name: str) -> Tensor:
        """In f32, as [batch, 1, 1]."""
        return self.read(name, [1] * len(self.entry(name).shape), SCALE_TYPES).float().reshape(-1, 1, 1)

    def depth(self, name: str, inputs: int, groups: int, stated: Collection[int]) -> int | None:
        """Of the group sizes that the config states, the one that divides `inputs` into so many `groups`."""
        if groups == 1:
            return None
        fitting = {size for size in stated if math.ceil(inputs / size) == groups}
        if len(fitting) != 1:
            raise self.fault(name, f"has {groups} groups for {inputs} inputs; config.json has sizes {sorted(stated)}")
        return fitting.pop()

    def require(self, name: str) -> None:
        """For a tensor of an nn.Linear's that only some checkpoints need."""
        if name not in self.keys:
            module = next(iter(self.keys.values())).rpartition(".")[0]
            raise InvalidArguments(f"the checkpoint lacks {module}.{name}")

    def fault(self, name: str, what: str, at: int = 0) -> InvalidArguments:
        """`at` is the weight's place in the batch."""
        return InvalidArguments(f"the checkpoint's {self.weights[at].keys[name]} {what}")


class Reader(Protocol):
    """How a format holds a weight. Stacking the experts, and placing the other layers, is the same for all."""

    @property
    def keeps_dense(self) -> bool:
        """Otherwise all but the experts are dequantized."""

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        """The quantized weights, by the keys that they would have in a float checkpoint."""

    def read(self, parts: Parts) -> Rows:
        """The batch is the first dimension of each table."""


def section(settings: Settings, name: str) -> Settings:
    found = settings.get(name)
    return found if isinstance(found, Mapping) else {}


def sections(settings: Settings, name: str) -> list[Settings]:
    return [section(section(settings, name), each) for each in section(settings, name)]


def group_sizes(groups: Sequence[Settings]) -> set[int]:
    """Formats write -1 or null for one group to a column."""
    return {size for group in groups if isinstance(size := group.get("group_size"), int) and size > 0}


def unreadable(name: str) -> Unimplemented:
    return Unimplemented(
        f"this checkpoint is in {name}, which dnnl_torch does not read; choose another of the model's checkpoints, "
        "or start from the float one and use dnnl_torch.hf.quantize"
    )
