"""The forward of transformers' experts modules, on `moe`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import use_experts_implementation

from ..core import faults
from ..core.errors import Unimplemented
from ..ops.grouped_gemm import grouped_gemm
from ..ops.moe import moe
from .gates import apply_gate, recognise

_OPTIONS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
# A later transformers may give experts a new option, and ignoring it would give wrong results.
_NEWER_OPTIONS = [
    (name, parameter.default)
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in (*_OPTIONS, "experts_class", "experts_interface")
]


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    gate_up, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if not module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    biases = None, None
    if module.has_bias:
        biases = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias, module.down_proj_bias
    return run_experts(module, hidden_states, gate_up, down, top_k_index, top_k_weights, *biases)


def run_experts(
    module: Any,
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """`module`'s experts with these weights, which are [G, K, N] and may be Packed."""
    for name, default in _NEWER_OPTIONS:
        if (value := getattr(module, name, default)) != default:
            raise Unimplemented(f"{type(module).__name__} has {name}={value!r}, which this dnnl_torch does not know")
    dtype = hidden.dtype
    if dtype != down.dtype and not torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(down.dtype)  # As transformers' default does.
    layer = _with_norm if vars(module).get("has_post_expert_norm") else _layer
    result = layer(module, hidden, gate_up, down, ids, weights, gate_up_bias, down_bias)
    return result if result.dtype == dtype else result.to(dtype)


def _layer(module: Any, hidden: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> Tensor:
    activation = recognise(module, down.shape[1])
    if activation is None:
        return _unfused(partial(apply_gate, module), hidden, gate_up, down, *rest)
    ids, weights, gate_up_bias, down_bias = rest
    return moe(
        hidden,
        gate_up,
        down,
        ids,
        weights,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        activation=activation,
        interleaved=module.has_gate and not module.is_concatenated,
    )


def _with_norm(
    module: Any, hidden: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, *biases: Tensor | None
) -> Tensor:
    """Each expert's result is normalized before the sum, so every slot passes through the layer as its own token."""
    experts, slots = down.shape[0], ids.reshape(-1, 1)
    rows = hidden[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)
    rows = _layer(module, rows, gate_up, down, slots, weights.new_ones(slots.shape), *biases)
    rows = module._apply_post_expert_norm(rows, slots.flatten().clamp(0, experts - 1))
    return _weighted_sum(rows, weights, (ids >= 0) & (ids < experts))


def _weighted_sum(rows: Tensor, weights: Tensor, used: Tensor) -> Tensor:
    return (rows.reshape(*used.shape, rows.shape[1]) * weights.where(used, 0)[..., None]).sum(1)


def _unfused(
    gate: Callable[[Tensor], Tensor],
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    """Any gate, between two grouped GEMMs. Slots with no expert sort past the last offset, and come out zero."""
    experts, top_k = down.shape[0], ids.shape[1]
    if ids.is_cpu and not torch.compiler.is_compiling() and len(bad := ((ids < -1) | (ids > experts)).nonzero()):
        token, slot = bad[0].tolist()
        raise faults.error(faults.BAD_EXPERT_ID, token * top_k + slot, int(ids[token, slot]))
    used = (ids >= 0) & (ids < experts)
    sorted_ids, slots = ids.where(used, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, torch.arange(experts, device=ids.device), right=True)
    # Indexing a slot rather than a token keeps the backward free of repeated indices, and so repeatable.
    rows = hidden[:, None].expand(-1, top_k, -1)[slots // top_k, slots % top_k]
    rows = grouped_gemm(gate(grouped_gemm(rows, gate_up, offsets, gate_up_bias)), down, offsets, down_bias)
    return _weighted_sum(rows[slots.argsort()], weights, used)
