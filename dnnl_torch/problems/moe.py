"""From moe's arguments to its descriptors, or to the reason why they are malformed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..core.types import F64, FLOATS, S32
from .activation import describe_gate
from .factor import describe_factor, locate
from .grouped_gemm import require_factor, require_indices, require_rank, require_shape, require_tensors
from .products import Moe, MoeBackward, MoeGradients

MAX_SLOTS = 2**30 - 1
"""Tokens times top k. The routing is int32, and a report of a bad id has 30 bits for its position."""


def describe_moe(
    training: bool,
    tf32: bool,
    hidden: Spec,
    gate_up: Spec,
    down: Spec,
    expert_ids: Spec,
    expert_weights: Spec,
    gate_up_bias: Spec | None,
    down_bias: Spec | None,
    *others: Any,
) -> Moe:
    """`others` are the gate's six arguments, each weight's scales and zero points, and the two weights' forms."""
    gate, scaling, (gate_up_form, down_form) = describe_gate(*others[:6]), others[6:10], others[10:]
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    floats = {"hidden": hidden, "expert_weights": expert_weights} | _given(biases)
    scaling_names = ("gate_up_scales", "gate_up_zero_points", "down_scales", "down_zero_points")
    extras = _given(dict(zip(scaling_names, scaling, strict=True)))
    require_tensors(**floats, gate_up=gate_up, down=down, expert_ids=expert_ids, **extras)
    require_indices(expert_ids, "expert_ids")
    gate_up, gate_up_block, gate_up_dynamic = locate(gate_up, gate_up_form, "gate_up")
    down, down_block, down_dynamic = locate(down, down_form, "down")
    unpacked = {"gate_up": None if gate_up_form else gate_up, "down": None if down_form else down}
    for name, spec in (floats | _given(unpacked)).items():
        if spec.type not in (*FLOATS, F64):
            quantized = ", or a Packed" if name in unpacked else ""
            raise InvalidArguments(f"{name} has type {spec.type}; expected f32, bf16, f16 or f64{quantized}")
    _check_shapes(hidden, gate_up, down, expert_ids, expert_weights, gate.gated)
    require_factor(hidden, "hidden", gate_up.shape[0])
    for (name, bias), weights in zip(biases.items(), (gate_up, down), strict=True):
        require_factor(weights, name.removesuffix("_bias"), weights.shape[0])
        if bias is not None:
            require_shape(bias, weights.shape[::2], name, "a row for each expert,")
    return Moe(
        hidden,
        describe_factor("gate_up", gate_up, scaling[0], scaling[1], gate_up_block),
        describe_factor("down", down, scaling[2], scaling[3], down_block),
        expert_ids,
        expert_weights,
        gate,
        Spec.dense(hidden.shape, hidden.type, hidden.device),
        gate_up_bias,
        down_bias,
        gate_up_dynamic if gate_up_dynamic == down_dynamic else None,
        tf32,
        training,
    )


def _given(arguments: dict[str, Spec | None]) -> dict[str, Spec]:
    return {name: spec for name, spec in arguments.items() if spec is not None}


def _check_shapes(hidden: Spec, gate_up: Spec, down: Spec, expert_ids: Spec, expert_weights: Spec, gated: bool) -> None:
    letters = "[G, H, 2I]" if gated else "[G, H, I]"
    require_rank(hidden, (2,), "hidden", "[T, H]")
    require_rank(gate_up, (3,), "gate_up", letters)
    require_rank(down, (3,), "down", "[G, I, H]")
    require_rank(expert_ids, (2,), "expert_ids", "[T, k]")
    (tokens, width), (groups, rows, columns) = hidden.shape, gate_up.shape
    require_shape(gate_up, (groups, width, rows if columns == width != rows else columns), "gate_up", letters)
    if gated and columns % 2:
        raise InvalidArguments(f"gate_up has shape {list(gate_up.shape)}; expected {letters}, with an even last size")
    if not gated and columns and 2 * down.shape[1] == columns and down.shape[2] == width:
        raise InvalidArguments(
            f"gate_up has {columns} columns, twice down's rows, and the activation has no gate; "
            "the gated forms of silu, gelu and relu are swiglu, geglu and reglu"
        )
    require_shape(down, (groups, columns // 2 if gated else columns, width), "down", "[G, I, H]")
    require_shape(expert_ids, (tokens, expert_ids.shape[1]), "expert_ids", "[T, k]")
    require_shape(expert_weights, expert_ids.shape, "expert_weights", "[T, k]")
    if isinstance(slots := expert_ids.numel, int) and slots > MAX_SLOTS:  # A symbolic count is checked when it runs.
        raise InvalidArguments(f"expert_ids has {slots} entries; the limit is {MAX_SLOTS}")


def saved_specs(p: Moe) -> tuple[Spec, Spec]:
    """The pre-activation and the routing."""
    groups, tokens, top_k, _, _ = p.sizes
    return (
        Spec.dense((tokens * top_k, p.gate_up.data.shape[-1]), p.hidden.type, p.device),
        Spec.dense((2 * tokens * top_k + groups,), S32, p.device),
    )


def check_routing(routing: Tensor, slots: int) -> None:
    """Refuse a routing that no forward call could have saved."""
    row_slots, slot_rows, ends = routing.long().tensor_split((slots, 2 * slots))
    steps = ends.diff(prepend=ends.new_zeros(1), append=ends.new_full((1,), slots))
    ordered, rows = row_slots.sort()
    inverse = torch.equal(ordered, torch.arange(slots, device="cpu")) and torch.equal(rows, slot_rows)
    if steps.min() < 0 or not inverse:
        raise InvalidArguments("moe_backward: routing is damaged; expected what the forward call saved")


def describe_moe_backward(
    tf32: bool, grad_dst: Spec, pre_activation: Spec, routing: Spec, needs: Sequence[bool], *forward_arguments: Any
) -> MoeBackward:
    p = describe_moe(True, tf32, *forward_arguments)
    require_tensors(hidden=p.hidden, grad_dst=grad_dst, pre_activation=pre_activation, routing=routing)
    require_shape(grad_dst, p.dst.shape, "grad_dst", "[T, H]")
    if grad_dst.type is not p.dst.type:
        raise InvalidArguments(f"grad_dst has type {grad_dst.type}; expected the result's, {p.dst.type}")
    for name, have, want in zip(("pre_activation", "routing"), (pre_activation, routing), saved_specs(p), strict=True):
        if have.shape != want.shape or have.type is not want.type:
            raise InvalidArguments(f"{name} is {have.type} {list(have.shape)}; expected {want.type} {list(want.shape)}")
    inputs = (p.hidden, p.gate_up.data, p.down.data, p.expert_weights, p.gate_up_bias, p.down_bias)
    if len(needs) != len(inputs):
        raise InvalidArguments(f"needs is {list(needs)}; expected a flag for each of {', '.join(MoeGradients._fields)}")
    for name, need, form in zip(("gate_up", "down"), needs[1:3], forward_arguments[-2:], strict=True):
        if need and form:
            raise InvalidArguments(f"needs asks for the gradient of {name}, and a Packed has none")
    gradients = (_gradient(spec) if spec and need else None for spec, need in zip(inputs, needs, strict=True))
    return MoeBackward(p, grad_dst, MoeGradients(*gradients))


def _gradient(of: Spec) -> Spec:
    """Dense, and with K fastest for weights that lie so."""
    transposed = of.ndim == 3 and of.strides[1] < of.strides[2]
    return Spec.dense(of.shape, of.type, of.device, (0, 2, 1) if transposed else None)
