"""Tokens go once to each rank that holds one of their experts, and partial sums come back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from ..core.errors import InvalidArguments

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Routes:
    """Who sends what to whom in one call. `spread` and `collect` are each other's adjoint."""

    group: dist.ProcessGroup
    tokens: int
    sent_tokens: Tensor  # In order of destination.
    sent: list[int]
    received: list[int]

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=self.group)
        return result

    def spread(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows[self.sent_tokens], self.sent, self.received)

    def collect(self, rows: Tensor) -> Tensor:
        parts = self._all_to_all(rows, self.received, self.sent).split(self.sent)
        total = rows.new_zeros(self.tokens, rows.shape[1], dtype=torch.promote_types(rows.dtype, torch.float32))
        # A rank at a time: no token repeats within one, so the order of each sum is fixed.
        for tokens, part in zip(self.sent_tokens.split(self.sent), parts, strict=True):
            total.index_add_(0, tokens, part.to(total.dtype))
        return total.to(rows.dtype)


class _Context(FunctionCtx):
    adjoint: Callable[[Tensor], Tensor]


class _Move(torch.autograd.Function):
    """One node for all its tensors, so that every rank runs the backward collectives in the same order."""

    @staticmethod
    def forward(
        ctx: _Context, move: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], *rows: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.adjoint = adjoint
        return tuple(map(move, rows))

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(ctx.adjoint, grads)


def _malformed(hidden: Tensor, ids: Tensor, weights: Tensor) -> str:
    if hidden.ndim != 2 or ids.ndim != 2 or len(ids) != len(hidden) or weights.shape != ids.shape:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (hidden, ids, weights))
        return f"hidden, expert_ids and expert_weights have shapes {shapes}; expected [T, H], [T, k], [T, k]"
    if hidden.dtype not in _FLOATS or weights.dtype not in _FLOATS or ids.dtype not in (torch.int32, torch.int64):
        types = ", ".join(str(tensor.dtype) for tensor in (hidden, ids, weights))
        return f"hidden, expert_ids and expert_weights are {types}; expected floats, int32 or int64, and floats"
    return ""


def _plan(hidden: Tensor, ids: Tensor, weights: Tensor, per_rank: int, group: dist.ProcessGroup) -> tuple[Routes, bool]:
    """The routes, and whether any rank wants its inputs' gradients. What is wrong on one rank raises on all."""
    ranks, device = group.size(), hidden.device
    fault = _malformed(hidden, ids, weights)
    if not fault and len(bad := ((ids < -1) | (ids > ranks * per_rank)).nonzero()):
        position = bad[0].tolist()
        fault = f"expert_ids{position} is {int(ids[tuple(position)])}; expected -1 to {ranks * per_rank}"
    if fault:  # The others still wait for this rank's header.
        hidden = weights = torch.empty(0, 0, device=device)
        ids = hidden.long()
    wanted = (ids // per_rank == torch.arange(ranks, device=device)[:, None, None]).any(-1)
    autocast = torch.is_autocast_enabled(device.type)
    facts: dict[str, int | torch.dtype] = {
        "the hidden size": hidden.shape[1],
        "top_k": ids.shape[1],
        "hidden's dtype": hidden.dtype,
        "expert_weights' dtype": weights.dtype,
        "torch.is_grad_enabled()": torch.is_grad_enabled(),
        "torch.is_autocast_enabled()": autocast,
        "autocast's dtype": torch.get_autocast_dtype(device.type) if autocast else hidden.dtype,
    }
    codes = [_FLOATS.index(fact) if isinstance(fact, torch.dtype) else fact for fact in facts.values()]
    header = torch.tensor([0, bool(fault), hidden.requires_grad or weights.requires_grad, *codes], device=device)
    headers = header.repeat(2, ranks, 1)
    headers[0, :, 0] = wanted.sum(1)
    dist.all_to_all_single(headers[1], headers[0], group=group)
    (sent, *_), (received, faults, gradients, *columns) = headers.mT.tolist()

    if any(faults):
        raise InvalidArguments(f"ExpertParallel: {fault or f'rank {faults.index(1)} was given bad arguments'}")
    for (name, fact), column in zip(facts.items(), columns, strict=True):
        if len(set(column)) > 1:
            values = [_FLOATS[code] if isinstance(fact, torch.dtype) else type(fact)(code) for code in column]
            raise InvalidArguments(f"ExpertParallel: {name} is {values}, rank by rank; expected the same on all")
    return Routes(group, len(hidden), wanted.nonzero()[:, 1], sent, received), any(gradients)


def exchange(
    experts: Callable[..., Tensor],
    per_rank: int,
    group: dist.ProcessGroup,
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    """Run a layer of which `experts` is this rank's `per_rank` consecutive experts.

    They get ids that count from the rank's first expert, with `per_rank` in the slots that are not theirs.
    """
    routes, differentiated = _plan(hidden, ids, weights, per_rank, group)
    if differentiated and not (hidden.requires_grad or weights.requires_grad):
        hidden = hidden.detach().requires_grad_()  # This rank must still send the others their gradients.
    hidden, weights = _Move.apply(routes.spread, routes.collect, hidden, weights)
    ids = routes.spread(ids.int()).long() - group.rank() * per_rank
    partial_sums = experts(hidden, ids.where((ids >= 0) & (ids < per_rank), per_rank), weights)
    result: Tensor = _Move.apply(routes.collect, routes.spread, partial_sums)[0]
    return result
