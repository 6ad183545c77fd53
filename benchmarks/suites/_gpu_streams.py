"""Calls that only move memory on a GPU, timed beside a copy of as many bytes and beside eager PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import dnnl_torch as dt

from ..case import Case, Contest

LEAST_BYTES = 256 << 20
"""Of a case's largest tensor."""


class Maker(NamedTuple):
    device: torch.device
    tiny: bool

    def __call__(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            return torch.randn(shape, device=self.device).to(dtype)
        return torch.randint(0, 2 if dtype is torch.bool else 60, shape, device=self.device, dtype=dtype)

    def large(self, *inner: int, dtype: torch.dtype) -> Tensor:
        """`inner` after as long a first dimension, a multiple of 16, as it takes to reach LEAST_BYTES."""
        if self.tiny:
            return self(32, *(min(size, 32) for size in inner), dtype=dtype)
        return self(16 * math.ceil(LEAST_BYTES / (16 * math.prod(inner) * dtype.itemsize)), *inner, dtype=dtype)


class Stream(NamedTuple):
    ours: Callable[[], Tensor]
    eager: Callable[[], Tensor]
    inputs: tuple[Tensor, ...]


Table = dict[str, Callable[[Maker], Stream]]


def _memory(result: Tensor) -> Tensor:
    return result.buffer if isinstance(result, dt.Packed) else result


def contest(build: Callable[[Maker], Stream], new: Maker) -> Contest:
    """The column "x copy" is our share of the copy's bandwidth."""
    ours, eager, inputs = build(new)
    traffic = sum(_memory(tensor).nbytes for tensor in (ours(), *inputs))
    src, dst = torch.zeros(2, traffic // 512, 256, dtype=torch.uint8, device=new.device)
    candidates = {"ours": lambda: _memory(ours()), "torch": eager, "copy": lambda: dst.copy_(src)}
    # Not in a CUDA graph, where a copy of some sizes runs a fifth slower and would flatter us.
    return Contest(
        candidates, unchecked=("copy",), bytes=traffic, figures={"impl": dt.explain(ours).impl}, clock="events"
    )


def stream_cases(groups: dict[str, Table], device: torch.device, tiny: bool) -> Iterator[Case]:
    for group, table in groups.items():
        for name, build in table.items():
            yield Case(name, partial(contest, build, Maker(device, tiny)), group)
