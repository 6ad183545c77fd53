"""The forward of transformers' experts modules, on `moe`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from transformers.integrations.moe import use_experts_implementation

from ..core import faults
from ..core.errors import Unimplemented
from ..ops.grouped_gemm import grouped_gemm
from ..ops.moe import moe
from ..problems.lora import MAX_RANK
from .gates import Experts, apply_gate, recognise
from .host import link, streaming
from .host.crossing import chosen_crossing, cross
from .host.placement import is_kept
from .internals import apply_post_expert_norm

_OPTIONS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
# A later transformers may give experts a new option, and ignoring it would give wrong results.
_NEWER_OPTIONS = [
    (name, parameter.default)
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in (*_OPTIONS, "experts_class", "experts_interface")
]

_Lora: TypeAlias = tuple[Tensor, Tensor, float] | None


class Factors(NamedTuple):
    """A low-rank adapter, as `moe` takes it."""

    a: Tensor  # [G, K, r]
    b: Tensor  # [G, r, N]
    scale: float


class _Projections(NamedTuple):
    """A module's weights as [G, K, N], which may be Packed, with its biases and this call's adapters."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate_up_lora: Factors | None = None
    down_lora: Factors | None = None


def experts_forward(
    module: Experts,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    gate_up_lora: _Lora = None,
    down_lora: _Lora = None,
) -> Tensor:
    for name, default in _NEWER_OPTIONS:
        if (value := getattr(module, name, default)) != default:
            raise Unimplemented(f"{type(module).__name__} has {name}={value!r}, which this dnnl_torch does not know")
    if is_kept(module) and link.is_remote(hidden_states.device):
        return _from_host(module, hidden_states, top_k_index, top_k_weights, gate_up_lora, down_lora)
    return _run(module, hidden_states, top_k_index, top_k_weights, _projections(module), gate_up_lora, down_lora)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _from_host(module: Experts, hidden: Tensor, ids: Tensor, weights: Tensor, *adapters: _Lora) -> Tensor:
    """The experts compute in their own type on either side, as the GPU's autocast does not reach the host."""

    def on_copies(
        copies: Mapping[str, Tensor], hidden: Tensor, ids: Tensor, weights: Tensor, *adapters: _Lora
    ) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return _run(module, hidden, ids, weights, _projections(module, copies), *adapters)

    crossing = chosen_crossing()
    if crossing is None and streaming.pays(module, ids.numel(), hidden.device):
        return streaming.stream(module, on_copies, [hidden, ids, weights, *adapters])
    operands = _projections(module), *adapters
    return (crossing or cross)(functools.partial(_run, module), [hidden, ids, weights], operands)


def _run(
    module: Experts,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    projections: _Projections,
    gate_up_lora: _Lora,
    down_lora: _Lora,
) -> Tensor:
    hidden = hidden_states
    if hidden.dtype != projections.down.dtype and not torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(projections.down.dtype)  # As transformers' default does.
    if gate_up_lora or down_lora:
        projections = _Projections(*projections[:4], _readable(gate_up_lora, hidden), _readable(down_lora, hidden))
    layer = _with_norm if getattr(module, "has_post_expert_norm", False) else _layer
    result = layer(module, projections, hidden, top_k_index, top_k_weights)
    return result if result.dtype == hidden_states.dtype else result.to(hidden_states.dtype)


def _readable(lora: _Lora, hidden: Tensor) -> Factors | None:
    """`moe` reads factors in f32 or in hidden's type, and PEFT may hold them in any."""
    if lora is None:
        return None
    a, b = [factor if factor.dtype == hidden.dtype else factor.float() for factor in lora[:2]]
    return Factors(a, b, lora[2])


def _projections(module: Experts, copies: Mapping[str, Tensor] | None = None) -> _Projections:
    """`copies` stand in for the module's tensors of the same names."""
    held = module if copies is None else cast(Experts, SimpleNamespace(**copies))
    gate_up = held.gate_up_proj if module.has_gate else held.up_proj
    down = held.down_proj
    if not module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if not module.has_bias:
        return _Projections(gate_up, down)
    gate_up_bias = held.gate_up_proj_bias if module.has_gate else held.up_proj_bias
    return _Projections(gate_up, down, gate_up_bias, held.down_proj_bias)


