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
    source: Callable[[], Tensor] | memoryview  # What reads it, or a mapped file that has its bytes from `start` on.
    start: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize if self.dtype else 1)

    def read(self) -> Tensor:
        if not isinstance(self.source, memoryview):
            return self.source()
        assert self.dtype
        data = torch.frombuffer(self.source, dtype=torch.uint8, count=self.nbytes, offset=self.start)
        return (data.clone() if self.start % self.dtype.itemsize else data).view(self.dtype).view(self.shape)


def read_stacked(entries: Sequence[Entry]) -> Tensor:
    """Tensors of one type and shape, along a new first dimension. A lone one is not copied."""
    first, size = entries[0], entries[0].nbytes
    if len(entries) == 1:
        return first.read()[None]
    spans = [file[start : start + size] for _, _, file, start in entries if isinstance(file, memoryview)]
    if len(spans) < len(entries):
        return torch.stack([entry.read() for entry in entries])
    assert first.dtype
    return torch.frombuffer(bytearray().join(spans), dtype=first.dtype).view(len(entries), *first.shape)
