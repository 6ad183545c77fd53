"""Shard an experts module's parameters, and put the exchange of tokens around its forward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle
from torch.nn.utils import parametrize

from ..core.errors import InvalidArguments
from ..layout.packed import Packed
from ..nn import _Experts
from . import internals, slots
from .exchange import exchange
from .shards import shard
from .stacking import experts_per_rank, stacked_parameters

_TRIAL_TOLERANCE = 0.02  # Of a token's norm. Sums in bfloat16 that are taken in another order stay below it.

_Lora = tuple[Tensor, Tensor, float]


class ExpertParallel(ParallelStyle):
    """For `parallelize_module`: each rank keeps an equal run of the experts, and brings its own tokens.

    It applies to a module whose parameters are stacked by expert and whose forward takes (hidden, expert_ids,
    expert_weights), or to one that has such a module as `.experts`, as `dt.nn.MoE` and transformers' blocks do.
    It turns on DTensor's implicit replication, so that clipping and optimizers can mix experts and other parameters.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        experts = getattr(module, "experts", module)
        while hasattr(experts, "base_layer"):  # PEFT's adapters stay whole, around the sharded experts.
            experts = experts.base_layer
        per_rank = experts_per_rank(experts, device_mesh)
        source = {"src_data_rank": self.src_data_rank} if hasattr(self, "src_data_rank") else {}  # From torch 2.7.
        shards: dict[nn.Parameter, nn.Parameter] = {}
        for name, parameter in stacked_parameters(experts).items():
            if parameter not in shards:
                sharded = shard(parameter.detach(), device_mesh, **source)
                shards[parameter] = nn.Parameter(sharded, parameter.requires_grad)
            experts.register_parameter(name, shards[parameter])
        experts.num_experts = per_rank  # type: ignore[assignment]
        experts.forward = _ShardedForward(experts, per_rank, device_mesh).forward
        internals.let_data_parallelism_hold_packed()
        internals.mix_with_ordinary_tensors()
        return module


