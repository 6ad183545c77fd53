"""A log of the plans that run, each bound to its tensors, so that the same work can be done again without dispatch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial

from .request import current_request, requesting

_log: ContextVar[list[partial[None]]] = ContextVar("dnnl_torch_launches")


@contextlib.contextmanager
def logging_launches() -> Iterator[list[partial[None]]]:
    """Calls within it get plans of their own, so no other call pays for the log."""
    launches: list[partial[None]] = []
    token = _log.set(launches)
    try:
        with requesting(current_request()._replace(logs=True)):
            yield launches
    finally:
        _log.reset(token)


def logged(run: Callable[..., None]) -> Callable[..., None]:
    """A plan's `run`, as the current request wants it. One that has `logged` steps must do all its work in them."""

    def run_and_log(*operands: object) -> None:
        before = len(launches := _log.get())
        run(*operands)
        if len(launches) == before:
            launches.append(partial(run, *operands))

    return run_and_log if current_request().logs else run
