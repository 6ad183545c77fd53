"""Shard an experts module's parameters, and put the exchange of tokens around its forward."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from ..core.errors import InvalidArguments
from ..layout.packed import Packed
from .exchange import exchange


class ExpertParallel(ParallelStyle):
    """For `parallelize_module`: each rank keeps an equal run of the experts, and brings its own tokens.

    It applies to a module whose parameters are stacked by expert and whose forward takes (hidden, expert_ids,
    expert_weights), or to one that has such a module as `.experts`, as `dt.nn.MoE` and transformers' blocks do.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        experts = getattr(module, "experts", module)
        parameters = dict(experts.named_parameters(recurse=False))
        share = _share(experts, parameters, device_mesh)
        source = {"src_data_rank": self.src_data_rank} if hasattr(self, "src_data_rank") else {}  # From torch 2.7.
        for name, parameter in parameters.items():
            shard = distribute_tensor(parameter.detach(), device_mesh, [Shard(0)], **source)
            experts.register_parameter(name, nn.Parameter(shard, parameter.requires_grad))
        experts.num_experts = share  # type: ignore[assignment]
        local = partial(_on_shards, experts, experts.forward)
        experts.forward = partial(_forward, local, share, device_mesh)  # deepcopy looks into a partial, not a closure.
        return module


def _share(experts: nn.Module, parameters: dict[str, nn.Parameter], mesh: DeviceMesh) -> int:
    """Experts for each rank."""
    layout = {name: (*value.shape, value.dtype, value.requires_grad) for name, value in parameters.items()}
    layouts = [layout] * mesh.size()
    dist.all_gather_object(layouts, layout, group=mesh.get_group())
    if any(other != layout for other in layouts):
        raise InvalidArguments(f"ExpertParallel: the parameters are {layouts}, rank by rank; expected the same on all")
    counts = {len(value) if value.ndim else 0 for value in parameters.values()}
    if len(counts) != 1 or not any(value.ndim == 3 for value in parameters.values()):
        raise InvalidArguments(f"ExpertParallel: {type(experts).__name__} has no weights stacked by expert")
    for name, value in experts.named_parameters():
        if name not in parameters:  # It might be indexed by expert, and a rank's ids are its own.
            raise InvalidArguments(f"ExpertParallel: {name} belongs to a submodule; expected only stacked parameters")
        if isinstance(value, (DTensor, Packed)):
            raise InvalidArguments(f"ExpertParallel: {name} is a {type(value).__name__}; expected a plain tensor")
    share, rest = divmod(count := counts.pop(), mesh.size())
    if rest:
        raise InvalidArguments(f"ExpertParallel: there are {count} experts; expected a multiple of {mesh.size()} ranks")
    return share


@torch.compiler.disable
def _forward(
    local: Callable[..., Tensor],
    share: int,
    mesh: DeviceMesh,
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
) -> Tensor:
    return exchange(local, share, mesh.get_group(), hidden, expert_ids, expert_weights)


def _on_shards(experts: nn.Module, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `forward` while this rank's shards shadow the parameters."""
    shards = {name: value.to_local() for name, value in experts.named_parameters(recurse=False)}  # type: ignore[attr-defined]
    vars(experts).update(shards)
    try:
        return forward(*inputs)
    finally:
        for name in shards:
            del vars(experts)[name]
