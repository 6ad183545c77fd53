"""The expert layer on the C++ kernels: one native call forward, and one backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ...core import faults
from ...core.dispatch import Implementation, Program
from ...core.errors import Reason
from ...core.spec import Spec
from ...core.types import FLOATS
from ...problems.activation import Gate
from ...problems.moe import Moe, MoeBackward, MoeBackwardCall, MoeCall, MoeGradients, MoeSaved
from . import isa, operands
from .operands import Array, Operand, operand, rows


class Layout(NamedTuple):
    sizes: tuple[int, int, int, int, int]
    gate: Gate
    hidden: Array
    gate_up: Operand
    down: Operand
    expert_ids: Array
    expert_weights: Array
    gate_up_bias: Array | None
    down_bias: Array | None
    pre_activation: Array
    quantizes: bool
    dst: Array  # Or its gradient.
    gradients: Sequence[Array | None]


def objections(family: str, p: Moe) -> Iterator[str]:
    yield from isa.objections(family, p.device)
    if p.hidden.type not in FLOATS:
        yield f"{Reason.DATATYPE}: hidden is {p.hidden.type}"
    yield from operands.objections("gate_up", p.gate_up)
    yield from operands.objections("down", p.down)
    if p.gate_up.data.type.bits == 4 and not operand(p.gate_up.mT).along_k and p.sizes.intermediate % 2:
        yield f"{Reason.SHAPE}: the halves of 4-bit gate_up share a byte"


def forward_objections(family: str, p: Moe) -> Iterator[str]:
    yield from objections(family, p)
    yield from isa.alignment_objections(family, p)
    yield from operands.dynamic_objections(p.gate_up_dynamic)
    if p.gate_up_dynamic != p.down_dynamic:
        yield f"{Reason.SCALES}: the two products quantize their activations differently"


def backward_objections(family: str, problem: MoeBackward) -> Iterator[str]:
    yield from objections(family, problem.forward)
    yield from isa.alignment_objections(family, problem)


def plan_forward(family: str, p: Moe) -> Program:
    forward = _native(family, p, p.dst, ()).forward

    def run(dst: Tensor, call: MoeCall[Tensor], saved: MoeSaved[Tensor] | None) -> None:
        routing = call.expert_ids, call.expert_weights
        forward(dst, saved, call.hidden, call.gate_up, call.down, *routing, call.gate_up_bias, call.down_bias)

    return Program(run)


def plan_backward(family: str, problem: MoeBackward) -> Program:
    backward = _native(family, problem.forward, problem.grad_dst, problem.gradients).backward

    def run(gradients: MoeGradients[Tensor], given: MoeBackwardCall[Tensor]) -> None:
        call = given.forward
        backward(
            gradients,
            given.grad,
            given.saved,
            call.hidden,
            call.gate_up,
            call.down,
            call.expert_weights,
            call.down_bias,
        )

    return Program(run)


def _native(family: str, p: Moe, dst: Spec, gradients: Sequence[Spec | None]) -> Any:
    layout = Layout(
        p.sizes,
        p.gate,
        rows(p.hidden),
        operand(p.gate_up.mT),
        operand(p.down.mT),
        rows(p.expert_ids),
        rows(p.expert_weights),
        p.gate_up_bias and rows(p.gate_up_bias),
        p.down_bias and rows(p.down_bias),
        rows(p.saved.pre_activation),
        p.gate_up_dynamic is not None,
        rows(dst),
        [gradient and rows(gradient) for gradient in gradients],
    )
    return isa.native.Moe(isa.index(family), layout, operands.host(faults.BAD_EXPERT_ID))


FORWARD = tuple(
    Implementation(f"{family}:fused", partial(forward_objections, family), partial(plan_forward, family))
    for family in isa.FAMILIES
)
BACKWARD = tuple(
    Implementation(f"{family}:fused", partial(backward_objections, family), partial(plan_backward, family))
    for family in isa.FAMILIES
)
