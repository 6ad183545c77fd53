"""Warm eager calls of the streaming operators, with or without `out=`.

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
from ..core.spec import ALIGNMENT, specify

_CALLS_WITH_ONE_KEY = 8


class _Operand(NamedTuple):
    is_alike: Callable[[Any], bool]
    misalignment: int
    span: int  # In bytes.
    may_be_out: bool


class _Call(NamedTuple):
    run: Run
    allocate: Callable[[], Tensor]
    dst: _Operand
    inputs: tuple[_Operand, ...]


def is_eager() -> bool:
    """Whether no tracer, mode or transform needs to see a call. Nothing else here may be used unless it holds."""
    return not (is_compiling() or torch_internals.is_observed())


def attempt(attributes: Hashable, out: Tensor | None, inputs: Sequence[Tensor]) -> tuple[Any, Tensor | None]:
    """The key of a call that nothing has checked yet, and its result if it is warm. A malformed call may have no key.

    `attributes` stands for the operator and for every argument that is no tensor. Give numbers by their repr.
    """
    try:
        key = attributes, out is None, len(inputs), inputs[0].shape, dispatch.request(), torch.is_grad_enabled()
        calls = dispatch.recall(key) or ()
    except (AttributeError, TypeError, RuntimeError):
        return None, None
    for call in calls:
        if _fits(call, out, inputs):
            faults.raise_pending()
            if out is None:
                out = call.allocate()
            else:
                torch.autograd.graph.increment_version(out)
            call.run(out, *inputs)
            return key, out
    return key, None


def remember(
    key: tuple[Any, ...], out: Tensor | None, inputs: Sequence[Tensor], dst: Tensor, run: Run, elementwise: bool = True
) -> None:
    """Note that run(dst, *inputs) has served a call whose tensors could skip the dispatcher.

    dst is `out`, or else the new result. With `elementwise`, `out` may be exactly one of the inputs.
    """
    result = specify(dst)

    def operand(tensor: Tensor) -> _Operand:
        spec, size = specify(tensor), tensor.element_size()
        same = (spec.shape, spec.strides, size) == (result.shape, result.strides, dst.element_size())
        is_alike = torch_internals.matcher([tensor])
        return _Operand(is_alike, tensor.data_ptr() % ALIGNMENT, spec.span * size, elementwise and same)

    call = _Call(run, result.allocator(), operand(dst), tuple(map(operand, inputs)))
    if _fits(call, out, inputs) and not verbose.TOPICS:
        dispatch.keep(key, (call, *(dispatch.recall(key) or ()))[:_CALLS_WITH_ONE_KEY])


def _fits(call: _Call, out: Tensor | None, inputs: Sequence[Tensor]) -> bool:
    start = stop = 0
    if out is not None:
        is_alike, misalignment, span, _ = call.dst
        if not (is_alike(out) and (start := out.data_ptr()) and start % ALIGNMENT == misalignment):
            return False
        stop = start + span
    for tensor, (is_alike, misalignment, span, may_be_out) in zip(inputs, call.inputs):  # noqa: B905
        if not (is_alike(tensor) and (at := tensor.data_ptr()) and at % ALIGNMENT == misalignment):
            return False
        if at < stop and start < at + span and not (may_be_out and at == start):
            return False
    return True
