"""What a CUDA graph is to a GPU, for a CPU: a step as a flat list of kernels, each bound to its tensors.

Every kernel streams weights through the caches, so the Python between two of them runs cold, and would take a third of
a token. A step that is recorded does all its work in functions that are wrapped by `launched` or `repeated`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from torch import Tensor

from ...core.launches import logging_launches
from ...core.records import leaves
from ...layout.packed import Packed, tensors_of

P = ParamSpec("P")
R = TypeVar("R")

_tape: ContextVar[list[Callable[[], None]] | None] = ContextVar("dnnl_torch_tape", default=None)


def record(step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """What replays the step, and where it leaves the result.

    Unlike a capture, this also computes the step. The tape keeps its weights and its intermediates alive.
    """
    tape: list[Callable[[], None]] = []
    token = _tape.set(tape)
    try:
        result = step()
    finally:
        _tape.reset(token)

    def replay() -> None:
        for entry in tape:
            entry()

    return replay, result


def alias(tensor: Tensor) -> Tensor:
    """The same memory, without keeping the parameter alive. A `Packed` is frozen, and slow to detach."""
    return tensor if isinstance(tensor, Packed) else tensor.detach()


def repeated(function: Callable[P, R]) -> Callable[P, R]:
    """A replay calls it again, and copies what it gives into what it first gave."""

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        result = function(*args, **kwargs)
        if (tape := _tape.get()) is not None:
            tape.append(_again(functools.partial(function, *args, **kwargs), result))
        return result

    return call


def launched(operator: Callable[P, R]) -> Callable[P, R]:
    """A replay runs only its kernels. If they worked on copies of its tensors, it is repeated instead."""

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if (tape := _tape.get()) is None:
            return operator(*args, **kwargs)
        with logging_launches() as launches:
            result = operator(*args, **kwargs)
        if _memory_of([args, list(kwargs.values()), result]) <= _memory_of([launch.args for launch in launches]):
            tape.extend(launches)
        else:
            tape.append(_again(functools.partial(operator, *args, **kwargs), result))
        return result

    return call


def _again(call: Callable[[], object], result: object) -> Callable[[], None]:
    first = leaves([result], Tensor)

    def again() -> None:
        for kept, new in zip(first, leaves([call()], Tensor), strict=True):
            kept.copy_(new)

    return again


def _memory_of(values: list[object]) -> set[int]:
    return {part.untyped_storage().data_ptr() for tensor in leaves(values, Tensor) for part in tensors_of(tensor)}
