"""The expert layer and its gradients, an expert at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...core import faults
from ...core.dispatch import Implementation
from ...problems.products import Gate, Moe, MoeBackward
from .algorithms import DERIVATIVE
from .algorithms import FORWARD as ALGORITHMS
from .grouped_gemm import Stored, dequantize, requantize


def forward(
    p: Moe,
    dst: Tensor,
    saved: tuple[Tensor, Tensor] | None,
    hidden: Tensor,
    gate_up: Stored,
    down: Stored,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    narrowest: torch.dtype = torch.float32,
) -> None:
    groups, tokens, top_k, width, _ = p.sizes
    dtype = torch.promote_types(hidden.dtype, narrowest)
    routing = _route(expert_ids.flatten(), groups)
    outputs = hidden.new_zeros(tokens * top_k, width, dtype=dtype)
    if saved:
        saved[0].zero_()
        saved[1].copy_(routing)
    for expert, rows, slots in _experts(routing, groups):
        x = requantize(hidden[slots // top_k].to(dtype), p.dynamic)
        pre_activation = _biased(x @ dequantize(p.gate_up, gate_up, dtype, expert), gate_up_bias, expert)
        if saved:
            saved[0][rows] = pre_activation.to(hidden.dtype)
        active = requantize(_activate(pre_activation, p.gate).to(hidden.dtype).to(dtype), p.dynamic)
        y = _biased(active @ dequantize(p.down, down, dtype, expert), down_bias, expert)
        outputs[slots] = expert_weights.flatten()[slots, None].to(dtype) * y
    dst.copy_(outputs.view(tokens, top_k, width).sum(dim=1))


def backward(
    problem: MoeBackward,
    gradients: Sequence[Tensor | None],
    grad_dst: Tensor,
    saved: tuple[Tensor, Tensor],
    hidden: Tensor,
    gate_up: Stored,
    down: Stored,
    expert_weights: Tensor,
    down_bias: Tensor | None,
    narrowest: torch.dtype = torch.float32,
) -> None:
    p, (pre_activations, routing) = problem.forward, saved
    groups, tokens, top_k, width, _ = p.sizes
    dtype = torch.promote_types(hidden.dtype, narrowest)
    d_hidden, d_gate_up, d_down, d_expert_weights, d_gate_up_bias, d_down_bias = (
        None if gradient is None else gradient.zero_() for gradient in gradients
    )
    d_inputs = hidden.new_zeros(tokens * top_k, width, dtype=dtype)
    for expert, rows, slots in _experts(routing, groups):
        token, choice = slots // top_k, slots % top_k
        pre_activation = pre_activations[rows].to(dtype)
        active = _activate(pre_activation, p.gate).to(hidden.dtype).to(dtype)
        dy, share = grad_dst[token].to(dtype), expert_weights[token, choice, None].to(dtype)
        d_active = dy @ dequantize(p.down, down, dtype, expert).mT
        d_pre_activation = _activation_gradient(share * d_active, pre_activation, p.gate)
        if d_hidden is not None:
            d_inputs[slots] = d_pre_activation @ dequantize(p.gate_up, gate_up, dtype, expert).mT
        if d_gate_up is not None:
            d_gate_up[expert] = hidden[token].to(dtype).mT @ d_pre_activation
        if d_down is not None:
            d_down[expert] = active.mT @ (share * dy)
        if d_expert_weights is not None:
            from_bias = 0 if down_bias is None else dy @ down_bias[expert].to(dtype)
            d_expert_weights[token, choice] = ((d_active * active).sum(dim=1) + from_bias).to(d_expert_weights.dtype)
        if d_gate_up_bias is not None:
            d_gate_up_bias[expert] = d_pre_activation.sum(dim=0)
        if d_down_bias is not None:
            d_down_bias[expert] = (share * dy).sum(dim=0)
    if d_hidden is not None:
        d_hidden.copy_(d_inputs.view(tokens, top_k, width).sum(dim=1))


def _route(ids: Tensor, groups: int) -> Tensor:
    """Each row's slot, then each slot's row, then each expert's end row."""
    if bad := ((ids < -1) | (ids > groups)).nonzero()[:1].tolist():
        raise faults.error(faults.BAD_EXPERT_ID, bad[0][0], int(ids[bad[0][0]]))
    experts = torch.where(ids < 0, groups, ids)
    slots = experts.argsort(stable=True)
    return torch.cat((slots, slots.argsort(), experts.bincount(minlength=groups)[:groups].cumsum(0)))


def _experts(routing: Tensor, groups: int) -> Iterator[tuple[int, slice, Tensor]]:
    """Each expert that has work, its rows, and their slots."""
    ends = routing[-groups:].tolist()
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start < end:
            yield expert, slice(start, end), routing[start:end].long()


def _biased(product: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    return product if bias is None else product + bias[expert].to(product.dtype)


def _split(pre_activation: Tensor, gate: Gate) -> Sequence[Tensor]:
    """The gate's columns and the up projection's."""
    return (pre_activation[:, 0::2], pre_activation[:, 1::2]) if gate.interleaved else pre_activation.tensor_split(2, 1)


def _activate(pre_activation: Tensor, gate: Gate) -> Tensor:
    alg = ALGORITHMS[gate.alg]
    if not gate.gated:
        return alg(pre_activation, gate.alpha, gate.beta) ** (2 if gate.squared else 1)
    g, up = _split(pre_activation, gate)
    return alg(g.clamp(max=gate.limit), gate.alpha, gate.beta) * (up.clamp(-gate.limit, gate.limit) + gate.up_offset)


def _activation_gradient(grad: Tensor, pre_activation: Tensor, gate: Gate) -> Tensor:
    """A value exactly at the limit still has a gradient."""
    alg, derivative = ALGORITHMS[gate.alg], DERIVATIVE[gate.alg]
    if not gate.gated:
        outer = 2 * alg(pre_activation, gate.alpha, gate.beta) if gate.squared else 1
        return grad * outer * derivative(pre_activation, gate.alpha, gate.beta)
    result = torch.empty_like(pre_activation)
    (g, up), (d_g, d_up) = _split(pre_activation, gate), _split(result, gate)
    held_g, held_up = g.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit) + gate.up_offset
    d_g.copy_(torch.where(g > gate.limit, 0, grad * held_up * derivative(held_g, gate.alpha, gate.beta)))
    d_up.copy_(torch.where(up.abs() > gate.limit, 0, grad * alg(held_g, gate.alpha, gate.beta)))
    return result


FORWARD = (Implementation[Moe]("ref:any", lambda p: (), lambda p: functools.partial(forward, p)),)
BACKWARD = (Implementation[MoeBackward]("ref:any", lambda p: (), lambda p: functools.partial(backward, p)),)
