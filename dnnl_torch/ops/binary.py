"""binary: one function of two broadcast operands, then a chain."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends import ordered
from ..core.algorithms import COMPARISONS, binary_algorithm
from ..core.chain import PostOp, Step, encode
from ..core.dispatch import Primitive
from ..core.errors import InvalidArguments
from ..core.records import leaves, replaced
from ..core.types import F32, F64, S64, U64, data_type
from ..problems.elementwise import (
    DIMENSIONED,
    NUMBER,
    ZERO_DIM,
    BinaryCall,
    ResultType,
    checked_scales,
    describe_binary,
    result_dtype,
)
from ..runtime.autograd import Gradients, Saved
from ..runtime.library import register
from ..runtime.operator import can_skip_dispatcher, needs_gradient
from ..runtime.signature import Signature
from .elementwise import ElementwiseOperator, logical_dtype
from .gradients.chain import Stage, Wanted, backpropagate, by_operand, stages_of, working_dtype

Call = BinaryCall[Tensor]
Operand = Tensor | float

_NEED_NO_SOURCES = ("add", "sub", "select", *COMPARISONS)


def binary(
    src0: Tensor | float,
    src1: Tensor | float,
    alg: str,
    *,
    cond: Tensor | None = None,
    scales: tuple[float, float] | None = None,
    post_ops: Sequence[PostOp] = (),
    out_dtype: torch.dtype | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """alg(scales[0] * src0, scales[1] * src1), followed by `post_ops`, in one pass and with one rounding.

    Operands broadcast and promote as in PyTorch. select is src0 where `cond` holds, and src1 elsewhere.
    """
    if isinstance(src1, Tensor):
        return BINARY_OPERATOR(BinaryCall(src0, src1, alg, cond, scales, encode(post_ops), out_dtype), out)  # type: ignore[arg-type]
    return BINARY_OPERATOR(BinaryCall(src0, None, alg, cond, scales, encode(post_ops), out_dtype, src1), out)  # type: ignore[arg-type]


def _moved_operands(call: Call) -> dict[str, Tensor]:
    """As in PyTorch, a 0-D tensor on the CPU may stand beside tensors elsewhere. These are its copies there."""
    operands = {name: each for name in ("src0", "src1", "cond") if isinstance(each := getattr(call, name), Tensor)}
    away = [each.device for each in operands.values() if not each.is_cpu]
    return {name: each.to(away[0]) for name, each in operands.items() if away and each.is_cpu and each.ndim == 0}


def _with_numbers_settled(call: Call, out: Tensor | None) -> Call:
    """Each source that is a number becomes a 0-D tensor, unless the kernel can have it as a constant."""
    given: tuple[Any, Any] = call.src0, call.number if call.src1 is None else call.src1
    src0, src1 = (each.item() if isinstance(each, np.generic) else each for each in given)
    ranks, out_dtype = (*_promotion_rank(src0, "src0"), *_promotion_rank(src1, "src1")), call.out_dtype
    if out is None and out_dtype is None:
        out_dtype = result_dtype(call.alg, *ranks)
    tensors = leaves([src0, src1, out, call.cond, call.chain], Tensor)
    if (
        call.scales is None
        and _is_constant(src0, src1)
        and can_skip_dispatcher(*tensors)
        and not needs_gradient(*tensors)
    ):
        return replaced(call, number=float(src1), out_dtype=out_dtype)
    src0, src1 = _as_tensors(src0, src1, tensors, out_dtype)
    return replaced(call, src0=src0, src1=src1, number=None, out_dtype=out_dtype)


def _is_constant(src0: object, src1: object) -> bool:
    """Whether src1 can be a float in the kernel's arguments, which spares the launch that fills a tensor."""
    return isinstance(src0, Tensor) and (
        isinstance(src1, float) or (isinstance(src1, int) and src0.is_floating_point())
    )


def _promotion_rank(operand: object, argument: str) -> tuple[torch.dtype, int]:
    if isinstance(operand, Tensor):
        return logical_dtype(operand), DIMENSIONED if operand.ndim else ZERO_DIM
    if isinstance(operand, int) and not S64.min <= operand <= U64.max:
        raise InvalidArguments(f"binary: {argument} is {operand}; expected an integer of at most 64 bits")
    for kind, dtype in ((bool, torch.bool), (int, torch.int64), (float, torch.float32)):
        if isinstance(operand, kind):
            return dtype, NUMBER
    raise InvalidArguments(f"binary: {argument} is {operand!r:.60}; expected a tensor or a number")


