"""Every private torch call that the package makes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=Tensor)

_C = torch._C
_GUARDS: Any = _C._dynamo.guards
_BACKENDS = frozenset({_C.DispatchKey.CPU, _C.DispatchKey.CUDA})

# An autograd.Function that, like a built-in operator's node, belongs to one level of torch.func's transforms.
Node: Any = torch.autograd.function._SingleLevelFunction
recording_one_level = enable_single_level_autograd_function

Overload: TypeAlias = torch._ops.OpOverload
DispatchKeys: TypeAlias = _C.DispatchKeySet

_in_function_mode, _is_profiling = _C._is_torch_function_mode_enabled, _C._autograd._profiler_enabled
_count_dispatch_modes = _C._len_torch_dispatch_stack
in_autocast = _C._is_any_autocast_enabled
without_autocast = _C._DisableAutocast
without_subclass_functions = _C.DisableTorchFunctionSubclass


def any_requires_grad(*values: object) -> bool:
    """Past `__torch_function__`, which would cost a microsecond for each."""
    with without_subclass_functions():
        for value in values:
            if getattr(value, "requires_grad", False):
                return True
    return False


def has_listener() -> bool:
    """Whether a mode, the profiler or forward-mode autograd has to see calls. A `matcher` may not notice these."""
    return bool(_in_function_mode() or _count_dispatch_modes() or _is_profiling() or forward_ad._current_level >= 0)


def has_interceptor() -> bool:
    """Whether a dispatch mode, a transform or the tracer has to see calls. Each adds a dispatch key to every tensor."""
    return bool(_count_dispatch_modes() or _C._are_functorch_transforms_active() or _C._is_tracing())


def matcher(tensor: Tensor) -> Callable[[object], bool]:
    """Tells whether another tensor is like this one, in a tenth of the time that Python would take.

    That means its class, type, device, shape, strides and need for a gradient, and the dispatch keys that it has on
    the current thread. So a matcher that was made with no interceptor and no autocast matches nothing under one. The
    exception is a dispatch mode, whose keys are ignored on autograd's own threads, or if the mode asks for that.
    """
    return _GUARDS.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """torch.empty_strided. Where it can, this goes past the dispatcher, as Inductor's code does."""
    if device.type == "cpu" or (device.type == "cuda" and torch.cuda.device_count() == 1):
        return functools.partial(getattr(_GUARDS, f"_empty_strided_{device.type}"), shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values: a negated view, or the zeros that some gradients are."""
    return tensor.is_neg() or tensor._is_zerotensor()


def is_exporting() -> bool:
    return getattr(torch.compiler, "_is_exporting_flag", False)  # Since 2.7.


def in_forward_ad() -> bool:
    return bool(forward_ad._current_level >= 0)


def only_the_kernel_is_left(keys: DispatchKeys) -> bool:
    """Whether no subclass, mode or transform waits below autograd."""
    return (keys & _C._after_autograd_keyset).highestPriorityTypeId() in _BACKENDS


def below_autograd(op: Overload, keys: DispatchKeys, arguments: Sequence[object]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *arguments)


def autograd_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), _C._is_fwd_grad_enabled()


@contextlib.contextmanager
def in_autograd_modes(reverse: bool, forward: bool) -> Iterator[None]:
    with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
        yield


def has_tangent(tensor: Tensor) -> bool:
    return in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None


def wrapper_subclass(
    cls: type[S], size: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> S:
    return Tensor._make_wrapper_subclass(cls, size, strides, dtype=dtype, device=device)


def in_dispatch_mode() -> bool:
    return bool(_count_dispatch_modes())


def tracking_versions() -> contextlib.AbstractContextManager[object]:
    """For __torch_dispatch__, where views otherwise get version counters of their own, and writes bump none."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False)


def mark_parameter(tensor: Tensor, flag: bool) -> None:
    """How nn.Parameter tells the subclasses that it has wrapped."""
    tensor._is_param = flag  # type: ignore[attr-defined]


def current_stream(device_index: int) -> int:
    return _C._cuda_getCurrentRawStream(device_index)


def current_device() -> int:
    return _C._cuda_getDevice()


def hidden_from_dynamo(kernel: Callable[P, R]) -> Callable[P, R]:
    """Within torch.compile, code that runs eagerly still has every frame below it traced, a Python kernel's too."""
    frames: Any = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # Since 2.7.
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
        return kernel

    def untraced(*args: P.args, **kwargs: P.kwargs) -> R:  # torch.compiler.disable, without its slow import.
        tracer = frames.set_eval_frame(None)
        try:
            return kernel(*args, **kwargs)
        finally:
            frames.set_eval_frame(tracer)

    frames.skip_code(untraced.__code__)
    return untraced


class KeepsBufferTypes(torch.nn.Module):
    """A module whose own buffers follow it to another device, and never to another type."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> KeepsBufferTypes:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, buffer in before.items():
            if (after := self.get_buffer(name)).dtype != buffer.dtype:
                setattr(self, name, buffer.to(after.device))
        return self
