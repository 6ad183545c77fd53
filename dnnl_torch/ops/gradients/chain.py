"""The gradients of a chain."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import post
from ...core.algorithms import COMPARISONS
from ...core.chain import EncodedChain, PostOp, Step, describe_chain, encode, operand_name
from ...core.spec import spec_of, specify
from ..reduction import sum_to

# By name, since the modules that register these operators need this one for their gradients.
_ops = torch.ops.dnnl_torch

Lazy = Callable[[], Tensor]
Term = Callable[[torch.dtype], Tensor]
"""Computes a gradient in the result's shape, in the given dtype unless that would take a pass of its own."""


class Wanted(NamedTuple):
    """The shape and dtype in which a gradient is due."""

    shape: Sequence[int]
    dtype: torch.dtype


class Stage(NamedTuple):
    """A step with its tensors, and what the gradient of the first must look like, if there is to be one."""

    step: Step
    tensors: Sequence[Tensor] = ()
    wanted: Wanted | None = None


def wanted(tensor: Tensor, needed: bool = True) -> Wanted | None:
    return Wanted(tensor.shape, tensor.dtype) if needed else None


def working_dtype(*tensors: Tensor | Wanted | None) -> torch.dtype:
    return torch.float64 if any(t is not None and t.dtype is torch.float64 for t in tensors) else torch.float32


def chain_gradients(
    grad: Tensor,
    before: Lazy,
    chain: EncodedChain[Tensor],
    needs: Collection[str],
    offsets: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, dict[str, Tensor | None]]:
    """The gradient of the value ahead of a chain, in `dtype` (by default f32 or f64), and its operands' by name.

    `before` recomputes that value, and is called only if the chain needs it.
    With `offsets`, the rows are grouped: those past the last group get zero gradients and affect no other.
    """
    stages = stages_of(grad, chain, needs, None if offsets is None else offsets.shape[0])
    first = Wanted(grad.shape, dtype or working_dtype(grad, *(chain.post_operands or ())))
    if offsets is None:
        before_grad, grads = backpropagate(grad, before, first, stages)
    else:
        before_grad, grads = _backpropagate_groups(grad, before, first, stages, offsets)
    assert before_grad is not None
    return before_grad, by_operand(stages, grads)


def stages_of(
    grad: Tensor, chain: EncodedChain[Tensor], needs: Collection[str], groups: int | None = None
) -> list[Stage]:
    if not chain.post_ops:
        return []
    operands, stages, position = list(chain.post_operands or ()), [], 0
    for step in describe_chain(specify(chain, has_data=False), spec_of(grad, has_data=False), groups):
        tensors = operands[position : position + len(step.operands)]
        if step.scalar:
            stages.append(Stage(step, [grad.new_ones((), dtype=working_dtype(grad)) * step.alpha, *tensors]))
        else:
            stages.append(
                Stage(step, tensors, wanted(tensors[0], operand_name(position) in needs) if tensors else None)
            )
        position += len(tensors)
    return stages


