"""binary: one function of two broadcast operands, then a chain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.algorithms import COMPARISONS, binary_algorithm
from ..core.chain import PostOp, Step, encode
from ..core.errors import InvalidArguments
from ..core.types import F32, F64, S64, U64, data_type
from ..problems.elementwise import DIMENSIONED, NUMBER, ZERO_DIM, checked_scales, describe_binary, result_dtype
from ..runtime.operator import can_skip_dispatcher
from ..runtime.replay import is_eager
from .elementwise import ElementwiseOperator, logical_dtype
from .gradients.chain import Stage, Wanted, backpropagate, by_operand, stages_of, wanted, working_dtype

_UNSCALED = (1.0, 1.0)
_NEED_NO_SOURCES = ("add", "sub", "select", *COMPARISONS)


def binary(
    src0: Tensor | float,
    src1: Tensor | float,
    alg: str,
    *,
    cond: Tensor | None = None,
    scales: tuple[float, float] = _UNSCALED,
    post_ops: Sequence[PostOp] = (),
    out_dtype: torch.dtype | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """alg(scales[0] * src0, scales[1] * src1), followed by `post_ops`, in one pass and with one rounding.

    Operands broadcast and promote as in PyTorch. select is src0 where `cond` holds, and src1 elsewhere.
    """
    key = None
    if is_eager():
        inputs, number = ((src0, src1), None) if isinstance(src1, Tensor) else ((src0,), repr(src1))
        attributes = alg, number, scales is _UNSCALED or repr(scales), out_dtype
        key, result = _BINARY.attempt(attributes, inputs if cond is None else (*inputs, cond), post_ops, out)
        if result is not None:
            return result

    words, operands, params = encode(post_ops)
    unscaled = (scales := checked_scales(scales)) == _UNSCALED
    alg, factors = binary_algorithm(alg), None if unscaled else scales
    if cond is not None and not isinstance(cond, Tensor):
        raise InvalidArguments(f"binary: cond is {cond!r:.60}; expected a tensor")
    if (moved := _on_one_device(src0, src1, cond)) is not None:
        key, (src0, src1, cond) = None, moved
    if not (isinstance(src0, Tensor) and isinstance(src1, Tensor)):
        src0, src1 = (each.item() if isinstance(each, np.generic) else each for each in (src0, src1))
        others = [out, cond, *(operands or ())]
        standings = *_standing(src0, "src0"), *_standing(src1, "src1")
        if out is None and out_dtype is None:
            out_dtype = result_dtype(alg, *standings)
        if unscaled and _is_constant(src0, src1) and can_skip_dispatcher(src0, *others):  # type: ignore[arg-type]
            src1 = float(src1)
        else:
            key, (src0, src1) = None, _as_tensors(src0, src1, others, out_dtype)
    return _BINARY.call(key, out, out_dtype, src0, src1, alg, cond, factors, words, operands, params)


def _on_one_device(*operands: Any) -> list[Any] | None:
    """As in PyTorch, a 0-D tensor on the CPU may stand beside tensors elsewhere. None if there is nothing to move."""
    away = [each for each in operands if isinstance(each, Tensor) and not each.is_cpu]
    moves = [isinstance(each, Tensor) and each.is_cpu and each.ndim == 0 for each in operands]
    if not (away and any(moves)):
        return None
    return [each.to(away[0].device) if move else each for each, move in zip(operands, moves, strict=True)]


def _is_constant(src0: object, src1: object) -> bool:
    """Whether src1 can be a float in the kernel's arguments, which spares the launch that fills a tensor."""
    return isinstance(src0, Tensor) and (
        isinstance(src1, float) or (isinstance(src1, int) and src0.is_floating_point())
    )


def _standing(operand: object, argument: str) -> tuple[torch.dtype, int]:
    if isinstance(operand, Tensor):
        return logical_dtype(operand), DIMENSIONED if operand.ndim else ZERO_DIM
    if isinstance(operand, int) and not S64.min <= operand <= U64.max:
        raise InvalidArguments(f"binary: {argument} is {operand}; expected an integer of at most 64 bits")
    for kind, dtype in ((bool, torch.bool), (int, torch.int64), (float, torch.float32)):
        if isinstance(operand, kind):
            return dtype, NUMBER
    raise InvalidArguments(f"binary: {argument} is {operand!r:.60}; expected a tensor or a number")


def _as_tensors(src0: Any, src1: Any, others: Sequence[Any], out_dtype: torch.dtype | str | None) -> list[Tensor]:
    """Numbers as 0-D tensors, of a type that loses nothing that the computation would keep."""
    tensors = [operand for operand in (src0, src1, *others) if isinstance(operand, Tensor)]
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


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    src0, src1, alg, cond, scales, ctx.post_ops, operands, ctx.post_params, _ = inputs
    ctx.alg, ctx.scales = binary_algorithm(alg), checked_scales(scales)
    ctx.due = wanted(src0, src0.requires_grad), wanted(src1, src1.requires_grad)
    if ctx.alg in _NEED_NO_SOURCES and not ctx.post_ops:
        src0 = src1 = None
    elif ctx.alg == "mul" and not ctx.post_ops:
        src0, src1 = src0 if ctx.due[1] else None, src1 if ctx.due[0] else None
    ctx.save_for_backward(src0, src1, cond, *(operands or ()))


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors  # Checkpointing allows one read.
    (*sources, cond), operands = saved[:3], saved[3:]
    work = working_dtype(grad, *ctx.due, *sources)

    def scaled(tensor: Any, scale: float, dtype: torch.dtype) -> Any:
        if tensor is None or scale == 1:
            return tensor
        return _BINARY.op(tensor, grad.new_ones((), dtype=work) * scale, "mul", out_dtype=dtype)

    first, second = (scaled(source, scale, work) for source, scale in zip(sources, ctx.scales, strict=True))
    due = [Wanted(d.shape, work) if d and scale != 1 else d for d, scale in zip(ctx.due, ctx.scales, strict=True)]
    head = Stage(Step("binary", ctx.alg), [second] if cond is None else [second, cond], due[1])
    stages = stages_of(grad, ctx.post_ops, operands, ctx.post_params, operands and ctx.needs_input_grad[6])
    first_grad, (second_grad, *grads) = backpropagate(grad, lambda: first, due[0], [head, *stages])
    source_grads = (
        d and scaled(g, scale, d.dtype)
        for g, scale, d in zip((first_grad, second_grad), ctx.scales, ctx.due, strict=True)
    )
    return *source_grads, None, None, None, None, by_operand(stages, grads) or None, None, None


_BINARY = ElementwiseOperator(
    "binary",
    'Tensor src0, Tensor src1, str alg, Tensor? cond=None, float[]? scales=None, str post_ops="", '
    "Tensor[]? post_operands=None, float[]? post_params=None, ScalarType? out_dtype=None",
    describe_binary,
    _remember,
    _gradients,
)
