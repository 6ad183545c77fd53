"""The forward of transformers' experts modules, on `moe`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core import faults
from ..primitives.grouped_gemm import grouped_gemm
from ..primitives.moe import moe
from .gates import apply_gate, recognise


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
    """`module`'s gate between these weights, which are [G, K, N] and may be Packed."""
    dtype = hidden.dtype
    if dtype != down.dtype and not torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(down.dtype)  # As transformers' default does.
    activation = recognise(module, down.shape[1])
    if activation is None:
        result = _unfused(partial(apply_gate, module), hidden, gate_up, down, ids, weights, gate_up_bias, down_bias)
    else:
        result = moe(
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
    return result if result.dtype == dtype else result.to(dtype)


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
    experts, (tokens, top_k) = down.shape[0], ids.shape
    if ids.is_cpu and not torch.compiler.is_compiling() and len(bad := ((ids < -1) | (ids > experts)).nonzero()):
        token, slot = bad[0].tolist()
        raise faults.error(faults.BAD_EXPERT_ID, token * top_k + slot, int(ids[token, slot]))
    used = (ids >= 0) & (ids < experts)
    sorted_ids, slots = ids.where(used, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, torch.arange(experts, device=ids.device), right=True)
    # Indexing a slot rather than a token keeps the backward free of repeated indices, and so repeatable.
    rows = hidden[:, None].expand(-1, top_k, -1)[slots // top_k, slots % top_k]
    rows = grouped_gemm(gate(grouped_gemm(rows, gate_up, offsets, gate_up_bias)), down, offsets, down_bias)
    return (rows[slots.argsort()].unflatten(0, (tokens, top_k)) * weights.where(used, 0)[..., None]).sum(1)
