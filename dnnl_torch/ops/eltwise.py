"""eltwise: one function of each element, then a chain."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ..backends import ordered
from ..backends.reference.algorithms import DERIVATIVE, DERIVATIVE_FROM_DST
from ..core.algorithms import ELTWISE, eltwise_algorithm
from ..core.chain import PostOp, Step, encode
from ..core.dispatch import Plan, Primitive
from ..core.errors import InvalidArguments
from ..core.records import replaced
from ..problems.elementwise import (
    Elementwise,
    EltwiseBackwardCall,
    EltwiseCall,
    describe_eltwise,
    describe_eltwise_backward,
)
from ..runtime.autograd import Gradients, Runner, Saved
from ..runtime.library import register
from ..runtime.operator import PrimitiveOperator
from ..runtime.signature import Signature
from .elementwise import ElementwiseOperator
from .gradients.chain import Stage, backpropagate, by_operand, stages_of, wanted, working_dtype
from .walk import bind_walk

Call = EltwiseCall[Tensor]
BackwardCall = EltwiseBackwardCall[Tensor]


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
    return ELTWISE_OPERATOR(EltwiseCall(src, alg, alpha, beta, encode(post_ops), out_dtype), out)


def _step(call: Call) -> Step:
    return Step("eltwise", *eltwise_algorithm(call.alg, call.alpha, call.beta))


def _result_gives_derivative(call: Call) -> bool:
    """If so, the result is kept rather than src, as the next operator is likely to keep it anyway."""
    step, dtype = _step(call), call.src.dtype
    if (
        call.chain.post_ops
        or not ELTWISE[step.alg].from_dst
        or call.out_dtype not in (None, dtype)
        or dtype.itemsize < 2
    ):
        return False
    if step.alg in ("clip_v2", "elu") and dtype.itemsize < 4:  # Rounding would move dst off a bound, or up to it.
        return False
    return step.alg == "clip_v2" or step.alpha >= 0


class _Gradients(Gradients[Call]):
    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        return ("result",) if _result_gives_derivative(call) else ("src", "post_operands")

    def backward(self, saved: Saved[Call], grad: Tensor) -> Mapping[str, Tensor | None]:
        call, step, from_dst = saved.call, _step(saved.call), "result" in saved.results
        data = saved.results["result"] if from_dst else call.src
        if not call.chain.post_ops:
            return {
                "src": ELTWISE_BACKWARD(
                    EltwiseBackwardCall(grad, data, step.alg, step.alpha, step.beta, from_dst, data.dtype)
                )
            }
        stages = [Stage(step), *stages_of(grad, call.chain, saved.needs)]
        src_grad, grads = backpropagate(grad, lambda: data, wanted(data, "src" in saved.needs), stages)
        return {"src": src_grad, **by_operand(stages, grads)}


class _SecondGradients(Gradients[BackwardCall]):
    """Second derivatives are rare enough to need no kernels: PyTorch differentiates the reference's first."""

    def keeps(self, call: BackwardCall, needs: Collection[str]) -> Collection[str]:
        return "grad", "data"

    def backward(self, saved: Saved[BackwardCall], outer: Tensor) -> Mapping[str, Tensor]:
        call, found = saved.call, {}
        if "grad" in saved.needs:
            found["grad"] = ELTWISE_BACKWARD(call._replace(grad=outer, dtype=call.grad.dtype))
        if "data" in saved.needs:
            derivative = (DERIVATIVE_FROM_DST if call.from_dst else DERIVATIVE)[call.alg]
            work = working_dtype(outer, call.grad, call.data)
            _, pull_back, *_ = torch.func.vjp(
                lambda x: derivative(x.to(work), call.alpha, call.beta).expand_as(outer), call.data
            )
            (found["data"],) = pull_back(outer.to(work) * call.grad.to(work))
        return found


class _Eltwise(ElementwiseOperator[Call]):
    name = "eltwise"
    out_name = "_eltwise_out"
    signature = Signature(EltwiseCall)
    primitive = Primitive("eltwise", describe_eltwise, ordered.WALK)
    gradients = _Gradients()

    def first_call(self, call: Call, out: Tensor | None, key: Hashable) -> Tensor:
        if not isinstance(call.src, Tensor):
            raise InvalidArguments(f"eltwise: src is {call.src!r:.60}; expected a tensor")
        alg, alpha, beta = eltwise_algorithm(call.alg, call.alpha, call.beta)
        return super().first_call(replaced(call, alg=alg, alpha=alpha, beta=beta), out, key)


class _EltwiseBackward(PrimitiveOperator[BackwardCall, Elementwise]):
    name = "_eltwise_backward"
    signature = Signature(EltwiseBackwardCall)
    primitive = Primitive("eltwise", describe_eltwise_backward, ordered.WALK)
    gradients = _SecondGradients()

    def bind(self, plan: Plan[Elementwise], call: BackwardCall) -> Runner[BackwardCall]:
        return bind_walk(plan, None, has_buffers=False, order=(1, 0))  # The walk reads data, and multiplies by grad.


ELTWISE_OPERATOR, ELTWISE_BACKWARD = register(_Eltwise()), register(_EltwiseBackward())
