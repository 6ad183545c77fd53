"""Modules over `grouped_gemm`, `route` and `moe`, with parameters named and stored as transformers' are."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import nullcontext
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import post
from .backends.reference.route import scores_of
from .core.errors import InvalidArguments
from .core.torch_internals import KeepsBufferTypes
from .ops.eltwise import eltwise
from .ops.grouped_gemm import grouped_gemm
from .ops.moe import moe
from .ops.route import route
from .problems.activation import PRESETS, Activation
from .problems.checks import require_groups, whole_number
from .problems.route import describe_rule, scoring_named

__all__ = ["GroupedLinear", "MoE"]


class _Factory(TypedDict):
    """PyTorch's keyword arguments for making tensors."""

    device: torch.device | str | None
    dtype: torch.dtype | None


def _require_counts(least: int, **counts: int) -> None:
    for name, count in counts.items():
        whole_number(count, name, least)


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


class _Router(KeepsBufferTypes, nn.Linear):
    """Gives logits in float32 at least, under autocast too. Rounded to 16 bits, close ones choose other experts.

    It also holds the bias of the choice. That stays in float32, since 16 bits would lose the small steps that tune it.
    """

    e_score_correction_bias: Tensor | None

    def __init__(self, hidden: int, experts: int, biases_choice: bool, factory: _Factory) -> None:
        super().__init__(hidden, experts, bias=False, **factory)
        zeros = torch.zeros(experts, dtype=torch.float32, device=factory["device"]) if biases_choice else None
        self.register_buffer("e_score_correction_bias", zeros)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for buffer in self.buffers():
            nn.init.zeros_(buffer)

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

    `scoring`, `normalize`, `groups`, `top_groups` and `scale` are `route`'s, and `router_bias` adds a buffer for its
    bias. If a lone score is normalized, the router gets the gradient of the score itself.
    `shared_intermediate` is the width of the shared expert, and 0 leaves it out. With `shared_gate`, a learned sigmoid
    weights that expert for each token. `bias` is for the experts alone.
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
        router_bias: bool = False,
        groups: int = 1,
        top_groups: int | None = None,
        scale: float = 1.0,
        shared_gate: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _require_counts(1, hidden=hidden, intermediate=intermediate, experts=experts)
        _require_counts(0, shared_intermediate=shared_intermediate)
        if shared_gate and not shared_intermediate:
            raise InvalidArguments("shared_gate is set, and shared_intermediate is 0; expected a shared expert to gate")
        if not isinstance(activation, Activation):
            activation = PRESETS[_known("activation", activation, PRESETS)]
        rule = describe_rule(experts, top_k, scoring, bool(normalize), groups, top_groups, scale)
        self.top_k, self.scoring, self.normalize, self.scale = rule.top_k, rule.scoring, rule.normalize, rule.scale
        self.groups, self.top_groups = int(groups), None if top_groups is None else int(top_groups)
        factory = _Factory(device=device, dtype=dtype)
        require_groups(int(experts))
        self.gate = _Router(hidden, experts, router_bias, factory)
        self.experts = _Experts(experts, hidden, intermediate, activation, bias, factory)
        shared = _SharedExpert(hidden, shared_intermediate, activation, bias, factory) if shared_intermediate else None
        # transformers' blocks name it in the singular where it has a gate, as Qwen's does.
        self.shared_expert = shared if shared_gate else None
        self.shared_experts = None if shared_gate else shared
        self.shared_expert_gate = nn.Linear(hidden, 1, bias=False, **factory) if shared_gate else None

    def forward(
        self, x: Tensor, return_aux_loss: bool = False, *, mask: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`x` is [..., hidden]. The auxiliary loss balances the load: it is `top_k` when the load is even.

        `mask` is [...], and true for real tokens. The loss counts only those, and the result does not depend on it.
        """
        if not isinstance(x, Tensor):
            raise InvalidArguments(f"x is a {type(x).__name__}; expected a tensor")
        if x.shape[-1:] != (self.gate.in_features,):
            raise InvalidArguments(f"x has shape {list(x.shape)}; expected [..., {self.gate.in_features}]")
        if mask is not None:
            _require_mask(mask, x)
        tokens = x.reshape(-1, x.shape[-1])
        logits = self.gate(tokens)
        ids, weights = self._route(logits)
        result = self.experts(tokens, ids, weights)
        if self.shared_experts is not None:
            result = result + self.shared_experts(tokens)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            result = result + self.shared_expert_gate(tokens).sigmoid() * self.shared_expert(tokens)
        result = result.view(x.shape)
        return (result, _balancing_loss(logits, ids, self.scoring, mask)) if return_aux_loss else result

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        is_lone = self.normalize and self.top_k == 1
        ids, weights = route(
            logits,
            self.top_k,
            scoring=self.scoring,
            normalize=self.normalize and not is_lone,
            bias=self.gate.e_score_correction_bias,
            groups=self.groups,
            top_groups=self.top_groups,
            scale=1.0 if is_lone else self.scale,
        )
        return ids, _straight_through(weights) * self.scale if is_lone else weights

    def extra_repr(self) -> str:
        names = "top_k", "scoring", "normalize", "groups", "top_groups", "scale"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _known(argument: str, name: object, names: Collection[str]) -> str:
    if (key := name.strip().lower() if isinstance(name, str) else "") not in names:
        raise InvalidArguments(f"{argument} is {name!r}; expected one of {', '.join(names)}")
    return key


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)  # Sigmoids can all be zero.


def _straight_through(scores: Tensor) -> Tensor:
    """A lone score normalizes to 1, whose gradient is zero. This has that value and the gradient of the score."""
    return _normalized(scores.detach()) + (scores - scores.detach())


def _require_mask(mask: Tensor, x: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise InvalidArguments(f"mask is a {type(mask).__name__}; expected a tensor")
    if mask.is_floating_point() or mask.is_complex():  # An additive mask is zero for real tokens.
        raise InvalidArguments(f"mask has type {mask.dtype}; expected bool or integers, true for real tokens")
    if mask.shape != x.shape[:-1]:
        raise InvalidArguments(f"mask has shape {list(mask.shape)}; expected one for each token, {list(x.shape[:-1])}")
    if mask.device != x.device:
        raise InvalidArguments(f"mask is on {mask.device}; expected {x.device}, like x")


def _balancing_loss(logits: Tensor, ids: Tensor, scoring: str, mask: Tensor | None) -> Tensor:
    """Switch Transformer's: experts * sum over them of (fraction of tokens sent there) * (mean probability)."""
    is_real = torch.ones_like(ids[:, :1], dtype=torch.bool) if mask is None else mask.reshape(-1, 1).bool()
    scores = scores_of(logits.where(is_real, 0), scoring_named(scoring))  # Padding may hold NaN.
    shares = is_real.to(scores.dtype) / is_real.sum().clamp(min=1)
    probabilities = (_normalized(scores) * shares).sum(0)
    fractions = (torch.zeros_like(scores).scatter(1, ids, 1) * shares).sum(0)
    return logits.shape[1] * (fractions * probabilities).sum()
