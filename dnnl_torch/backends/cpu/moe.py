"""The expert layer on the C++ kernels: one native call forward, and one backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ...core import faults
from ...core.dispatch import Implementation, Program
from ...core.errors import Reason
from ...core.spec import Spec
from ...core.types import FLOATS
from ...problems.activation import Gate
from ...problems.factor import Factor
from ...problems.lora import Adapter
from ...problems.moe import Moe, MoeBackward, MoeSizes
from . import isa, operands
from .operands import Array, Operand, Quantization, operand, quantization, rows


class AdapterLayout(NamedTuple):
    a: Operand
    b: Operand
    rank: int
    scale: float


class Layout(NamedTuple):
    sizes: MoeSizes
    gate: Gate
    hidden: Array
    gate_up: Operand
    down: Operand
    gate_up_lora: AdapterLayout | None
    down_lora: AdapterLayout | None
    expert_ids: Array
    expert_weights: Array
    gate_up_bias: Array | None
    down_bias: Array | None
    pre_activation: Array
    dst: Array  # Or its gradient.
    gate_up_quantization: Quantization | None = None
    down_quantization: Quantization | None = None
    gradients: Sequence[Array | None] = ()


def objections(family: str, p: Moe) -> Iterator[str]:
    yield from isa.objections(family, p.device)
    if p.hidden.type not in FLOATS:
        yield f"{Reason.DATATYPE}: hidden is {p.hidden.type}"
    yield from operands.weights_objections("gate_up", p.gate_up, may_permute=("K",))
    yield from operands.weights_objections("down", p.down, may_permute=("K",))
    if p.gate_up.data.type.bits == 4 and not operand(p.gate_up.mT).along_k and p.sizes.intermediate % 2:
        yield f"{Reason.SHAPE}: the halves of 4-bit gate_up share a byte"


def forward_objections(family: str, p: Moe) -> Iterator[str]:
    yield from objections(family, p)
    yield from isa.alignment_objections(family, p)
    yield from operands.dynamic_objections(p.gate_up_dynamic)
    yield from operands.dynamic_objections(p.down_dynamic)


def backward_objections(family: str, problem: MoeBackward) -> Iterator[str]:
    yield from objections(family, problem.forward)
    yield from isa.alignment_objections(family, problem)


def plan_forward(family: str, p: Moe) -> Program:
    layout = _layout(p, p.dst)._replace(
        gate_up_quantization=quantization(p.gate_up_dynamic), down_quantization=quantization(p.down_dynamic)
    )
    native = isa.native.Moe(isa.index(family), layout, operands.host(faults.BAD_EXPERT_ID))
    return Program(native.forward, operands.kernels(native.forward_kernels()))


def plan_backward(family: str, p: MoeBackward) -> Program:
    layout = _layout(p.forward, p.grad_dst)._replace(gradients=[spec and rows(spec) for spec in p.gradients])
    native = isa.native.Moe(isa.index(family), layout, operands.host(faults.BAD_EXPERT_ID))
    return Program(native.backward, operands.kernels(native.backward_kernels()))


def _layout(p: Moe, dst: Spec) -> Layout:
    return Layout(
        sizes=p.sizes,
        gate=p.gate,
        hidden=rows(p.hidden),
        gate_up=operand(p.gate_up.mT),
        down=operand(p.down.mT),
        gate_up_lora=p.gate_up_lora and _adapter(p.gate_up_lora),
        down_lora=p.down_lora and _adapter(p.down_lora),
        expert_ids=rows(p.expert_ids),
        expert_weights=rows(p.expert_weights),
        gate_up_bias=p.gate_up_bias and rows(p.gate_up_bias),
        down_bias=p.down_bias and rows(p.down_bias),
        pre_activation=rows(p.saved.pre_activation),
        dst=rows(dst),
    )


def _adapter(lora: Adapter) -> AdapterLayout:
    return AdapterLayout(operand(Factor(lora.a.mT)), operand(Factor(lora.b.mT)), lora.rank, lora.scale)


FORWARD = tuple(
    Implementation(f"{family}:fused", partial(forward_objections, family), partial(plan_forward, family))
    for family in isa.FAMILIES
)
BACKWARD = tuple(
    Implementation(f"{family}:fused", partial(backward_objections, family), partial(plan_backward, family))
    for family in isa.FAMILIES
)
