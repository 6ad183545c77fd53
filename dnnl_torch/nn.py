"""Modules over `grouped_gemm` and `moe`, with parameters named and stored as transformers' are."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import post
from .core.errors import InvalidArguments
from .ops.eltwise import eltwise
from .ops.grouped_gemm import grouped_gemm
from .ops.moe import moe
from .problems.activation import PRESETS, Activation
from .problems.checks import require_groups

__all__ = ["GroupedLinear", "MoE"]

_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {"softmax": lambda x: x.softmax(-1), "sigmoid": torch.sigmoid}


class _Factory(TypedDict):
    """PyTorch's keyword arguments for making tensors."""

    device: torch.device | str | None
    dtype: torch.dtype | None


def _require_counts(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < least:
            raise InvalidArguments(f"{name} is {count!r}; expected an integer, {least} or more")


def _stacked(
    groups: int, rows: int, columns: int, bias: bool, factory: _Factory
) -> tuple[nn.Parameter, nn.Parameter | None]:
    """A weight and an optional bias."""
    weight = nn.Parameter(torch.empty(groups, rows, columns, **factory))
    return weight, nn.Parameter(torch.empty(groups, rows, **factory)) if bias else None


def _reset(weight: Tensor, bias: Tensor | None) -> None:
    """Each group as nn.Linear would."""
    bound = weight.shape[-1] ** -0.5
    nn.init.uniform_(weight, -bound, bound)
    if bias is not None:
        nn.init.uniform_(bias, -bound, bound)


class GroupedLinear(nn.Module):
    """`groups` linear layers, each applied to its own run of rows. `weight` is [groups, out_features, in_features]."""

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _require_counts(1, groups=groups, in_features=in_features, out_features=out_features)
        require_groups(int(groups))
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.weight, self.bias = _stacked(groups, out_features, in_features, bias, _Factory(device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset(self.weight, self.bias)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """`x` is [rows, in_features], sorted by group, and `offsets` holds each group's end row."""
        return grouped_gemm(x, self.weight.mT, offsets, self.bias)

    def extra_repr(self) -> str:
        sizes = f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class _Router(nn.Linear):
    """Gives logits in float32 at least, under autocast too. Rounded to 16 bits, close ones choose other experts."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        bias = None if self.bias is None else self.bias.to(dtype)
        with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
            return functional.linear(x.to(dtype), self.weight.to(dtype), bias)


class _Experts(nn.Module):
    """The routed experts alone, which is what ExpertParallel shards."""

    def __init__(
        self, count: int, hidden: int, intermediate: int, activation: Activation, bias: bool, factory: _Factory
    ) -> None:
        super().__init__()
        self.num_experts, self.activation = count, activation
        self._up = "gate_up_proj" if activation.gated else "up_proj"
        up, up_bias = _stacked(count, 2 * intermediate if activation.gated else intermediate, hidden, bias, factory)
        self.register_parameter(self._up, up)
        self.register_parameter(f"{self._up}_bias", up_bias)
        self.down_proj, self.down_proj_bias = _stacked(count, hidden, intermediate, bias, factory)
        self.reset_parameters()

    def _up_parameters(self) -> tuple[Tensor, Tensor | None]:
        return getattr(self, self._up), getattr(self, f"{self._up}_bias")

    def reset_parameters(self) -> None:
        _reset(*self._up_parameters())
        _reset(self.down_proj, self.down_proj_bias)

    def forward(self, hidden: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        up, up_bias = self._up_parameters()
        operands = hidden, up.mT, self.down_proj.mT, expert_ids, expert_weights
        return moe(*operands, gate_up_bias=up_bias, down_bias=self.down_proj_bias, activation=self.activation)

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.down_proj.shape
        return f"{experts=}, {hidden=}, {intermediate=}, {self.activation}"


class _SharedExpert(nn.Module):
    def __init__(self, hidden: int, intermediate: int, activation: Activation, bias: bool, factory: _Factory) -> None:
        super().__init__()
        self.activation = activation
        if activation.gated:
            self.gate_proj = nn.Linear(hidden, intermediate, bias, **factory)
        self.up_proj = nn.Linear(hidden, intermediate, bias, **factory)
        self.down_proj = nn.Linear(intermediate, hidden, bias, **factory)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.activation, self.up_proj(hidden)
        x, alg, chain = up, gate.alg, []
        if gate.gated:
            x = self.gate_proj(hidden)
            if gate.limit is not None:
                x, up = x.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
            chain = [post.binary("mul", up + gate.up_offset if gate.up_offset else up)]
        elif alg.strip().lower() == "relu2":
            alg, chain = "relu", [post.eltwise("square")]
        result: Tensor = self.down_proj(eltwise(x, alg, gate.alpha, post_ops=chain))
        return result


class MoE(nn.Module):
    """A router, `experts` MLPs of which each token uses `top_k`, and optionally one more that every token uses.

    `scoring` is "softmax" or "sigmoid". With `normalize`, a token's chosen scores are scaled to sum to one;
    if `top_k` is 1, the router gets the gradient of the score itself.
    `shared_intermediate` is the width of the shared expert, and 0 leaves it out. The router never has a bias.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        *,
        activation: str | Activation = "swiglu",
        scoring: str = "softmax",
        normalize: bool = True,
        shared_intermediate: int = 0,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _require_counts(1, hidden=hidden, intermediate=intermediate, experts=experts, top_k=top_k)
        _require_counts(0, shared_intermediate=shared_intermediate)
        if top_k > experts:
            raise InvalidArguments(f"top_k is {top_k}; expected at most the number of experts, {experts}")
        if not isinstance(activation, Activation):
            activation = PRESETS[_known("activation", activation, PRESETS)]
        self.top_k, self.scoring, self.normalize = int(top_k), _known("scoring", scoring, _SCORINGS), normalize
        factory = _Factory(device=device, dtype=dtype)
        require_groups(int(experts))
        self.gate = _Router(hidden, experts, bias=False, **factory)
        self.experts = _Experts(experts, hidden, intermediate, activation, bias, factory)
        self.shared_experts = (
            _SharedExpert(hidden, shared_intermediate, activation, bias, factory) if shared_intermediate else None
        )

    def forward(self, x: Tensor, return_aux_loss: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """`x` is [..., hidden]. The auxiliary loss balances the load: it is `top_k` when the load is even."""
        if not isinstance(x, Tensor):
            raise InvalidArguments(f"x is a {type(x).__name__}; expected a tensor")
        if x.shape[-1:] != (self.gate.in_features,):
            raise InvalidArguments(f"x has shape {list(x.shape)}; expected [..., {self.gate.in_features}]")
        tokens = x.reshape(-1, x.shape[-1])
        logits = self.gate(tokens)
        scores = _SCORINGS[self.scoring](logits.to(torch.promote_types(logits.dtype, torch.float32)))
        weights, ids = scores.topk(self.top_k)
        if self.normalize:
            weights = _straight_through(weights) if self.top_k == 1 else _normalized(weights)
        result = self.experts(tokens, ids, weights)
        if self.shared_experts is not None:
            result = result + self.shared_experts(tokens)
        result = result.view(x.shape)
        return (result, _balancing_loss(scores, ids)) if return_aux_loss else result

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, scoring={self.scoring!r}, normalize={self.normalize}"


def _known(argument: str, name: object, names: Collection[str]) -> str:
    if (key := name.strip().lower() if isinstance(name, str) else "") not in names:
        raise InvalidArguments(f"{argument} is {name!r}; expected one of {', '.join(names)}")
    return key


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)  # Sigmoids can all be zero.


def _straight_through(scores: Tensor) -> Tensor:
    """A lone score normalizes to 1, whose gradient is zero. This has that value and the gradient of the score."""
    return _normalized(scores.detach()) + (scores - scores.detach())


def _balancing_loss(scores: Tensor, ids: Tensor) -> Tensor:
    """Switch Transformer's: experts * sum over them of (fraction of tokens sent there) * (mean probability)."""
    tokens, experts = scores.shape
    probabilities = _normalized(scores).sum(0)
    counts = torch.zeros_like(scores).scatter(1, ids, 1).sum(0)
    return experts * (counts * probabilities).sum() / max(tokens, 1) ** 2
