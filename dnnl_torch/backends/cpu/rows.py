"""rms_norm and route on the C++ kernels, which take a row at a time. Each plan is one native call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from ...core.dispatch import D, Descriptor, Implementation, Program, Run
from ...core.errors import Reason
from ...core.request import Kernel
from ...core.spec import Spec
from ...core.types import FLOATS
from ...problems.rms_norm import RmsNorm, RmsNormBackward
from ...problems.route import Route
from ..rows import Rows, as_rows
from . import isa
from .walk.plan import TEAM_WORK

WIDEST = 1 << 24
"""route counts experts in f32."""

_NORM_WORK, _BACKWARD_WORK, _ROUTE_WORK = 8, 16, 64
"""What an element costs, counted as `TEAM_WORK` is."""


def _objections(family: str, p: Descriptor, src: Spec, *others: Spec | None) -> Iterator[str]:
    yield from isa.objections(family, p.device)
    yield from isa.alignment_objections(family, p)
    if types := [spec.type for spec in (src, *others) if spec and spec.type not in FLOATS]:
        yield f"{Reason.DATATYPE}: an operand is {types[0]}"
    if not 0 < src.shape[-1] <= WIDEST:
        yield f"{Reason.SHAPE}: it takes rows of 1 to {WIDEST} elements"


def _norm_objections(family: str, p: RmsNorm) -> Iterator[str]:
    return _objections(family, p, p.src, p.weight, p.residual)


def _backward_objections(family: str, p: RmsNormBackward) -> Iterator[str]:
    src = p.forward.src
    yield from _objections(family, p, src, p.forward.weight)
    if any(grad.type is not src.type for grad in (p.grad, p.grad_total) if grad):
        yield f"{Reason.DATATYPE}: a gradient does not have src's type"


def _route_objections(family: str, p: Route) -> Iterator[str]:
    return _objections(family, p, p.logits, p.bias)


def _program(native: Callable[..., Run], family: str, p: Descriptor, rows: Rows, cost: int, kernel: Kernel) -> Program:
    count_threads = torch.get_num_threads if p.work * cost >= TEAM_WORK else None
    return rows.feeding(Program(native(isa.index(family), p, rows, count_threads), (kernel,)))


def _plan_norm(family: str, p: RmsNorm) -> Program:
    rows = as_rows((p.src, p.residual), p.weight)
    return _program(isa.native.plan_rms_norm, family, p, rows, _NORM_WORK, Kernel("norm", "normalize_rows"))


def _plan_backward(family: str, p: RmsNormBackward) -> Program:
    rows = as_rows((p.grad, p.forward.src, p.grad_total), p.forward.weight)
    kernel = Kernel("gradients", "differentiate_rows")
    return _program(isa.native.plan_rms_norm_backward, family, p, rows, _BACKWARD_WORK, kernel)


def _plan_route(family: str, p: Route) -> Program:
    rows = as_rows((p.logits,), p.bias)
    return _program(isa.native.plan_route, family, p, rows, _ROUTE_WORK, Kernel("routing", "choose_experts"))


def _for_each_family(
    objections: Callable[[str, D], Iterator[str]], plan: Callable[[str, D], Program]
) -> tuple[Implementation[D], ...]:
    return tuple(
        Implementation(f"{family}:rows", partial(objections, family), partial(plan, family)) for family in isa.FAMILIES
    )


RMS_NORM = _for_each_family(_norm_objections, _plan_norm)
RMS_NORM_BACKWARD = _for_each_family(_backward_objections, _plan_backward)
ROUTE = _for_each_family(_route_objections, _plan_route)
