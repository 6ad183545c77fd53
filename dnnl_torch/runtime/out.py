"""`out=`: what is refused, and the private operator through which a write reaches torch.compile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from ..core.torch_internals import is_lazy
from .operator import can_skip_dispatcher, define

_Extent = tuple[tuple[int, ...], tuple[int, ...], int]
"""Shape, strides and bytes in an element."""

_OVERLAP_SEARCH_LIMIT = 100_000


def define_out(
    kind: str, arguments: str, kernel: Callable[..., Any], fake: Callable[..., Any], **options: Any
) -> Callable[..., None]:
    """Register `_<kind>_out(out, <arguments>)`, and return write(out, inputs, *args), which picks the way to it.

    kernel(out, *args) plans, calls `check_overlap` and runs. fake(out, *args) describes. `inputs` are the tensors.
    """

    def writing(out: Tensor, *args: Any) -> None:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise InvalidArguments(f"{kind}: out was made under inference_mode, and can be written only there")
        kernel(out, *args)
        torch.autograd.graph.increment_version(out)

    def describing(*args: Any) -> None:
        fake(*args)

    operator = define(f"_{kind}_out(Tensor(a!) out, {arguments}) -> ()", writing, describing, **options)

    def write(out: Tensor, inputs: Sequence[Tensor | None], *args: Any) -> None:
        if can_skip_dispatcher(out, *inputs):
            writing(out, *args)
        else:
            refuse_autograd(kind, out, inputs)
            if not torch.compiler.is_compiling() and is_lazy(out):
                raise InvalidArguments(f"{kind}: out is a negated view or has no memory; expected an ordinary tensor")
            operator(out, *args)

    return write


def refuse_autograd(kind: str, out: Tensor, inputs: Sequence[Tensor | None]) -> None:
    if not isinstance(out, Tensor):
        raise InvalidArguments(f"{kind}: out is {out!r:.60}; expected a tensor")
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in (out, *inputs)):
        which = "out" if out.requires_grad else "an input"
        raise InvalidArguments(f"{kind}: {which} requires grad, and out= records none; omit out, or use no_grad()")


def check_overlap(
    kind: str, out: Tensor, elementwise: Mapping[str, Tensor | None], others: Mapping[str, Tensor | None] | None = None
) -> None:
    """Refuse an `out` that shares memory with itself or an input, unless it is exactly one of `elementwise`."""
    if not out.is_contiguous() and _overlaps_itself(_extent(out)):
        raise InvalidArguments(
            f"{kind}: out has shape {list(out.shape)} and strides {list(out.stride())}, so it overlaps itself"
        )
    storage = out.untyped_storage()
    start = storage.data_ptr()
    stop = start + storage.nbytes()
    for inputs, may_be_out in ((elementwise, True), (others or {}, False)):
        for name, tensor in inputs.items():
            if tensor is None or (may_be_out and tensor is out) or tensor.data_ptr() >= stop:
                continue
            storage = tensor.untyped_storage()
            if storage.data_ptr() + storage.nbytes() <= start:
                continue
            ours, theirs, distance = _extent(out), _extent(tensor), tensor.data_ptr() - out.data_ptr()
            if not (may_be_out and distance == 0 and ours == theirs) and _overlap(ours, theirs, distance):
                allowed = "exactly that tensor or apart from it" if may_be_out else "apart from it"
                raise InvalidArguments(f"{kind}: out overlaps {name}; expected it to be {allowed}")


def name_operands(post_operands: Sequence[Tensor] | None) -> dict[str, Tensor]:
    return {f"tensor {i} of post_ops": operand for i, operand in enumerate(post_operands or ())}


def _extent(tensor: Tensor) -> _Extent:
    shape, strides = tensor.shape, tensor.stride()
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    return tuple(shape[dim] for dim in dims), tuple(strides[dim] for dim in dims), tensor.element_size()


@functools.lru_cache(maxsize=256)
def _overlaps_itself(extent: _Extent) -> bool:
    """Only the difference of two indices matters, so each dimension's first slice is compared with its others."""
    shape, strides, size = extent
    return 0 not in shape and any(
        _overlap(
            (shape[dim + 1 :], strides[dim + 1 :], size),
            ((shape[dim] - 1, *shape[dim + 1 :]), strides[dim:], size),
            strides[dim] * size,
        )
        for dim in range(len(shape))
    )


@functools.lru_cache(maxsize=256)
def _overlap(first: _Extent, second: _Extent, distance: int) -> bool:
    """Exact, so that two interleaved views, such as the halves of each row, count as apart."""
    try:
        base = 1 << 62
        return bool(np.shares_memory(_array(first, base), _array(second, base + distance), _OVERLAP_SEARCH_LIMIT))
    except np.exceptions.TooHardError:
        return True


def _array(extent: _Extent, address: int) -> Any:
    """An array with no memory behind it, whose addresses NumPy can reason about."""
    shape, strides, size = extent
    layout = {"shape": shape, "strides": tuple(stride * size for stride in strides), "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (address, True), **layout}))
