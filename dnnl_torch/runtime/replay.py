"""Warm eager calls, with or without `out=`.

A call that has been checked and planned is remembered under a key. A later call with that key, whose tensors look the
same and lie apart, goes straight to the kernel. Any other call takes the long way, which has all the checks.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..core import dispatch, faults, torch_internals, verbose
from ..core.dispatch import Run
from ..core.spec import ALIGNMENT, FAR_ADDRESS, specify

_CALLS_WITH_ONE_KEY = 8


class _Operand(NamedTuple):
    is_alike: Callable[[Any], bool]
    misalignment: int
    width: int  # Of an element, in bytes, like the span.
    span: int
    may_be_out: bool


class _Call(NamedTuple):
    served: Any
    operands: tuple[_Operand, ...]  # `out` is the first, if there is one.


def is_eager() -> bool:
    """Whether no tracer, mode or transform needs to see a call. Nothing else here may be used unless it holds."""
    return not (is_compiling() or torch_internals.is_observed())


def find(attributes: Hashable, out: Tensor | None, inputs: Sequence[Tensor]) -> tuple[Any, Any]:
    """The key of a call that nothing has checked yet, and what `keep` was given for one like it, or None.

    `attributes` stands for the operator and for every argument that is no tensor. Give numbers by their repr.
    A malformed call may have no key. The caller is expected to serve what is found: `out` counts as written.
    """
    try:
        key = attributes, out is None, len(inputs), inputs[0].shape, dispatch.request(), torch.is_grad_enabled()
        calls = dispatch.recall(key) or ()
    except (AttributeError, IndexError, TypeError, RuntimeError):
        return None, None
    for call in calls:
        if _fits(call, out, inputs):
            faults.raise_pending()
            if out is not None:
                torch.autograd.graph.increment_version(out)
            return key, call.served
    return key, None


def keep(
    key: tuple[Any, ...], out: Tensor | None, inputs: Sequence[Tensor], served: Any, elementwise: bool = False
) -> None:
    """Note what serves a valid call on plain tensors. With `elementwise`, `out` may be exactly one of the inputs."""

    def layout(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.shape, tensor.stride(), tensor.element_size()

    def operand(tensor: Tensor) -> _Operand:
        width = tensor.element_size()
        span = 0 if out is None else specify(tensor).span * width
        may_be_out = elementwise and out is not None and layout(tensor) == layout(out)
        return _Operand(torch_internals.matcher(tensor), tensor.data_ptr() % ALIGNMENT, width, span, may_be_out)

    call = _Call(served, tuple(map(operand, inputs if out is None else (out, *inputs))))
    if _fits(call, out, inputs) and not verbose.TOPICS:
        dispatch.keep(key, (call, *(dispatch.recall(key) or ()))[:_CALLS_WITH_ONE_KEY])


def attempt(attributes: Hashable, out: Tensor | None, inputs: Sequence[Tensor]) -> tuple[Any, Tensor | None]:
    """`find`, for what `remember` has noted: the key, and the call's result if it is warm."""
    key, served = find(attributes, out, inputs)
    if served is None:
        return key, None
    run, allocate = served
    run(dst := allocate() if out is None else out, *inputs)
    return key, dst


def remember(
    key: tuple[Any, ...], out: Tensor | None, inputs: Sequence[Tensor], dst: Tensor, run: Run, elementwise: bool = True
) -> None:
    """`keep`, for a call that run(dst, *inputs) has served. dst is `out`, or else the new result."""
    keep(key, out, inputs, (run, specify(dst).allocator()), elementwise)


def _fits(call: _Call, out: Tensor | None, inputs: Sequence[Tensor]) -> bool:
    """`has_memory` is spelled out, since it is no rare question where the heap lies low, as on riscv64."""
    tensors = inputs if out is None else (out, *inputs)
    start = stop = 0
    for tensor, (is_alike, misalignment, width, span, may_be_out) in zip(tensors, call.operands):  # noqa: B905
        if not is_alike(tensor) or (at := tensor.data_ptr()) % ALIGNMENT != misalignment:
            return False
        if at <= FAR_ADDRESS and at <= tensor.storage_offset() * width:
            return False
        if out is None:
            continue
        if not start:
            start, stop = at, at + span
        elif at < stop and start < at + span and not (may_be_out and at == start):
            return False
    return True