def by_operand(stages: Sequence[Stage], grads: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    """A gradient for each stage becomes one for each of `post_operands`. Conditions have none."""
    each = [
        None if i else grad for stage, grad in zip(stages, grads, strict=True) for i in range(len(stage.step.operands))
    ]
    return {operand_name(position): grad for position, grad in enumerate(each)}


def backpropagate(
    grad: Tensor,
    value: Lazy,
    first: Wanted | None,
    stages: Sequence[Stage],
    mask: Callable[[Tensor], Tensor] = lambda gradient: gradient,
) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gradients of `value()`, which enters the first stage, and of each stage's first tensor."""
    work = working_dtype(grad, first, *(tensor for stage in stages for tensor in stage.tensors))
    values = [functools.cache(lambda: value().expand(grad.shape))]
    for stage in stages[:-1]:
        values.append(functools.cache(functools.partial(_replay, stage, values[-1], work)))

    def settle(term: Term | None, due: Wanted | None) -> Tensor | None:
        if due is None:
            return None
        if term is None:
            return grad.new_zeros(due.shape, dtype=due.dtype)
        if tuple(due.shape) == tuple(grad.shape):
            return mask(term(due.dtype)).to(due.dtype)
        return sum_to(mask(term(work)), due.shape, due.dtype)

    running: Term | None = _same(grad)
    grads = []
    for i, stage in reversed(list(enumerate(stages))):
        other = None
        if running and (first or any(earlier.wanted for earlier in stages[: i + 1])):
            running, other = _rule(stage.step)(stage.step, running(work), values[i], *stage.tensors)
        grads.append(settle(other, stage.wanted))
    return settle(running, first), grads[::-1]


def _backpropagate_groups(
    grad: Tensor, value: Lazy, first: Wanted, stages: Sequence[Stage], offsets: Tensor
) -> tuple[Tensor | None, list[Tensor | None]]:
    """Spread each group's operand over its rows, and sum their gradients again."""
    rows, groups = grad.shape[0], offsets.shape[0]
    row_groups = (torch.arange(rows, device=grad.device)[:, None] >= offsets).sum(1)
    live = (row_groups < groups)[:, None]

    def mask(tensor: Tensor) -> Tensor:
        return _binary(tensor.dtype, tensor, tensor.new_zeros(()), "select", cond=live)

    def by_group(stage: Stage) -> bool:
        return stage.step.per_group and stage.tensors[0].ndim == 2

    spread = []
    for stage in stages:
        tensors, due = list(stage.tensors), stage.wanted
        if by_group(stage):
            tensors[0] = tensors[0].to(working_dtype(tensors[0])).expand(groups, -1)[row_groups.clamp(max=groups - 1)]
            due = wanted(tensors[0], due is not None)
        if due and torch.is_grad_enabled():  # A second derivative must not draw on the last rows either.
            tensors[0] = mask(tensors[0])
        spread.append(Stage(stage.step, tensors, due))
    value_grad, grads = backpropagate(mask(grad) if torch.is_grad_enabled() else grad, value, first, spread, mask)
    for i, (stage, each_row) in enumerate(zip(stages, grads, strict=True)):
        if by_group(stage) and stage.wanted and each_row is not None:
            sums = _ops.grouped_gemm(each_row.new_ones(1, rows), each_row, offsets)
            grads[i] = sum_to(sums.squeeze(1), *stage.wanted)
    return value_grad, grads


def _replay(stage: Stage, value: Lazy, dtype: torch.dtype) -> Tensor:
    """The running value after one stage."""
    step, tensors, _ = stage
    if step.kind == "eltwise":
        return _ops.eltwise(value(), step.alg, step.alpha, step.beta, out_dtype=dtype)
    if step.kind == "binary":
        return _ops.binary(value(), tensors[0], step.alg, *tensors[1:], out_dtype=dtype)
    return _ops.eltwise(value(), "linear", 1.0, 0.0, step.kind, list(tensors), [step.alpha, step.beta], dtype)


def _same(g: Tensor) -> Term:
    return lambda dtype: g


def _scaled(g: Tensor, factor: float) -> Term:
    return _same(g) if factor == 1 else lambda dtype: _ops.eltwise(g, "linear", factor, 0.0, out_dtype=dtype)


def _binary(dtype: torch.dtype, a: Tensor, b: Tensor, alg: str, *then: PostOp, cond: Tensor | None = None) -> Tensor:
    return _ops.binary(a, b, alg, cond, None, *encode(then), dtype)


# Each rule takes a step, the gradient g of its result, the value r that entered it, and its tensors.
# It gives the gradients of r and of its first tensor, with None for zero.
Terms = tuple[Term | None, Term | None]


def _eltwise(step: Step, g: Tensor, r: Lazy) -> Terms:
    if step.alg == "linear":
        return _scaled(g, step.alpha), None
    return lambda dtype: _ops._eltwise_backward(g, r(), step.alg, step.alpha, step.beta, False, dtype), None


def _mul(step: Step, g: Tensor, r: Lazy, other: Tensor) -> Terms:
    return lambda dtype: _binary(dtype, g, other, "mul"), lambda dtype: _binary(dtype, g, r(), "mul")


def _div(step: Step, g: Tensor, r: Lazy, other: Tensor) -> Terms:
    over, negate = post.binary("div", other), post.eltwise("linear", -1.0)
    return (
        lambda dtype: _binary(dtype, g, other, "div"),
        lambda dtype: _binary(dtype, g, other, "div", post.binary("mul", r()), over, negate),
    )


def _extreme(step: Step, g: Tensor, r: Lazy, other: Tensor) -> Terms:
    """The winner takes the gradient, and a tie shares it, as in PyTorch."""

    def won(wins: str) -> Term:
        def term(dtype: torch.dtype) -> Tensor:
            keep = post.binary("select", 0.0, cond=_binary(torch.bool, r(), other, wins))
            return _binary(dtype, r(), other, "eq", post.eltwise("linear", -0.5, 1.0), post.binary("mul", g), keep)

        return term

    return (won("ge"), won("le")) if step.alg == "max" else (won("le"), won("ge"))


def _select(step: Step, g: Tensor, r: Lazy, other: Tensor, cond: Tensor) -> Terms:
    zero = g.new_zeros(())
    return (
        lambda dtype: _binary(dtype, g, zero, "select", cond=cond),
        lambda dtype: _binary(dtype, zero, g, "select", cond=cond),
    )


def _prelu(step: Step, g: Tensor, r: Lazy, weights: Tensor) -> Terms:
    sloped = _binary(torch.bool, r(), r().new_zeros(()), "le")
    return (
        lambda dtype: _binary(dtype, g, weights, "mul", post.binary("select", g, cond=sloped)),
        lambda dtype: _binary(dtype, g, r(), "mul", post.binary("select", 0.0, cond=sloped)),
    )


_RULES: dict[str, Callable[..., Terms]] = {
    "add": lambda step, g, r, other: (_same(g), _same(g)),
    "sub": lambda step, g, r, other: (_same(g), _scaled(g, -1.0)),
    "sum": lambda step, g, r, old: (_same(g), _scaled(g, step.alpha)),
    "mul": _mul,
    "div": _div,
    "min": _extreme,
    "max": _extreme,
    "select": _select,
    "prelu": _prelu,
    **dict.fromkeys(COMPARISONS, lambda *_: (None, None)),
}


def _rule(step: Step) -> Callable[..., Terms]:
    return _eltwise if step.kind == "eltwise" else _RULES[step.alg]
