"""project: a decode step's norm and the dense products after it, in one call. It is private, and has no gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..backends import ordered
from ..core.dispatch import Plan, Primitive
from ..layout.packed import stored
from ..problems.project import NO_WEIGHTS, Project, ProjectCall, describe_project
from ..runtime.autograd import Runner
from ..runtime.library import register
from ..runtime.signature import Signature
from .product import ProductOperator

Call = ProjectCall[Tensor]


class Projected(NamedTuple):
    result: Tensor
    total: Tensor | None  # What was normalized. This and `normed` are None without a norm.
    normed: Tensor | None


def project(
    src: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    norm: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
) -> Projected:
    """The products of src [T, K] with up to three weights [K, N], side by side.

    With `norm`, the weight of an RMS norm, they are those of `rms_norm(residual + src * residual_scale)` instead.
    """
    first, second, third = (*map(stored, weights), NO_WEIGHTS, NO_WEIGHTS)[: max(len(weights), 3)]
    first_bias, second_bias, third_bias = (*(biases or ()), None, None, None)[:3]
    products = first, second, third, first_bias, second_bias, third_bias
    result, *more = _PROJECT(ProjectCall(src, *products, norm, eps, residual, residual_scale))
    if not more:
        return Projected(result, None, None)
    return Projected(result, src if residual is None else more[1], more[0])


class _Project(ProductOperator[Call, Project]):
    """Its results are the products, then the norm's result if there is a norm, then the sum if there is a residual."""

    name = "_project"
    signature = Signature(ProjectCall)
    primitive = Primitive("project", describe_project, ordered.PROJECT)
    results = None

    def bind_plan(self, plan: Plan[Project], call: Call) -> Runner[Call]:
        multiply, norm, new_dst = plan.run, plan.problem.norm, plan.problem.dst.allocator()

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> list[Tensor]:
            multiply(dst := new_dst(), None, None, call)
            return [dst]

        if norm is None:
            return run
        new_rows = norm.dst.allocator()

        def run_with_norm(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> list[Tensor]:
            dst, normed, total = new_dst(), new_rows(), None if call.residual is None else new_rows()
            multiply(dst, total, normed, call)
            return [dst, normed] if total is None else [dst, normed, total]

        return run_with_norm

    def empty_results(self, problem: Project) -> list[Tensor]:
        norm = problem.norm
        return [spec.empty() for spec in (problem.dst, norm and norm.dst, norm and norm.residual and norm.dst) if spec]


_PROJECT = register(_Project())
