"""route: the public function, its operator and its gradient."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ..backends import ordered
from ..backends.reference.route import scores_of
from ..core.dispatch import Plan, Primitive
from ..problems.route import LEAST_TOTAL, Route, RouteCall, describe_route, scoring_named
from ..runtime.autograd import Gradients, Runner, Saved
from ..runtime.library import register
from ..runtime.operator import PrimitiveOperator
from ..runtime.signature import Signature

Call = RouteCall[Tensor]


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` experts, best first, and their weights: what `moe` takes. logits is [..., E].

    The choice goes by the "softmax" or "sigmoid" scores plus `bias`, with ties to the lower index. Of `groups` equal
    runs of experts, only the `top_groups` whose two best add up highest take part. The weights are the chosen scores
    without the bias, scaled to sum to one if `normalize`, times `scale`.
    """
    call = RouteCall(logits, top_k, scoring, normalize, bias, groups, top_groups, scale)
    result: tuple[Tensor, Tensor] = _ROUTE(call)
    return result


class _Gradients(Gradients[Call]):
    """The choice is constant, so the bias gets none."""

    constant_results = ("ids",)

    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        return "logits", "ids"

    def backward(self, saved: Saved[Call], grads: tuple[None, Tensor | None]) -> Mapping[str, Tensor]:
        call, ids, grad = saved.call, saved.results["ids"], grads[1]
        if grad is None or "logits" not in saved.needs:
            return {}
        scores = scores_of(call.logits, scoring := scoring_named(call.scoring))
        shares, grad = scores.gather(-1, ids), grad * call.scale
        if call.normalize:
            shares = shares / shares.sum(-1, keepdim=True).clamp(min=LEAST_TOTAL)
            grad = grad - (grad * shares).sum(-1, keepdim=True)
        # The gradient of the scores' logarithms, which stays finite however small the scores are.
        result = torch.zeros_like(scores).scatter(-1, ids, grad * shares)
        if scoring == "sigmoid":
            result = result * (1 - scores)
        elif not call.normalize:  # Normalizing cancels softmax's own denominator.
            result = result - scores * result.sum(-1, keepdim=True)
        return {"logits": result.to(call.logits.dtype)}


class _Route(PrimitiveOperator[Call, Route]):
    name = "route"
    signature = Signature(RouteCall)
    primitive = Primitive("route", describe_route, ordered.ROUTE)
    results = ("ids", "weights")
    gradients = _Gradients()

    def bind(self, plan: Plan[Route], call: Call) -> Runner[Call]:
        choose, new_ids, new_weights = plan.run, plan.problem.ids.allocator(), plan.problem.weights.allocator()

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> tuple[Tensor, Tensor]:
            choose(ids := new_ids(), weights := new_weights(), call.logits, call.bias)
            return ids, weights

        return run

    def empty_results(self, problem: Route) -> tuple[Tensor, Tensor]:
        return problem.ids.empty(), problem.weights.empty()


_ROUTE = register(_Route())
