"""The private names of torch.distributed that we use, and our patches of it. Check a new release against this file."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard import _fsdp_init, _fully_shard
from torch.distributed.tensor import DTensor

from ..core.torch_internals import Overload
from ..layout.packed import Packed, tensors_of

_States = tuple[list[nn.Parameter], list[Tensor]]


@functools.cache
def let_data_parallelism_hold_packed() -> None:
    """DDP broadcasts a `Packed` by its parts, and FSDP2 leaves one whole, as it does its `ignored_params`."""
    dist._broadcast_coalesced = _broadcasting_parts(dist._broadcast_coalesced)  # type: ignore[assignment]
    for module in (_fsdp_init, _fully_shard):  # Older releases import it into the second.
        if own := vars(module).get("_get_managed_states"):
            vars(module)["_get_managed_states"] = _ignoring_packed(own)


def _broadcasting_parts(own: Callable[..., None]) -> Callable[..., None]:
    def broadcast(process_group: dist.ProcessGroup, tensors: Sequence[Tensor], *args: int, **kwargs: int) -> None:
        parts = [map(sendable, tensors_of(each)) if isinstance(each, Packed) else [each] for each in tensors]
        own(process_group, [part for group in parts for part in group], *args, **kwargs)

    return broadcast


def sendable(part: Tensor) -> Tensor:
    """The same memory, in a type that every back end knows."""
    return part.view(torch.uint8) if part.itemsize == 1 else part


def _ignoring_packed(own: Callable[..., _States]) -> Callable[..., _States]:
    @functools.wraps(own)
    def managed_states(*args: object, **kwargs: object) -> _States:
        parameters, buffers = own(*args, **kwargs)
        # FSDP2 moves the buffers that it manages to the device, and does nothing else with them.
        packed = [each for each in parameters if isinstance(each, Packed)]
        return [each for each in parameters if not isinstance(_local(each), Packed)], buffers + packed

    return managed_states


def _local(tensor: Tensor) -> Tensor:
    """This rank's part of it, outside autograd."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def mix_with_ordinary_tensors() -> None:
    """From now on DTensor's operators take an ordinary tensor to be the same on every rank. It holds for one thread."""
    DTensor._op_dispatcher._allow_implicit_replication = True
    _let_grad_scaler_mix()


@functools.cache
def _let_grad_scaler_mix() -> None:
    """DTensor's handler of GradScaler's check reads the mesh from the first gradient, which may be an ordinary one."""
    handlers = DTensor._op_dispatcher._custom_op_handlers
    own = handlers[operator := torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default]

    def unscale(op_call: Overload, args: tuple[list[Tensor], ...], kwargs: dict[str, object]) -> object:
        gradients = sorted(args[0], key=lambda gradient: not isinstance(gradient, DTensor))
        return own(op_call, (gradients, *args[1:]), kwargs)

    handlers[operator] = unscale  # type: ignore[assignment]
