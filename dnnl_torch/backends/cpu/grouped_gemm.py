"""Grouped GEMM on the C++ kernels."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ...core import faults
from ...core.chain import Step
from ...core.dispatch import Implementation, Program
from ...core.errors import Reason
from ...core.types import F64, S8, S32, U8
from ...problems.grouped_gemm import GemmSizes, GroupedGemm
from . import chain, isa, operands
from .operands import Array, Operand, Quantization

EXACT_DEPTH = 1 << 15
"""Up to this K, no sum of products of bytes can leave s32."""


class Layout(NamedTuple):
    src: Operand
    weights: Operand
    offsets: Array | None
    dst: Array
    sizes: GemmSizes
    ragged_k: bool
    quantization: Quantization | None
    exact: bool


def objections(family: str, p: GroupedGemm) -> Iterator[str]:
    yield from isa.objections(family, p.device)
    yield from isa.alignment_objections(family, p)
    yield from operands.src_objections(p.src)
    yield from operands.weights_objections("weights", p.weights, may_permute=() if p.ragged_k else ("K", "N"))
    yield from operands.dynamic_objections(p.dynamic)
    yield from chain.objections(p.chain)
    if p.dst.type is F64:
        yield f"{Reason.DATATYPE}: dst is f64"
    if p.src.data.type.bits == 4 and not operands.operand(p.src).along_k:
        yield f"{Reason.TAG}: 4-bit src does not lie by rows"
    if p.ragged_k and 4 in (p.src.data.type.bits, p.weights.data.type.bits):
        yield f"{Reason.DATATYPE}: offsets could cut a byte of 4-bit data"
    if _must_be_exact(p) and not _can_be_exact(p):
        yield f"{Reason.DATATYPE}: exact sums take bytes to s32, by rows, with no zero points and K up to {EXACT_DEPTH}"


def _must_be_exact(p: GroupedGemm) -> bool:
    """Whether integers go to a type that would show the rounding of f32."""
    integers = not any(factor.data.type.is_float or factor.scales for factor in (p.src, p.weights))
    return integers and not p.dst.type.is_float and p.dst.type.bits >= 32


def _can_be_exact(p: GroupedGemm) -> bool:
    plain = all(factor.data.type in (S8, U8) and not factor.zero_points for factor in (p.src, p.weights))
    plain &= not p.weights.further_tables
    return plain and p.dst.type is S32 and not (p.ragged_k or p.chain or p.bias) and p.sizes.k <= EXACT_DEPTH


def plan(family: str, p: GroupedGemm) -> Program:
    layout = Layout(
        src=operands.operand(p.src, by_rows=p.dynamic is not None),
        weights=operands.operand(p.weights.mT),
        offsets=p.offsets and operands.rows(p.offsets),
        dst=operands.rows(p.dst),
        sizes=p.sizes,
        ragged_k=p.ragged_k,
        quantization=operands.quantization(p.dynamic),
        exact=_must_be_exact(p),
    )
    bias = (Step("binary", "add", beta=1.0, operands=(p.bias,), per_group=True),) if p.bias else ()
    steps = chain.native_chain(family, bias + p.chain, exact=layout.exact)
    native = isa.native.GroupedGemm(isa.index(family), layout, steps, operands.host(faults.BAD_OFFSET))
    return Program(native.run, operands.kernels(native.kernels()))


IMPLEMENTATIONS = tuple(
    Implementation(f"{family}:gemm", partial(objections, family), partial(plan, family)) for family in isa.FAMILIES
)
