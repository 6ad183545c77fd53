"""The way back to PyTorch's own kernels. The override's private torch calls are all here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_C = torch._C
_GENERIC_KEYS = (_C.DispatchKey.CompositeExplicitAutogradNonFunctional, _C.DispatchKey.CompositeExplicitAutograd)
_HAS_GET_KERNEL = hasattr(torch.library, "get_kernel")  # From 2.9.
_HAS_NAMES = hasattr(Tensor, "has_names")  # Before 2.13.


def _generic_key(name: str) -> _C.DispatchKey | None:
    """That of the kernel for any device, which calls the operator's `out=` form. Most operators have one."""
    return next((key for key in _GENERIC_KEYS if _C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)), None)


def is_reachable(name: str, device_type: str) -> bool:
    """Whether this torch has the operator, and `kernel` a way to it."""
    exists = hasattr(torch.ops.aten, name.partition(".")[0])
    return exists and (_HAS_GET_KERNEL or (device_type == "cpu" and _generic_key(name) is not None))


def kernel(name: str, device_type: str) -> Callable[..., object]:
    """What the operator runs now, as a function of the dispatch keys and the arguments that a Python kernel gets.

    Such a kernel sees the 2 of `x * 2` as a number, where the operator takes a tensor with a number's say in promotion.
    Only a call from Python can make one of those again, and only for arithmetic, which so goes to the generic kernel.
    """
    packet, _, overload = name.partition(".")
    op, generic_key = getattr(getattr(torch.ops.aten, packet), overload or "default"), _generic_key(name)

    def generic(keys: _C.DispatchKeySet, *args: object, **kwargs: object) -> object:
        with _C.DisableTorchFunction():
            return op._op_dk(generic_key, *args, **kwargs)

    if _C._should_allow_numbers_as_tensors(packet):
        return generic
    call = torch.library.get_kernel(op, device_type.upper()).call_boxed if _HAS_GET_KERNEL else generic
    tensors = [i for i, argument in enumerate(op._schema.arguments) if isinstance(argument.type, _C.TensorType)]

    def original(keys: _C.DispatchKeySet, *args: object, **kwargs: object) -> object:
        try:
            return call(keys, *args, **kwargs)
        except RuntimeError:  # Asking first would slow every call down.
            if all(isinstance(args[position], Tensor) for position in tensors):
                raise
        return call(keys, *_with_tensors(args, tensors), **kwargs)

    return original


def _with_tensors(args: Sequence[Any], positions: Sequence[int]) -> list[object]:
    """C++ may hand any operator a number for a tensor. In the type that it is promoted to, it means the same."""
    promoted = [args[position] for position in positions[-2:]]
    dtype, converted = torch.result_type(promoted[0], promoted[-1]), list(args)
    for position in positions:
        if not isinstance(value := args[position], Tensor):
            converted[position] = torch.tensor(value, dtype=type(value), device="cpu").to(dtype)  # type: ignore[arg-type]
    return converted


def restore(library: torch.library.Library) -> None:
    library._destroy()


def any_is_named(tensors: Sequence[Tensor]) -> bool:
    """A Python kernel can neither return nor pass on names of dimensions. PyTorch says so if it tries the latter."""
    return _HAS_NAMES and any(tensor.has_names() for tensor in tensors)  # type: ignore[attr-defined]


def multiplies_in_onednn(dtype: torch.dtype) -> bool:
    """Whether PyTorch hands products of this 16-bit type to its copy of oneDNN."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):  # type: ignore[attr-defined]
        return False
    ask = torch.ops.mkldnn
    return bool(ask._is_mkldnn_bf16_supported() if dtype is torch.bfloat16 else ask._is_mkldnn_fp16_supported())
