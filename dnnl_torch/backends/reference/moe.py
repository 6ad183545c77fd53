"""The expert layer and its gradients, an expert at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...core import faults
from ...core.dispatch import Implementation, Program
from ...problems.activation import Gate
from ...problems.lora import Lora
from ...problems.moe import Moe, MoeBackward, MoeBackwardCall, MoeCall, MoeGradients, MoeSaved
from .algorithms import DERIVATIVE
from .algorithms import FORWARD as ALGORITHMS
from .grouped_gemm import requantize, values_of


def forward(
    p: Moe, dst: Tensor, call: MoeCall[Tensor], saved: MoeSaved[Tensor] | None, narrowest: torch.dtype = torch.float32
) -> None:
    hidden, expert_ids, expert_weights = call.hidden, call.expert_ids, call.expert_weights
    groups, tokens, top_k, width, _ = p.sizes
    dtype = torch.promote_types(hidden.dtype, narrowest)
    routing = _route(expert_ids.flatten(), groups)
    outputs = hidden.new_zeros(tokens * top_k, width, dtype=dtype)
    if saved:
        saved.pre_activation.zero_()
        saved.routing.copy_(routing)
    for expert, rows, slots in _experts(routing, groups):
        x = hidden[slots // top_k].to(dtype)
        product = requantize(x, p.gate_up_dynamic) @ values_of(p.gate_up, call.gate_up, dtype, expert)
        pre_activation = _biased(
            _adapted(product, x, call.gate_up_lora, expert, hidden.dtype), call.gate_up_bias, expert
        )
        if saved:
            saved.pre_activation[rows] = pre_activation.to(hidden.dtype)
        active = _activate(pre_activation, p.gate).to(hidden.dtype).to(dtype)
        product = requantize(active, p.down_dynamic) @ values_of(p.down, call.down, dtype, expert)
        y = _biased(_adapted(product, active, call.down_lora, expert, hidden.dtype), call.down_bias, expert)
        outputs[slots] = expert_weights.flatten()[slots, None].to(dtype) * y
    dst.copy_(outputs.view(tokens, top_k, width).sum(dim=1))


def backward(
    problem: MoeBackward,
    gradients: MoeGradients[Tensor],
    given: MoeBackwardCall[Tensor],
    narrowest: torch.dtype = torch.float32,
) -> None:
    p, call, grad_dst, (pre_activations, routing) = problem.forward, given.forward, given.grad, given.saved
    hidden, expert_weights, down_bias = call.hidden, call.expert_weights, call.down_bias
    groups, tokens, top_k, width, _ = p.sizes
    dtype = torch.promote_types(hidden.dtype, narrowest)
    d_hidden, d_gate_up, d_down, d_expert_weights, d_gate_up_bias, d_down_bias, *d_factors = (
        None if gradient is None else gradient.zero_() for gradient in gradients
    )
    d_inputs = hidden.new_zeros(tokens * top_k, width, dtype=dtype)
    for expert, rows, slots in _experts(routing, groups):
        token, choice = slots // top_k, slots % top_k
        pre_activation = pre_activations[rows].to(dtype)
        active = _activate(pre_activation, p.gate).to(hidden.dtype).to(dtype)
        dy, routing_weight = grad_dst[token].to(dtype), expert_weights[token, choice, None].to(dtype)
        d_active = dy @ values_of(p.down, call.down, dtype, expert).mT
        d_active = _adapted(d_active, dy, _transposed(call.down_lora), expert, dtype)
        d_pre_activation = _activation_gradient(routing_weight * d_active, pre_activation, p.gate)
        if d_hidden is not None:
            d_x = d_pre_activation @ values_of(p.gate_up, call.gate_up, dtype, expert).mT
            d_inputs[slots] = _adapted(d_x, d_pre_activation, _transposed(call.gate_up_lora), expert, dtype)
        if d_gate_up is not None:
            d_gate_up[expert] = hidden[token].to(dtype).mT @ d_pre_activation
        if d_down is not None:
            d_down[expert] = active.mT @ (routing_weight * dy)
        if d_expert_weights is not None:
            from_bias = 0 if down_bias is None else dy @ down_bias[expert].to(dtype)
            d_expert_weights[token, choice] = ((d_active * active).sum(dim=1) + from_bias).to(d_expert_weights.dtype)
        if d_gate_up_bias is not None:
            d_gate_up_bias[expert] = d_pre_activation.sum(dim=0)
        if d_down_bias is not None:
            d_down_bias[expert] = (routing_weight * dy).sum(dim=0)
        _factor_gradients(d_factors[:2], hidden[token], d_pre_activation, call.gate_up_lora, expert)
        _factor_gradients(d_factors[2:], active.to(hidden.dtype), routing_weight * dy, call.down_lora, expert)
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


def _thin_rows(x: Tensor, a: Tensor, scale: float, rounded_to: torch.dtype) -> Tensor:
    return (scale * (x @ a.to(x.dtype))).to(rounded_to).to(x.dtype)


def _adapted(product: Tensor, x: Tensor, lora: Lora[Tensor], expert: int, rounded_to: torch.dtype) -> Tensor:
    if lora.a is None or lora.b is None:
        return product
    return product + _thin_rows(x, lora.a[expert], lora.scale, rounded_to) @ lora.b[expert].to(x.dtype)


def _transposed(lora: Lora[Tensor]) -> Lora[Tensor]:
    """The adapter of the transposed weights."""
    return lora if lora.a is None or lora.b is None else Lora(lora.b.mT, lora.a.mT, lora.scale)


def _factor_gradients(to: Sequence[Tensor | None], x: Tensor, grad: Tensor, lora: Lora[Tensor], expert: int) -> None:
    """Writes one expert's part of A's and B's. `x` is in hidden's type, and `grad` is that of the adapted product."""
    d_a, d_b = to
    if d_a is not None and lora.b is not None:
        d_a[expert] = x.to(grad.dtype).mT @ _thin_rows(grad, lora.b[expert].mT, lora.scale, grad.dtype)
    if d_b is not None and lora.a is not None:
        d_b[expert] = _thin_rows(x.to(grad.dtype), lora.a[expert], lora.scale, x.dtype).mT @ grad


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


FORWARD = (Implementation[Moe]("ref:any", lambda p: (), lambda p: Program(functools.partial(forward, p))),)
BACKWARD = (Implementation[MoeBackward]("ref:any", lambda p: (), lambda p: Program(functools.partial(backward, p))),)
