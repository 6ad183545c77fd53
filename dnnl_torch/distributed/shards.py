"""Cut weights that are stacked by expert, float or quantized, into an equal run for each rank."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from ..formats.stored import with_tables
from ..layout.packed import FUNCTIONS, Packed, form_of, from_stored, stored
from .internals import sendable


def has_whole_experts(weights: Packed) -> bool:
    """Whether each expert is a run of bytes of its own, as `quantize` lays them out."""
    form = form_of(weights)
    is_outermost = form.tag.order[0] == 0 and all(dim for dim, _ in form.tag.blocks)
    bits = torch.Size(form.tag.padded(form.shape)[1:]).numel() * form.type.bits
    return weights.ndim == 3 and is_outermost and not form.compensation and bits % 8 == 0


def shard(weights: Tensor, mesh: DeviceMesh, **source: int | None) -> DTensor:
    """`source` may say whose values count, as for `distribute_tensor`."""
    distribute: Callable[..., DTensor] = partial(distribute_tensor, device_mesh=mesh, **source)  # type: ignore[arg-type]
    if not isinstance(weights, Packed):
        return distribute(weights, placements=[Shard(0)])

    def own_part(part: Tensor) -> Tensor:
        """A table may have one entry for all the experts. Kernels rely on the order of its dimensions in memory."""
        placement = Shard(0) if part.ndim and len(part) > 1 else Replicate()
        values = distribute(sendable(part).contiguous(), placements=[placement]).to_local().view(part.dtype)
        order = sorted(range(part.ndim), key=part.stride, reverse=True)
        return torch.empty_permuted(values.shape, order, dtype=part.dtype, device=values.device).copy_(values)

    parts, (count, *sides) = stored(weights).map(own_part), weights.shape
    form = dataclasses.replace(form_of(weights), shape=(count // mesh.size(), *sides))
    packed = from_stored(with_tables(parts.data, parts.tables(), str(form)), weights.dtype)
    return DTensor.from_local(packed, mesh, [Shard(0)])


def _view_as(weights: Tensor, other: Tensor) -> Tensor:
    """DTensor views its local tensor as itself, on the way in and out."""
    return weights.detach() if other is weights and not weights.requires_grad else NotImplemented


FUNCTIONS[Tensor.view_as] = _view_as
