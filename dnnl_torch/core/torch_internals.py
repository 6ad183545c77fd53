"""Every private torch call that the package makes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

_C = torch._C
_GUARDS: Any = _C._dynamo.guards
_BACKENDS = frozenset({_C.DispatchKey.CPU, _C.DispatchKey.CUDA})

# An autograd.Function that, like a built-in operator's node, belongs to one level of torch.func's transforms.
Node: Any = torch.autograd.function._SingleLevelFunction
recording_one_level = enable_single_level_autograd_function

in_autocast = _C._is_any_autocast_enabled
without_autocast = _C._DisableAutocast


def is_observed() -> bool:
    """Whether a mode, transform, tracer, profiler or autocast expects calls to pass through the dispatcher."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or _C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


def matcher(tensor: Tensor) -> Callable[[Any], bool]:
    """Tells whether another has this one's class, dispatch keys, type, device, shape, strides and need for a gradient,
    in a tenth of the time that Python would take."""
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


class Parameter(NamedTuple):
    name: str
    default: Any
    is_written: bool
    is_keyword_only: bool


def parameters(op: Any) -> list[Parameter]:
    return [
        Parameter(a.name, a.default_value, a.alias_info is not None and a.alias_info.is_write, a.kwarg_only)
        for a in op._schema.arguments
    ]


def only_the_kernel_is_left(keys: Any) -> bool:
    """Whether no subclass, mode or transform waits below autograd."""
    return (keys & _C._after_autograd_keyset).highestPriorityTypeId() in _BACKENDS


def below_autograd(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *args, **kwargs)


def autograd_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), _C._is_fwd_grad_enabled()


@contextlib.contextmanager
def in_autograd_modes(reverse: bool, forward: bool) -> Iterator[None]:
    with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
        yield


def has_tangent(tensor: Tensor) -> bool:
    return in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None


def wrapper_subclass(cls: type, size: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, size, strides, dtype=dtype, device=device)  # type: ignore[arg-type]


def in_dispatch_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def tracking_versions() -> Any:
    """For __torch_dispatch__, where views otherwise get version counters of their own, and writes bump none."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False)


def mark_parameter(tensor: Tensor, flag: bool) -> None:
    """How nn.Parameter tells the subclasses that it has wrapped."""
    tensor._is_param = flag  # type: ignore[attr-defined]


def current_stream(device_index: int) -> int:
    return _C._cuda_getCurrentRawStream(device_index)


def current_device() -> int:
    return _C._cuda_getDevice()


def hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Within torch.compile, code that runs eagerly still has every frame below it traced, a Python kernel's too."""
    frames: Any = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # Since 2.7.
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
        return kernel

    def untraced(*args: Any, **kwargs: Any) -> Any:  # torch.compiler.disable, without its import of several seconds.
        tracer = frames.set_eval_frame(None)
        try:
            return kernel(*args, **kwargs)
        finally:
            frames.set_eval_frame(tracer)

    frames.skip_code(untraced.__code__)
    return untraced
