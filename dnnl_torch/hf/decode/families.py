"""The families that have a fused step, and how each departs from the common decoder layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..gates import Experts


class Routing(NamedTuple):
    """The arguments of `route`."""

    top_k: int
    scoring: str = "softmax"
    normalize: bool = True
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int | None = None
    scale: float = 1.0


class Part(Experts):
    """For type checking: the attributes that the families' modules have between them."""

    config: PreTrainedConfig
    weight: Tensor
    layers: Sequence[Part]
    embedding_multiplier: float
    residual_multiplier: float
    variance_epsilon: float
    act_fn: Callable[[Tensor], Tensor]

    head_dim: int
    scaling: float
    sinks: Tensor

    top_k: int
    norm_topk_prob: bool
    e_score_correction_bias: Tensor
    num_group: int
    topk_group: int
    routed_scaling_factor: float


def _always_normalized(router: Part) -> Routing:
    """A softmax over the chosen logits alone comes to the same."""
    return Routing(router.top_k)


def _normalized_if_set(router: Part) -> Routing:
    return Routing(router.top_k, normalize=bool(router.norm_topk_prob))


def _in_groups(router: Part) -> Routing:
    return Routing(
        router.top_k,
        scoring="sigmoid",
        normalize=bool(router.norm_topk_prob),
        bias=router.e_score_correction_bias.detach(),
        groups=router.num_group,
        top_groups=router.topk_group,
        scale=router.routed_scaling_factor,
    )


def _no_window(config: PreTrainedConfig, layer: int) -> None:
    return None


def _one_window(config: PreTrainedConfig, layer: int) -> int | None:
    return config.sliding_window


def _window_by_type(config: PreTrainedConfig, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


class Family(NamedTuple):
    prefix: str  # Of its classes' names.
    routing: Callable[[Part], Routing]
    window: Callable[[PreTrainedConfig, int], int | None] = _no_window
    block: str = "mlp"  # The layer's attribute that holds the experts and their router, or a dense MLP.
    block_class: str = "SparseMoeBlock"
    router: str = "gate"
    router_class: str = "TopKRouter"
    has_f32_router: bool = False
    shared: str | None = None  # The block's attribute for an expert that takes every token, and for the gate on it.
    shared_gate: str | None = None
    has_qk_norm: Callable[[nn.Module], bool] = lambda attention: False
    has_sinks: bool = False
    has_half_tables: bool = False  # Whether cos and sin have one entry for each pair of channels.
    clips_qkv: bool = False
    has_multipliers: bool = False  # On the embedding, on what is added to the residual, and on the logits.


FAMILIES = {
    "qwen3_moe": Family("Qwen3Moe", _normalized_if_set, _one_window, has_qk_norm=lambda attention: True),
    "qwen2_moe": Family(
        "Qwen2Moe", _normalized_if_set, _window_by_type, shared="shared_expert", shared_gate="shared_expert_gate"
    ),
    "mixtral": Family("Mixtral", _always_normalized, _one_window),
    "olmoe": Family("Olmoe", _normalized_if_set, has_qk_norm=lambda attention: True, clips_qkv=True),
    "granitemoe": Family(
        "GraniteMoe",
        _always_normalized,
        block="block_sparse_moe",
        block_class="MoE",
        router="router",
        has_multipliers=True,
    ),
    "glm4_moe": Family(
        "Glm4Moe",
        _in_groups,
        block_class="MoE",
        router_class="TopkRouter",
        has_f32_router=True,
        shared="shared_experts",
        has_qk_norm=lambda attention: bool(attention.use_qk_norm),
    ),
    "gpt_oss": Family(
        "GptOss",
        _always_normalized,
        _window_by_type,
        block_class="MLP",
        router="router",
        has_sinks=True,
        has_half_tables=True,
    ),
}
"""By the name of the family's folder in transformers."""
