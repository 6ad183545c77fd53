"""Every private torch call that the package makes."""

from __future__ import annotations

import torch
from torch.autograd import forward_ad

_C = torch._C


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


def in_forward_ad() -> bool:
    return bool(forward_ad._current_level >= 0)


def current_stream(device_index: int) -> int:
    return _C._cuda_getCurrentRawStream(device_index)


def current_device() -> int:
    return _C._cuda_getDevice()
