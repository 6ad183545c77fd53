"""Run a layer of experts on the host, for tokens that are on a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeAlias

from torch import Tensor

from ...core.records import map_leaves

Layer: TypeAlias = Callable[..., Tensor]
"""It takes the tokens' tensors and then its operands, all on one device. Its result is like the first of those."""

Crossing: TypeAlias = Callable[[Layer, Sequence[Tensor], Sequence[object]], Tensor]
"""A way to run a layer on the host, given the tokens' tensors and the operands."""

_chosen: ContextVar[Crossing | None] = ContextVar("dnnl_torch_crossing", default=None)


def cross(layer: Layer, tokens: Sequence[Tensor], operands: Sequence[object]) -> Tensor:
    """The plain way, which autograd follows."""
    arguments = map_leaves([*tokens, *operands], Tensor, lambda tensor: tensor if tensor.is_cpu else tensor.cpu())
    return layer(*arguments).to(tokens[0].device)


@contextlib.contextmanager
def crossing_by(crossing: Crossing) -> Iterator[None]:
    """Meanwhile every layer that the host holds runs there, in this way, however many tokens it has."""
    token = _chosen.set(crossing)
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen_crossing() -> Crossing | None:
    return _chosen.get()
