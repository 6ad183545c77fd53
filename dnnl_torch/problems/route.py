"""route's call and descriptor, and the way from one to the other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import F32, F64, S64
from .checks import finite_number, given, require_floats, require_shape, require_tensors, whole_number

SCORINGS = ("softmax", "sigmoid")

LEAST_TOTAL = 2.0**-126
"""Chosen scores are divided by their sum, or by this if it is more. Sigmoids can all be zero."""


class RouteCall(NamedTuple, Generic[T]):
    logits: T
    top_k: int
    scoring: str = "softmax"
    normalize: bool = True
    bias: T | None = None
    groups: int = 1
    top_groups: int | None = None
    scale: float = 1.0


class Rule(NamedTuple):
    """How experts are chosen and weighted. Groups that would all take part count as one."""

    top_k: int
    scoring: str
    normalize: bool
    groups: int
    top_groups: int
    scale: float


@dataclass(frozen=True)
class Route:
    """logits [..., E] and bias [E]. ids and weights are [..., top_k] and dense. A NaN ranks as infinity.

    A plan runs as run(ids, weights, logits, bias).
    """

    logits: Spec
    bias: Spec | None
    rule: Rule
    ids: Spec
    weights: Spec

    @property
    def experts(self) -> int:
        return self.logits.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.logits.device

    @property
    def work(self) -> int:
        return self.logits.numel

    def info(self) -> verbose.Info:
        tensors = verbose.tensors(src=self.logits, bias=self.bias, dst=self.weights)
        rule = " ".join(f"{name}:{value}" for name, value in self.rule._asdict().items())
        return verbose.Info(tensors, verbose.dims(self.logits), "", rule, "forward_inference")


def describe_route(call: RouteCall[Spec], context: Context) -> Route:
    logits, bias = call.logits, call.bias
    tensors = {"logits": logits} | given(bias=bias)
    require_tensors(tensors)
    for name, spec in tensors.items():
        require_floats(spec, name)
    if not logits.ndim:
        raise InvalidArguments("logits has shape []; expected [..., E]")
    if bias:
        require_shape(bias, logits.shape[-1:], "bias", "[E]")
    experts = logits.shape[-1]
    rule = describe_rule(experts, call.top_k, call.scoring, call.normalize, call.groups, call.top_groups, call.scale)
    shape, scores = (*logits.shape[:-1], rule.top_k), F64 if logits.type is F64 else F32
    return Route(logits, bias, rule, Spec.dense(shape, S64, logits.device), Spec.dense(shape, scores, logits.device))


def describe_rule(
    experts: int, top_k: int, scoring: str, normalize: bool, groups: int, top_groups: int | None, scale: float
) -> Rule:
    top_k, groups = whole_number(top_k, "top_k", 1), whole_number(groups, "groups", 1)
    top_groups = groups if top_groups is None else whole_number(top_groups, "top_groups", 1)
    if not isinstance(normalize, int) or normalize not in (0, 1):
        raise InvalidArguments(f"normalize is {normalize!r:.60}; expected True or False")
    if top_k > experts:
        raise InvalidArguments(f"top_k is {top_k}; expected at most the number of experts, {experts}")
    if experts % groups:
        raise InvalidArguments(f"groups is {groups}; expected a divisor of the number of experts, {experts}")
    if top_groups > groups:
        raise InvalidArguments(f"top_groups is {top_groups}; expected at most groups, {groups}")
    if top_k > (eligible := experts // groups * top_groups):
        raise InvalidArguments(f"top_k is {top_k}; expected at most the {eligible} experts that top_groups leaves")
    if top_groups == groups:
        groups = top_groups = 1
    return Rule(top_k, scoring_named(scoring), bool(normalize), groups, top_groups, finite_number(scale, "scale"))


def scoring_named(scoring: str) -> str:
    if (name := scoring.strip().lower() if isinstance(scoring, str) else "") not in SCORINGS:
        raise InvalidArguments(f"scoring is {scoring!r:.60}; expected one of {', '.join(SCORINGS)}")
    return name