class _ShardedForward:
    """Holds the module's own forward, and runs it on this rank's shards between the two exchanges."""

    def __init__(self, experts: nn.Module, per_rank: int, mesh: DeviceMesh) -> None:
        self.experts, self.per_rank, self.mesh = experts, per_rank, mesh
        self.own_forward: Callable[..., Tensor] = experts.forward
        self.is_patched = "forward" in vars(experts)
        self.tried: dict[int, slots.Masking] = {}  # By top_k.

    @torch.compiler.disable
    def forward(self, hidden: Tensor, expert_ids: Tensor, expert_weights: Tensor, **adapters: _Lora) -> Tensor:
        """`adapters` are `moe`'s, for all the experts. The other ranks' parts of them get gradients of zero here."""
        if parametrize.is_parametrized(self.experts):  # The module would index all the experts by this rank's ids.
            raise InvalidArguments(
                f"ExpertParallel: {', '.join(self.experts.parametrizations)} is parametrized, as by an adapter that "  # type: ignore[arg-type]
                'PEFT merges itself; expected adapters only on the weights of experts that run on "dnnl"'
            )
        internals.mix_with_ordinary_tensors()  # Leaving PyTorch's own `implicit_replication` turns it off.
        start = self.mesh.get_local_rank() * self.per_rank
        mine = slice(start, start + self.per_rank)
        experts = partial(self._partial_sums, {name: (a[mine], b[mine], s) for name, (a, b, s) in adapters.items()})
        return exchange(experts, self.per_rank, self.mesh.get_group(), hidden, expert_ids, expert_weights)

    def _partial_sums(self, adapters: dict[str, _Lora], hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        masking = self._masking(hidden, weights)
        shards = {name: value.to_local() for name, value in self._parameters().items()}
        forward = partial(self._forward_with, shards, adapters=adapters)
        return slots.run(masking, forward, self.per_rank, hidden, ids, weights)

    def _parameters(self) -> dict[str, DTensor]:
        return stacked_parameters(self.experts)  # type: ignore[return-value]

    def _forward_with(
        self,
        parameters: dict[str, Tensor],
        hidden: Tensor,
        ids: Tensor,
        weights: Tensor,
        adapters: dict[str, _Lora] | None = None,
    ) -> Tensor:
        """Python finds an instance's attributes before nn.Module's parameters, so these stand in for the DTensors."""
        attributes = vars(self.experts)
        attributes.update(parameters, num_experts=len(next(iter(parameters.values()))))
        try:
            return self.own_forward(hidden, ids, weights, **adapters or {})
        finally:
            attributes["num_experts"] = self.per_rank
            for name in parameters:
                del attributes[name]

    def _masking(self, hidden: Tensor, weights: Tensor) -> slots.Masking:
        kind, top_k = type(self.experts), weights.shape[1]
        if self.mesh.size() == 1 or (kind is _Experts and not self.is_patched):
            return slots.by_id
        if kind.__module__.startswith("transformers.") and hasattr(self.experts, "has_gate") and not self.is_patched:
            from ..hf.internals import implementation_of  # Only a model of transformers' may import it.

            return slots.by_id if implementation_of(self.experts) == "dnnl" else slots.by_row
        if top_k not in self.tried:
            if any(isinstance(value.to_local(), Packed) for value in self._parameters().values()):
                raise InvalidArguments(
                    f"ExpertParallel: {kind.__name__} is quantized, so its shards cannot be tried against the whole; "
                    "expected the experts of dt.nn.MoE or of transformers, with their own forward"
                )
            with torch.no_grad(), _in_trial(self.experts):
                self.tried[top_k] = self._find_masking(hidden, weights)
        return self.tried[top_k]

    def _find_masking(self, like_hidden: Tensor, like_weights: Tensor) -> slots.Masking:
        """Of a module that we do not know, the first masking with which the shards add up to the whole.

        Every rank gathers the experts and tries the same tokens, which between them use every expert.
        """
        count, top_k = self.per_rank * self.mesh.size(), like_weights.shape[1]
        generator = torch.Generator().manual_seed(0)
        random = partial(torch.rand, generator=generator, device="cpu")
        whole = {name: value.full_tensor() for name, value in self._parameters().items()}
        for name, value in whole.items():
            if value.is_floating_point() and not value.any():  # Weights that start at zero would pass any trial.
                whole[name] = ((random(value.shape) - 0.5) / value.shape[-1] ** 0.5).to(value)
        # Runs of neighbours put several of a token's experts on one rank, and some across two.
        ids = ((torch.arange(count)[:, None] + torch.arange(top_k)) % count).to(like_hidden.device)
        hidden = (2 * random(count, like_hidden.shape[1]) - 1).to(like_hidden)
        weights = (0.5 + random(count, top_k)).to(like_weights)
        expected = self._forward_with(whole, hidden, ids, weights).float()
        # In this order, a masking that may make a module fail comes after those that cannot.
        for masking in (slots.by_weight, slots.by_row, slots.by_id):
            error = expected.clone()
            for start in range(0, count, self.per_rank):
                shards = {name: value[start : start + self.per_rank] for name, value in whole.items()}
                local = (ids >= start) & (ids < start + self.per_rank)
                sent, local_ids = local.any(1), (ids - start).where(local, self.per_rank)
                forward = partial(self._forward_with, shards)
                error[sent] -= masking(forward, self.per_rank, hidden[sent], local_ids[sent], weights[sent])
            if (error.norm(dim=1) <= _TRIAL_TOLERANCE * expected.norm(dim=1)).all():
                return masking
        raise InvalidArguments(
            f"ExpertParallel: the shards of {type(self.experts).__name__} do not add up to the whole; expected a sum "
            "over each token's experts, in which an id only selects from the stacked parameters"
        )


@contextlib.contextmanager
def _in_trial(experts: nn.Module) -> Iterator[None]:
    """Without dropout, and leaving the buffers as they were."""
    modes = {module: module.training for module in experts.modules()}
    buffers = {name: buffer.clone() for name, buffer in experts.named_buffers()}
    experts.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for name, saved in buffers.items():
            experts.get_buffer(name).copy_(saved)