def _layer(module: Experts, projections: _Projections, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    activation = recognise(module, projections.down.shape[1])
    if activation is None or _is_too_wide(projections.gate_up_lora) or _is_too_wide(projections.down_lora):
        return _unfused(module, projections, hidden, ids, weights)
    return moe(
        hidden,
        projections.gate_up,
        projections.down,
        ids,
        weights,
        gate_up_bias=projections.gate_up_bias,
        down_bias=projections.down_bias,
        activation=activation,
        interleaved=module.has_gate and not module.is_concatenated,
        gate_up_lora=projections.gate_up_lora,
        down_lora=projections.down_lora,
    )


def _is_too_wide(lora: Factors | None) -> bool:
    return lora is not None and lora.a.shape[2] > MAX_RANK


def _with_norm(module: Experts, projections: _Projections, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Each expert's result is normalized before the sum, so every slot passes through the layer as its own token."""
    experts, slots = projections.down.shape[0], ids.reshape(-1, 1)
    rows = hidden[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)
    rows = _layer(module, projections, rows, slots, weights.new_ones(slots.shape))
    rows = apply_post_expert_norm(module, rows, slots.flatten().clamp(0, experts - 1))
    return _weighted_sum(rows, weights, (ids >= 0) & (ids < experts))


def _weighted_sum(rows: Tensor, weights: Tensor, used: Tensor) -> Tensor:
    return (rows.reshape(*used.shape, rows.shape[1]) * weights.where(used, 0)[..., None]).sum(1)


def _unfused(module: Experts, projections: _Projections, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The module's gate between two grouped GEMMs. Slots with no expert sort past the last offset, and give zero."""
    experts, top_k = projections.down.shape[0], ids.shape[1]
    if ids.is_cpu and not torch.compiler.is_compiling() and len(bad := ((ids < -1) | (ids > experts)).nonzero()):
        token, slot = bad[0].tolist()
        raise faults.error(faults.BAD_EXPERT_ID, token * top_k + slot, int(ids[token, slot]))
    used = (ids >= 0) & (ids < experts)
    sorted_ids, slots = ids.where(used, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, torch.arange(experts, device=ids.device), right=True)
    # Indexing a slot rather than a token keeps the backward free of repeated indices, and so repeatable.
    rows = hidden[:, None].expand(-1, top_k, -1)[slots // top_k, slots % top_k]
    rows = _product(rows, projections.gate_up, offsets, projections.gate_up_bias, projections.gate_up_lora)
    rows = _product(apply_gate(module, rows), projections.down, offsets, projections.down_bias, projections.down_lora)
    return _weighted_sum(rows[slots.argsort()], weights, used)


def _product(rows: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor | None, lora: Factors | None) -> Tensor:
    result = grouped_gemm(rows, weights, offsets, bias)
    if lora is None:
        return result
    thin = grouped_gemm(rows, lora.a.to(rows.dtype), offsets) * lora.scale
    return result + grouped_gemm(thin, lora.b.to(thin.dtype), offsets)


def bind_experts(
    module: Experts, dtype: torch.dtype, device: torch.device
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """`experts_forward` without gradients, for tokens of one type and device, while the module stays as it is."""
    projections = _projections(module)
    activation = recognise(module, projections.down.shape[1])
    is_plain = all(getattr(module, name, default) == default for name, default in _NEWER_OPTIONS)
    is_plain &= projections.down.dtype == dtype and not getattr(module, "has_post_expert_norm", False)
    if activation is None or not is_plain or (is_kept(module) and link.is_remote(device)):
        return functools.partial(experts_forward, module)
    gate_up, down, gate_up_bias, down_bias, *_ = projections
    interleaved = module.has_gate and not module.is_concatenated

    def layer(hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return moe(
            hidden,
            gate_up,
            down,
            ids,
            weights,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            activation=activation,
            interleaved=interleaved,
        )

    return layer
