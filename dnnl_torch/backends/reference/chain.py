"""What a chain of post-ops does to the running value."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.chain import Chain, Step
from .algorithms import BINARY, FORMULAS


def apply_chain(r: Tensor, chain: Chain, operands: Sequence[Tensor] | None, row_groups: Tensor | None = None) -> Tensor:
    """Run `chain` on r, which is f32 or f64 and is left as it was.

    `operands` are the steps' tensors in turn, each in a shape that broadcasts to its spec's.
    `row_groups` holds the group of each of r's rows, for steps that are `per_group`.
    """
    remaining = iter(operands or ())
    for step in chain:
        tensors = [next(remaining) for _ in step.operands]
        if step.per_group:
            tensors[0] = tensors[0].to(r.dtype).expand(step.operands[0].shape)[row_groups]
        r = apply_step(r, step, tensors)
    return r


def apply_step(r: Tensor, step: Step, tensors: Sequence[Tensor]) -> Tensor:
    if step.kind in FORMULAS:
        return FORMULAS[step.kind][step.alg](r, step.alpha, step.beta)
    other = r.new_ones(()) * step.alpha if step.scalar else tensors[0].to(r.dtype)
    if step.kind == "sum":
        return r + step.alpha * (other - step.beta)
    if step.kind == "prelu":
        return torch.where(r > 0, r, r * other)
    if not step.scalar and step.beta != 1:
        other = step.beta * other
    if step.alg == "select":
        return torch.where(tensors[-1].to(torch.bool), r, other)
    return BINARY[step.alg](r, other).to(r.dtype)
