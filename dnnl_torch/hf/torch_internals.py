"""The private names of PyTorch that recognising a module needs. They are apart because Dynamo is slow to import."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import ComptimeContext, comptime
from torch.nn.modules import module as modules
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

Pool: TypeAlias = "torch.cuda._POOL_HANDLE"
DispatchMode: TypeAlias = TorchDispatchMode
Conversion: TypeAlias = Callable[[Tensor], Tensor]
Hooks: TypeAlias = Mapping[int, Callable[..., object]]

# The native functions behind torch.nn.functional's activations. Those in the `torch` namespace are public.
ACTIVATION_BUILTINS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch._C._nn, name) for name in ("gelu", "hardswish", "leaky_relu", "mish", "silu")
}

dict_version: Callable[..., int] = torch._C._dynamo.guards.dict_version
"""A number that changes whenever the dictionary is written to."""

_shown: list[nn.Module] = []  # Dynamo compiles one frame at a time, under a lock.


def calls_only_forward(module: nn.Module) -> bool:
    kind = type(module)
    return (
        kind.__call__ is nn.Module.__call__
        and kind._call_impl is nn.Module._call_impl
        and not (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or modules._global_forward_hooks
            or modules._global_forward_pre_hooks
            or modules._global_backward_hooks
            or modules._global_backward_pre_hooks
        )
    )


def show_dynamo(module: nn.Module) -> None:
    """From traced code, hand the real module to the next call of `module_being_compiled`.

    As an argument of a constant function it would be guarded by identity, and each layer would compile its own graph.
    """
    comptime(_keep_module)


def _keep_module(context: ComptimeContext) -> None:
    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _shown[:] = [variable.value]  # type: ignore[attr-defined]


def module_being_compiled() -> nn.Module:
    return _shown.pop()


def forward_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    return module._forward_pre_hooks, module._forward_hooks


def global_forward_hooks() -> tuple[Hooks, Hooks]:
    return modules._global_forward_pre_hooks, modules._global_forward_hooks


def children_table(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def tensor_tables(module: nn.Module) -> tuple[Mapping[str, Tensor | None], Mapping[str, Tensor | None]]:
    return module._parameters, module._buffers


def storage_users(tensor: Tensor) -> int:
    """A count that rises by one for each view of the tensor's memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def has_function_mode() -> bool:
    """Other than the one that `torch.set_default_device` leaves on."""
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def forget_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def abandon_pool(device_index: int, pool: tuple[int, int]) -> None:
    """Do for the allocator what a capture does when it ends well and its graph is freed, unless PyTorch has."""
    end = getattr(torch._C, "_cuda_endAllocateToPool", None) or torch._C._cuda_endAllocateCurrentStreamToPool  # type: ignore[attr-defined]
    with contextlib.suppress(RuntimeError):
        end(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)


def copy_each(destinations: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(destinations, sources)


def backward_pass() -> int | None:
    """The number of the backward pass that this thread is working on."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def patch_conversions(kind: type[nn.Module], choose: Callable[[nn.Module, Conversion], Conversion]) -> None:
    """Have `choose` say what `to`, `cuda` and their like do to the tensors of each module of this class."""
    own = kind._apply
    if getattr(own, "_dnnl_choose", None) is choose:
        return

    @functools.wraps(own)
    def _apply(self: nn.Module, fn: Conversion, recurse: bool = True) -> nn.Module:
        converted: nn.Module = own(self, choose(self, fn), recurse)  # type: ignore[no-untyped-call]
        return converted

    vars(_apply).update(_dnnl_choose=choose)
    kind._apply = _apply  # type: ignore[method-assign, assignment]