def _as_tensors(src0: Operand, src1: Operand, tensors: Sequence[Tensor], out_dtype: ResultType) -> list[Tensor]:
    """Numbers as 0-D tensors, of a type that loses nothing that the computation would keep."""
    if not tensors:
        raise InvalidArguments(f"binary: src0 is {src0!r} and src1 is {src1!r}; expected a tensor among the operands")
    source = logical_dtype(tensors[0]) if isinstance(src0, Tensor) or isinstance(src1, Tensor) else torch.int64
    double = out_dtype is not None and data_type(out_dtype, "binary: out_dtype") is F64

    def as_tensor(number: float) -> Tensor:
        if isinstance(number, float) or source.is_floating_point:
            dtype = torch.float64 if double else working_dtype(*tensors)
            if dtype is torch.float32 and abs(number) > F32.max:
                number = math.copysign(math.inf, number)
        else:
            dtype = next(row.storage for row in (data_type(source), S64, U64) if row.min <= number <= row.max)
        return torch.full((), number, dtype=dtype, device=tensors[0].device)

    return [operand if isinstance(operand, Tensor) else as_tensor(operand) for operand in (src0, src1)]


class _Gradients(Gradients[Call]):
    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        alg, sources = binary_algorithm(call.alg), ["src0", "src1"]
        if alg in _NEED_NO_SOURCES and not call.chain.post_ops:
            sources = []
        elif alg == "mul" and not call.chain.post_ops:
            sources = [kept for kept, other in (("src0", "src1"), ("src1", "src0")) if other in needs]
        return *sources, "cond", "post_operands"

    def backward(self, saved: Saved[Call], grad: Tensor) -> Mapping[str, Tensor | None]:
        call, (scale0, scale1) = saved.call, checked_scales(saved.call.scales)
        due0, due1 = (
            Wanted(saved.specs[name].shape, saved.dtypes[name]) if name in saved.needs else None
            for name in ("src0", "src1")
        )
        work = working_dtype(grad, due0, due1, call.src0, call.src1)

        def scaled(tensor: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
            """A source that was not kept stays None."""
            if tensor is None or scale == 1:
                return tensor
            return binary(tensor, grad.new_ones((), dtype=work) * scale, "mul", out_dtype=dtype)

        def before_scaling(due: Wanted | None, scale: float) -> Wanted | None:
            return Wanted(due.shape, work) if due and scale != 1 else due

        first, second = scaled(call.src0, scale0, work), scaled(call.src1, scale1, work)  # type: ignore[arg-type]
        operands = [second] if call.cond is None else [second, call.cond]
        head = Stage(Step("binary", binary_algorithm(call.alg)), operands, before_scaling(due1, scale1))
        stages = stages_of(grad, call.chain, saved.needs)
        grad0, (grad1, *grads) = backpropagate(grad, lambda: first, before_scaling(due0, scale0), [head, *stages])
        found = by_operand(stages, grads)
        for name, due, source_grad, scale in (("src0", due0, grad0, scale0), ("src1", due1, grad1, scale1)):
            if due and source_grad is not None:
                found[name] = scaled(source_grad, scale, due.dtype)
        return found


class _Binary(ElementwiseOperator[Call]):
    name = "binary"
    out_name = "_binary_out"
    signature = Signature(BinaryCall)
    primitive = Primitive("binary", describe_binary, ordered.WALK)
    gradients = _Gradients()

    def first_call(self, call: Call, out: Tensor | None, key: Hashable) -> Tensor:
        scales = checked_scales(call.scales)
        call = replaced(call, alg=binary_algorithm(call.alg), scales=None if scales == (1.0, 1.0) else scales)
        if call.cond is not None and not isinstance(call.cond, Tensor):
            raise InvalidArguments(f"binary: cond is {call.cond!r:.60}; expected a tensor")
        if moved := _moved_operands(call):
            call, key = replaced(call, **moved), None
        if not isinstance(call.src0, Tensor) or call.src1 is None:
            call = _with_numbers_settled(call, out)
            key = None if call.number is None else key  # A warm call runs on the tensors that it is given.
        return super().first_call(call, out, key)


BINARY_OPERATOR = register(_Binary())
