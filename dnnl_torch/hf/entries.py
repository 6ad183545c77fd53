"""The tensors of a checkpoint before they are read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Entry(NamedTuple):
    """A tensor of a checkpoint, which is not read until `read` is called."""

    dtype: torch.dtype | None  # None is a type that transformers has no name for.
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize if self.dtype else 1)


def read_stacked(entries: Sequence[Entry]) -> Tensor:
    """Tensors of one type and shape, along a new first dimension. A lone one is not copied."""
    if len(entries) == 1:
        return entries[0].read()[None]
    return torch.stack([entry.read() for entry in entries])
