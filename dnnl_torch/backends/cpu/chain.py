"""Chains as the C++ kernels take them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.chain import Chain, Step
from ...core.errors import Reason
from . import isa


def objections(chain: Chain) -> Iterator[str]:
    for step in chain:
        for operand in step.operands:
            if operand.type.bits < 8:
                yield f"{Reason.DATATYPE}: the operand of {step.alg} is {operand.type}, which has 4 bits"


def native_chain(family: str, chain: Chain, *, exact: bool = False) -> Any:
    """A C++ Chain, which computes in f32, or in saturating s32 if `exact`.

    An operand's last two strides are its row's and its column's.
    """
    return isa.native.Chain(isa.index(family), [_encode(step) for step in chain], exact)


def _encode(step: Step) -> tuple[Any, ...]:
    operands = [
        (operand.type.code, *(0, 0, *operand.strides)[-2:], step.per_group and position == 0)
        for position, operand in enumerate(step.operands)
    ]
    return step.kind, step.alg, float(step.alpha), float(step.beta), operands
