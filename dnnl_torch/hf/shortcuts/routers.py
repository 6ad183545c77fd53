"""transformers' routers, on `route`. Each computes its logits as the original does, and gives the same types."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...ops.matmul import matmul
from ...ops.route import route
from .guards import is_ordinary


class Router(nn.Module):
    """For type checking: the attributes that one family's router or another's has."""

    weight: Tensor
    bias: Tensor
    e_score_correction_bias: Tensor
    gate: nn.Linear
    wg: nn.Linear
    hidden_dim: int
    top_k: int
    norm_topk_prob: bool
    num_group: int
    topk_group: int
    topk_method: str
    routed_scaling_factor: float
    router_scaling_factor: float
    route_scale: float
    router_logit_softcapping: float


Routed = tuple[Tensor, Tensor, Tensor]
"""Logits, routing weights and expert ids. transformers records the first for the auxiliary loss."""


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch's 16-bit products are slow on most CPUs, and scalar on RISC-V."""
    is_narrow = hidden.dtype is weight.dtype and weight.itemsize == 2
    if hidden.is_cpu and is_narrow and is_ordinary(weight):
        return matmul(hidden, weight.mT, bias)
    return linear(hidden, weight, bias)


def _logits(router: Router, hidden: Tensor) -> Tensor:
    return _product(hidden.reshape(-1, router.hidden_dim), router.weight)


def _wide_logits(router: Router, hidden: Tensor) -> Tensor:
    return _product(hidden.reshape(-1, router.hidden_dim).float(), router.weight.float())


def _softmax(logits: Tensor, top_k: int, *, normalize: bool = True) -> Routed:
    ids, weights = route(logits, top_k, normalize=normalize)
    return logits, weights.to(logits.dtype), ids


def _sigmoid(logits: Tensor, top_k: int, bias: Tensor, scale: float = 1.0) -> Routed:
    ids, weights = route(logits, top_k, scoring="sigmoid", bias=bias, scale=scale)
    return logits, weights, ids


def _grouped(router: Router, logits: Tensor, scoring: str, bias: Tensor | None, scale: float) -> Routed:
    ids, weights = route(
        logits,
        router.top_k,
        scoring=scoring,
        normalize=bool(router.norm_topk_prob),
        bias=bias,
        groups=router.num_group,
        top_groups=router.topk_group,
        scale=scale,
    )
    return logits, weights.to(logits.dtype), ids


def _qwen2(router: Router, hidden: Tensor) -> Routed:
    return _softmax(_logits(router, hidden), router.top_k, normalize=bool(router.norm_topk_prob))


def _qwen3_5(router: Router, hidden: Tensor) -> Routed:
    return _softmax(_logits(router, hidden), router.top_k)


def _mixtral(router: Router, hidden: Tensor) -> Routed:
    logits = _logits(router, hidden)
    ids, weights = route(logits, router.top_k)
    return logits, weights, ids


def _gpt_oss(router: Router, hidden: Tensor) -> Routed | None:
    """A softmax of the best logits equals the best of the softmax, scaled to sum to one."""
    return _softmax(_product(hidden, router.weight, router.bias), router.top_k) if hidden.ndim == 2 else None


def _aria(router: Router, hidden: Tensor) -> Routed:
    return _softmax(_product(hidden, router.weight), router.top_k)


def _hunyuan(router: Router, hidden: Tensor) -> Routed:
    rows = hidden.reshape(-1, hidden.shape[-1])
    return _softmax(router.wg(rows.float() if router.wg.weight.dtype is torch.float32 else rows), router.top_k)


def _granite(router: Router, hidden: Tensor) -> Routed:
    logits = _product(hidden, router.weight).float()
    ids, weights = route(logits, router.top_k)
    return logits, weights.to(hidden.dtype), ids


def _granite_ids_first(router: Router, hidden: Tensor) -> Routed:
    return _granite(router, hidden)[::-1]


def _jamba(router: Router, hidden: Tensor) -> Routed:
    logits = _product(hidden, router.weight)
    ids, weights = route(logits, router.top_k, normalize=False)
    return logits, weights.to(hidden.dtype), ids


def _deepseek_v2(router: Router, hidden: Tensor) -> Routed | None:
    if router.topk_method != "greedy":  # The other method ranks a group by its best score, and `route` by two.
        return None
    logits = _wide_logits(router, hidden)
    ids, weights = route(logits, router.top_k, normalize=False, scale=router.routed_scaling_factor)
    return logits, weights, ids


def _deepseek_v3(router: Router, hidden: Tensor) -> Routed:
    logits = _wide_logits(router, hidden)
    return _grouped(router, logits, "sigmoid", router.e_score_correction_bias, router.routed_scaling_factor)


def _beam(router: Router, hidden: Tensor) -> Routed:
    return _grouped(router, _wide_logits(router, hidden), "sigmoid", router.e_score_correction_bias, 1.0)


def _mistral4(router: Router, hidden: Tensor) -> Routed:
    return _grouped(router, _logits(router, hidden), "softmax", None, router.routed_scaling_factor)


def _hy_v3(router: Router, hidden: Tensor, bias: Tensor) -> Routed:
    return _sigmoid(_wide_logits(router, hidden), router.top_k, bias, router.router_scaling_factor)


def _minimax_m2(router: Router, hidden: Tensor, bias: Tensor) -> Routed:
    return _sigmoid(_logits(router, hidden.to(router.weight.dtype)), router.top_k, bias)


def _minimax_m3(router: Router, hidden: Tensor) -> Routed:
    return _minimax_m2(router, hidden, router.e_score_correction_bias)


def _afmoe(router: Router, hidden: Tensor, bias: Tensor) -> Routed:
    return _sigmoid(router.gate(hidden.flatten(0, 1)).float(), router.top_k, bias, router.route_scale)


def _laguna(router: Router, hidden: Tensor) -> Routed:
    logits = _logits(router, hidden).float()
    if (cap := router.router_logit_softcapping) > 0:
        logits = cap * (logits / cap).tanh()
    _, weights, ids = _sigmoid(logits, router.top_k, router.e_score_correction_bias)
    return logits, weights.to(hidden.dtype), ids


ROUTERS: dict[str | None, Callable[..., Routed | None]] = {
    "6ec4eea1c1c201f9": _qwen2,  # Qwen2-MoE, Qwen3-MoE, Qwen3-Next, OLMoE
    "dc8ff59809172fe4": _qwen3_5,
    "86bbca675b1d5bb6": _mixtral,
    "488ebc38ed4f39b1": _gpt_oss,
    "7ce28d487b7df1da": _granite,
    "a21dbf8caf9770e1": _granite_ids_first,  # In transformers 5.17
    "d6492c1a81f02184": _jamba,
    "7adf6b81310abc7c": _deepseek_v2,
    "e6370adf249f027c": _deepseek_v3,  # Also GLM-4.5, Kimi and Nemotron-H
    "d8ecabc9a94a4228": _mistral4,
    "0a92a5ac28e3fd1b": _hy_v3,
    "0f0f731f94a9fe21": _minimax_m2,
    "39e63ebd740910ea": _minimax_m3,
    "1a5c3e27747ed97b": _afmoe,
    "54742d5fa82bfd1c": _aria,
    "16c307ada6c486bd": _beam,
    "6eb6447b9d38fbde": _hunyuan,
    "6815a7c3cd8c2ab9": _laguna,
}
"""By the fingerprint of `forward`."""
