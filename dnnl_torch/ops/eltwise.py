"""eltwise: one function of each element, then a chain."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import ordered
from ..backends.reference.algorithms import DERIVATIVE, DERIVATIVE_FROM_DST
from ..core.algorithms import ELTWISE, eltwise_algorithm
from ..core.chain import PostOp, Step, encode
from ..core.dispatch import Primitive
from ..core.errors import InvalidArguments
from ..problems.elementwise import describe_eltwise, describe_eltwise_backward
from ..runtime.operator import define
from ..runtime.replay import is_eager
from .elementwise import ElementwiseOperator
from .gradients.chain import Stage, backpropagate, by_operand, stages_of, wanted, working_dtype

_BACKWARD = Primitive("eltwise", describe_eltwise_backward, ordered.ELEMENTWISE)


def eltwise(
    src: Tensor,
    alg: str,
    alpha: float | None = None,
    beta: float | None = None,
    *,
    post_ops: Sequence[PostOp] = (),
    out_dtype: torch.dtype | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """alg(src), followed by `post_ops`, in one pass and with one rounding.

    The result has src's type and memory order, unless `out_dtype` or `out` says otherwise.
    """
    key = None
    if is_eager():
        numbers = None if alpha is None and beta is None else f"{alpha!r} {beta!r}"
        key, result = _ELTWISE.attempt((alg, numbers, out_dtype), (src,), post_ops, out)
        if result is not None:
            return result
    if not isinstance(src, Tensor):
        raise InvalidArguments(f"eltwise: src is {src!r:.60}; expected a tensor")
    return _ELTWISE.call(key, out, out_dtype, src, *eltwise_algorithm(alg, alpha, beta), *encode(post_ops))


def _output_serves(step: Step, src: Tensor, dst: Tensor) -> bool:
    """Whether the derivative can be had from dst, which the next operator is likely to keep anyway."""
    if not ELTWISE[step.alg].from_dst or dst.dtype is not src.dtype or dst.itemsize < 2:
        return False
    if step.alg in ("clip_v2", "elu") and dst.itemsize < 4:  # Rounding would move dst off a bound, or up to it.
        return False
    return step.alg == "clip_v2" or step.alpha >= 0


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    src, alg, alpha, beta, ctx.post_ops, operands, ctx.post_params, _ = inputs
    ctx.step = Step("eltwise", *eltwise_algorithm(alg, alpha, beta))
    ctx.from_dst = not ctx.post_ops and _output_serves(ctx.step, src, output)
    ctx.save_for_backward(output if ctx.from_dst else src, *(operands or ()))


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (data, *operands), needs, step = ctx.saved_tensors, ctx.needs_input_grad, ctx.step
    operand_grads = None
    if ctx.post_ops:
        stages = [Stage(step), *stages_of(grad, ctx.post_ops, operands, ctx.post_params, operands and needs[5])]
        src_grad, grads = backpropagate(grad, lambda: data, wanted(data, needs[0]), stages)
        operand_grads = by_operand(stages, grads) or None
    else:
        src_grad = _BACKWARD_OPERATOR(grad, data, step.alg, step.alpha, step.beta, ctx.from_dst, data.dtype)
    return (src_grad, None, None, None, None, operand_grads, None, None)


def _backward_kernel(grad: Tensor, data: Tensor, *arguments: Any) -> Tensor:
    plan = _BACKWARD.plan(grad, data, *arguments)
    dst = plan.problem.dst.empty()
    plan.run(dst, data, grad)
    return dst


def _remember_backward(ctx: Any, inputs: Any, output: Tensor) -> None:
    grad, data, *ctx.arguments, _ = inputs
    ctx.save_for_backward(grad, data)


def _second_gradients(ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    """Second derivatives are rare enough to need no kernels: PyTorch differentiates the reference's first."""
    (grad, data), (alg, alpha, beta, from_dst) = ctx.saved_tensors, ctx.arguments
    grad_grad = data_grad = None
    if ctx.needs_input_grad[0]:
        grad_grad = _BACKWARD_OPERATOR(outer, data, *ctx.arguments, grad.dtype)
    if ctx.needs_input_grad[1]:
        derivative, work = (DERIVATIVE_FROM_DST if from_dst else DERIVATIVE)[alg], working_dtype(outer, grad, data)
        pull_back = torch.func.vjp(lambda x: derivative(x.to(work), alpha, beta).expand_as(outer), data)[1]
        (data_grad,) = pull_back(outer.to(work) * grad.to(work))
    return grad_grad, data_grad, None, None, None, None, None


_ELTWISE = ElementwiseOperator(
    "eltwise",
    'Tensor src, str alg, float? alpha=None, float? beta=None, str post_ops="", Tensor[]? post_operands=None, '
    "float[]? post_params=None, ScalarType? out_dtype=None",
    describe_eltwise,
    _remember,
    _gradients,
)
_BACKWARD_OPERATOR = define(
    "_eltwise_backward(Tensor grad, Tensor data, str alg, float alpha, float beta, bool from_dst, ScalarType dtype)"
    " -> Tensor",
    _backward_kernel,
    lambda *arguments: _BACKWARD.describe(*arguments).dst.empty(),
    _remember_backward,
    _second_gradients,
)
