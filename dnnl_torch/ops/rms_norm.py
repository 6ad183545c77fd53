"""rms_norm: the public function, its operators and its gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import overload

import torch
from torch import Tensor

from ..backends import ordered
from ..backends.reference import rms_norm as reference
from ..core.dispatch import Plan, Primitive
from ..problems.rms_norm import (
    RmsNorm,
    RmsNormBackward,
    RmsNormBackwardCall,
    RmsNormCall,
    describe_add_rms_norm,
    describe_rms_norm,
    describe_rms_norm_backward,
)
from ..runtime.autograd import Gradients, Runner, Saved
from ..runtime.library import register
from ..runtime.operator import PrimitiveOperator
from ..runtime.signature import Signature

Call = RmsNormCall[Tensor]
BackwardCall = RmsNormBackwardCall[Tensor]


@overload
def rms_norm(src: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: None = None) -> Tensor: ...
@overload
def rms_norm(
    src: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    src: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """`src / sqrt(mean(src ** 2) + eps) * weight` over the last dimension, computed in f32 and rounded once.

    With `residual` it normalizes `src + residual`, rounded as PyTorch would, and returns the result and that sum.
    """
    operator = _RMS_NORM if residual is None else _ADD_RMS_NORM
    result: Tensor | tuple[Tensor, Tensor] = operator(RmsNormCall(src, weight, eps, residual))
    return result


class _RmsNormBackward(PrimitiveOperator[BackwardCall, RmsNormBackward]):
    """Its results are src's gradient and, if it is needed, the weight's."""

    name = "_rms_norm_backward"
    signature = Signature(RmsNormBackwardCall)
    primitive = Primitive("rms_norm_backward", describe_rms_norm_backward, ordered.RMS_NORM_BACKWARD)
    results = None

    def bind(self, plan: Plan[RmsNormBackward], call: BackwardCall) -> Runner[BackwardCall]:
        backward, new_grad_src = plan.run, plan.problem.forward.dst.allocator()
        new_grad_weight = plan.problem.grad_weight.allocator() if plan.problem.grad_weight else None

        def run(call: BackwardCall, tensors: Sequence[Tensor], out: Tensor | None) -> list[Tensor]:
            grad_src, grad_weight = new_grad_src(), new_grad_weight() if new_grad_weight else None
            backward(grad_src, grad_weight, call.grad, call.src, call.weight, call.grad_total)
            return [grad_src] if grad_weight is None else [grad_src, grad_weight]

        return run

    def empty_results(self, problem: RmsNormBackward) -> list[Tensor]:
        return [spec.empty() for spec in (problem.forward.dst, problem.grad_weight) if spec]


def _gradients(saved: Saved[Call], src: Tensor, grad: Tensor, grad_total: Tensor | None) -> dict[str, Tensor]:
    """`src` is what was normalized."""
    weight, eps, needs_weight = saved.call.weight, saved.call.eps, "weight" in saved.needs
    found: Sequence[Tensor]
    if torch.is_grad_enabled():  # A second derivative may follow, and the kernels have none.
        found = reference.gradients(grad, src, weight, eps, grad_total)
    else:
        found = _BACKWARD(RmsNormBackwardCall(grad, src, weight, eps, grad_total, needs_weight))
    gradients = {"src": found[0], "residual": found[0], "weight": found[-1]}
    return {name: gradients[name].to(saved.specs[name].type.storage) for name in saved.needs}


class _Gradients(Gradients[Call]):
    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        return "src", "weight"

    def backward(self, saved: Saved[Call], grad: Tensor) -> Mapping[str, Tensor]:
        return _gradients(saved, saved.call.src, grad, None)


class _GradientsWithResidual(Gradients[Call]):
    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        return "total", "weight"

    def backward(self, saved: Saved[Call], grads: tuple[Tensor | None, Tensor | None]) -> Mapping[str, Tensor | None]:
        grad, grad_total = grads
        if grad is None:
            return {name: grad_total for name in ("src", "residual") if name in saved.needs}
        return _gradients(saved, saved.results["total"], grad, grad_total)


class _RmsNorm(PrimitiveOperator[Call, RmsNorm]):
    name = "rms_norm"
    signature = Signature(RmsNormCall, without=("residual",))
    primitive = Primitive("rms_norm", describe_rms_norm, ordered.RMS_NORM)
    gradients = _Gradients()

    def bind(self, plan: Plan[RmsNorm], call: Call) -> Runner[Call]:
        forward, new_dst = plan.run, plan.problem.dst.allocator()

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
            forward(dst := new_dst(), None, call.src, call.weight, None)
            return dst

        return run


class _AddRmsNorm(PrimitiveOperator[Call, RmsNorm]):
    """A schema has a fixed number of results, so the form with a residual is an operator of its own."""

    name = "add_rms_norm"
    signature = Signature(RmsNormCall, order=("src", "residual"), types={"residual": "Tensor"})
    primitive = Primitive("rms_norm", describe_add_rms_norm, ordered.RMS_NORM)
    results = ("result", "total")
    gradients = _GradientsWithResidual()

    def bind(self, plan: Plan[RmsNorm], call: Call) -> Runner[Call]:
        forward, new_dst = plan.run, plan.problem.dst.allocator()

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> tuple[Tensor, Tensor]:
            forward(dst := new_dst(), total := new_dst(), call.src, call.weight, call.residual)
            return dst, total

        return run

    def empty_results(self, problem: RmsNorm) -> tuple[Tensor, Tensor]:
        return problem.dst.empty(), problem.dst.empty()


_RMS_NORM, _ADD_RMS_NORM, _BACKWARD = register(_RmsNorm()), register(_AddRmsNorm()), register(_RmsNormBackward())
