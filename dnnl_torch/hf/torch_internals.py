"""The private names of PyTorch that recognising a module needs. They are apart because Dynamo is slow to import."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import ComptimeContext, comptime
from torch.nn.modules import module as modules

# The native functions behind torch.nn.functional's activations. Those in the `torch` namespace are public.
ACTIVATION_BUILTINS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch._C._nn, name) for name in ("gelu", "hardswish", "leaky_relu", "mish", "silu")
}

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
