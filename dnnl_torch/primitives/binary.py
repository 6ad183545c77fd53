"""binary: one function of two broadcast operands, then a chain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import ordered
from ..core.algorithms import COMPARISONS, binary_algorithm
from ..core.chain import PostOp, Step, encode
from ..core.dispatch import Primitive
from ..core.elementwise import DIMENSIONED, NUMBER, ZERO_DIM, checked_scales, describe_binary, result_dtype
from ..core.errors import InvalidArguments
from ..core.types import F32, S64, U64, data_type
from .chain_gradients import Stage, Wanted, backpropagate, by_operand, stages_of, wanted, working_dtype
from .operator import can_skip_dispatcher, define
from .out import check_overlap, define_out, name_operands

_PRIMITIVE = Primitive("binary", describe_binary, ordered.ELEMENTWISE)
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
    words, operands, params = encode(post_ops)
    factors = None if type(scales) is tuple and scales == _UNSCALED else checked_scales(scales)
    constant = _constant(src0, src1) if not isinstance(src1, Tensor) and factors is None else None
    inputs: list[Any] = [src0, src1 if constant is None else None, cond, *(operands or ())]
    if out is None and src0 is not None and src1 is not None and can_skip_dispatcher(*inputs):
        second = src1 if constant is None else constant
        return _kernel(src0, second, alg, cond, factors, words, operands, params, out_dtype)

    alg, dtype = binary_algorithm(alg), None if out_dtype is None else data_type(out_dtype, "out_dtype").dtype
    if not isinstance(cond, Tensor | None):
        raise InvalidArguments(f"binary: cond is {cond!r}; expected a tensor")
    if not (isinstance(src0, Tensor) and isinstance(src1, Tensor)):
        if out is None and dtype is None:
            dtype = result_dtype(alg, *_standing(src0, "src0"), *_standing(src1, "src1"))
        src0, src1 = inputs[:2] = _as_tensors(src0, src1, [out, *inputs[2:]], dtype)
    arguments = src0, src1, alg, cond, factors, words, operands, params, dtype
    if out is not None:
        _write(out, inputs, *arguments)
        return out
    return (_kernel if can_skip_dispatcher(*inputs) else _OPERATOR)(*arguments)


def _constant(src0: object, src1: object) -> float | None:
    """src1 as a constant of the kernel, where a float says all that there is to say about it."""
    if isinstance(src1, int) and isinstance(src0, Tensor) and src0.is_floating_point() and S64.min <= src1 <= U64.max:
        return float(src1)
    return float(src1) if isinstance(src1, float) else None


def _standing(operand: object, argument: str) -> tuple[torch.dtype, int]:
    if isinstance(operand, Tensor):
        return operand.dtype, DIMENSIONED if operand.ndim else ZERO_DIM
    for kind, dtype in ((bool, torch.bool), (int, torch.int64), (float, torch.float32)):
        if isinstance(operand, kind):
            return dtype, NUMBER
    raise InvalidArguments(f"binary: {argument} is {operand!r}; expected a tensor or a number")


def _as_tensors(src0: Any, src1: Any, others: Sequence[Any], dtype: torch.dtype | None) -> list[Tensor]:
    """Numbers as 0-D tensors, of a type that loses nothing that the computation would keep."""
    tensors = [operand for operand in (src0, src1, *others) if isinstance(operand, Tensor)]
    if not tensors:
        raise InvalidArguments(f"binary: src0 is {src0!r} and src1 is {src1!r}; expected a tensor among the operands")
    like = tensors[0]
    floating = torch.float64 if dtype is torch.float64 else working_dtype(*tensors)

    def as_tensor(number: Any, argument: str) -> Tensor:
        if _standing(number, argument)[1] != NUMBER:
            return number
        if isinstance(number, int) and not S64.min <= number <= U64.max:
            raise InvalidArguments(f"binary: {argument} is {number}; expected an integer of at most 64 bits")
        if isinstance(number, float) or (like.is_floating_point() and (like is src0 or like is src1)):
            overflows = floating is torch.float32 and abs(number) > F32.max
            value = math.copysign(math.inf, number) if overflows else float(number)
            return torch.full((), value, dtype=floating, device=like.device)
        holder = next(
            row for row in (data_type(like.dtype), S64, U64) if not row.is_float and row.min <= number <= row.max
        )
        return torch.full((), number, dtype=holder.storage, device=like.device)

    return [as_tensor(src0, "src0"), as_tensor(src1, "src1")]


def _kernel(
    src0: Any,
    src1: Any,
    alg: str,
    cond: Tensor | None = None,
    scales: Sequence[float] | None = None,
    post_ops: str = "",
    post_operands: Sequence[Tensor] | None = None,
    post_params: Sequence[float] | None = None,
    out_dtype: torch.dtype | str | None = None,
) -> Tensor:
    plan = _PRIMITIVE.plan(None, src0, src1, alg, cond, scales, post_ops, post_operands, post_params, out_dtype)
    dst = plan.problem.dst.empty()
    sources = (src0,) if type(src1) is float else (src0, src1)
    plan.run(dst, *sources, *(() if cond is None else (cond,)), *(post_operands or ()))
    return dst


def _fake(*arguments: Any) -> Tensor:
    return _PRIMITIVE.describe(None, *arguments, *_DEFAULTS[len(arguments) - 3 :]).dst.empty()


def _kernel_out(out: Tensor, *arguments: Any) -> None:
    src0, src1, _, cond, _, _, post_operands, _, _ = arguments
    plan = _PRIMITIVE.plan(out, *arguments)
    inputs = {"src0": src0, "src1": src1, "cond": cond, **name_operands(post_operands)}
    check_overlap("binary", out, inputs)
    plan.run(out, *[operand for operand in inputs.values() if isinstance(operand, Tensor)])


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
    (*sources, cond), operands = ctx.saved_tensors[:3], ctx.saved_tensors[3:]
    work = working_dtype(grad, *ctx.due, *sources)

    def scaled(tensor: Any, scale: float, dtype: torch.dtype) -> Any:
        if tensor is None or scale == 1:
            return tensor
        return _OPERATOR(tensor, grad.new_ones((), dtype=work) * scale, "mul", out_dtype=dtype)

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


_DEFAULTS = None, None, "", None, None, None
_OPERATOR = define(
    'binary(Tensor src0, Tensor src1, str alg, Tensor? cond=None, float[]? scales=None, str post_ops="", '
    "Tensor[]? post_operands=None, float[]? post_params=None, ScalarType? out_dtype=None) -> Tensor",
    _kernel,
    _fake,
    _remember,
    _gradients,
)
_write = define_out(
    "binary",
    "Tensor src0, Tensor src1, str alg, Tensor? cond, float[]? scales, str post_ops, Tensor[]? post_operands, "
    "float[]? post_params, ScalarType? out_dtype",
    _kernel_out,
    _PRIMITIVE.describe,
)
