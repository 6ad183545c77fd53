"""Calls that have been checked and planned, remembered so that the next one like them goes straight to its kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from ..core import faults, torch_internals, verbose
from ..core.cache import Cache
from ..core.spec import ALIGNMENT, FAR_ADDRESS, spec_of

R = TypeVar("R")

_CALLS_WITH_ONE_KEY = 8


class _Operand(NamedTuple):
    is_alike: Callable[[object], bool]
    misalignment: int
    element_bytes: int
    span_bytes: int  # Only where there is an `out`, which it must not overlap.
    may_be_out: bool


class _WarmCall(NamedTuple, Generic[R]):
    runner: R
    operands: tuple[_Operand, ...]  # `out` is the first, if there is one.


class WarmCalls(Generic[R]):
    """A key stands for the operator and all its arguments but the tensors, which are compared one by one."""

    def __init__(self) -> None:
        self._calls: Cache[tuple[_WarmCall[R], ...]] = Cache()

    def find(self, key: Hashable, inputs: Sequence[Tensor], out: Tensor | None) -> R | None:
        """The runner of a call with this key whose tensors look alike and lie apart. `out` then counts as written."""
        try:
            calls = self._calls.get(key, ())
        except TypeError:  # A size is symbolic, or the call is malformed.
            return None
        tensors = inputs if out is None else (out, *inputs)
        for runner, operands in calls:
            start = stop = 0
            for tensor, (is_alike, misalignment, element_bytes, span, may_be_out) in zip(tensors, operands):  # noqa: B905
                if not is_alike(tensor) or (at := tensor.data_ptr()) % ALIGNMENT != misalignment:
                    break
                # `not has_memory(tensor)`, without the cost of a call. The heap often lies this low on riscv64.
                if at <= FAR_ADDRESS and at <= tensor.storage_offset() * element_bytes:
                    break
                if out is None:
                    continue
                if not start:
                    start, stop = at, at + span
                elif at < stop and start < at + span and not (may_be_out and at == start):
                    break
            else:
                faults.raise_pending()
                if out is not None:
                    torch.autograd.graph.increment_version(out)
                return runner
        return None

    def keep(
        self, key: Hashable, inputs: Sequence[Tensor], out: Tensor | None, runner: R, in_place: Collection[int] = ()
    ) -> None:
        """Remember a valid call on plain tensors. `out` may be exactly an input at a position `in_place`."""
        if verbose.TOPICS or torch_internals.has_interceptor():
            return

        def layout(tensor: Tensor) -> object:
            return tensor.shape, tensor.stride(), tensor.element_size()

        def operand(tensor: Tensor, is_in_place: bool = False) -> _Operand:
            width, misalignment = tensor.element_size(), tensor.data_ptr() % ALIGNMENT
            span = 0 if out is None else spec_of(tensor).span * width
            may_be_out = is_in_place and out is not None and layout(tensor) == layout(out)
            return _Operand(torch_internals.matcher(tensor), misalignment, width, span, may_be_out)

        operands = [operand(tensor, position in in_place) for position, tensor in enumerate(inputs)]
        call = _WarmCall(runner, tuple(operands if out is None else (operand(out), *operands)))
        self._calls.put(key, (call, *self._calls.get(key, ()))[:_CALLS_WITH_ONE_KEY])
