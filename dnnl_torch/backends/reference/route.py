"""The choice of experts, in PyTorch's operators."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ...core.dispatch import Implementation, Program
from ...problems.route import LEAST_TOTAL, Route, Rule


def scores_of(logits: Tensor, scoring: str) -> Tensor:
    """In f32 at least."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return wide.softmax(-1) if scoring == "softmax" else wide.sigmoid()


def route(p: Route, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None) -> None:
    rule = p.rule
    # On a CPU, PyTorch's f32 sigmoid rounds the end of a tensor differently, which would split equal logits.
    scores = scores_of(logits.double() if logits.is_cpu else logits, rule.scoring).to(weights.dtype)
    merits = _rankable(scores if bias is None else scores + bias.to(scores.dtype))
    eligible = _eligible(merits, rule)
    ids.copy_(eligible.gather(-1, _best(merits.gather(-1, eligible), rule.top_k)))
    chosen = scores.gather(-1, ids)
    if rule.normalize:
        chosen = chosen / chosen.sum(-1, keepdim=True).clamp(min=LEAST_TOTAL)
    weights.copy_(chosen * rule.scale)


def _rankable(merits: Tensor) -> Tensor:
    return merits.masked_fill(merits.isnan(), math.inf)


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _eligible(merits: Tensor, rule: Rule) -> Tensor:
    """The experts of each token's best groups, in ascending order."""
    size = merits.shape[-1] // rule.groups
    pairs = merits.unflatten(-1, (rule.groups, size)).topk(min(size, 2)).values
    groups = _best(_rankable(pairs.sum(-1)), rule.top_groups).sort().values
    return (groups[..., None] * size + torch.arange(size, device=merits.device)).flatten(-2)


IMPLEMENTATIONS = (Implementation[Route]("ref:any", lambda p: (), lambda p: Program(functools.partial(route, p))),)
