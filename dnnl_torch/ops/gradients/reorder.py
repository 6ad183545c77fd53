"""The gradients of dst = chain(src_scales * (src - src_zero_points)) / dst_scales, composed of reorders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.spec import specify
from ...layout.tags import Tag
from ..reduction import sum_to
from .chain import chain_gradients, working_dtype

_ops = torch.ops.dnnl_torch


def remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    src, _, src_scales, dst_scales, zero_points, _, ctx.block, ctx.post_ops, operands, ctx.post_params, _ = inputs
    ctx.tag, ctx.dtype = str(Tag(specify(src, has_data=False).order)), src.dtype
    reads_src = ctx.post_ops or any(ctx.needs_input_grad[2:4])
    ctx.save_for_backward(src if reads_src else None, src_scales, dst_scales, zero_points, *(operands or ()))


def gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (src, src_scales, dst_scales, zero_points, *operands), needs = ctx.saved_tensors, ctx.needs_input_grad
    work = working_dtype(grad, src, src_scales, dst_scales, *operands)

    def scale(values: Tensor, dtype: torch.dtype = work, tag: str | None = None, **arguments: Any) -> Tensor:
        is_scaled = any(isinstance(value, Tensor) for value in arguments.values())
        return _ops.reorder(values, tag, block=ctx.block if is_scaled else None, out_dtype=dtype, **arguments)

    if src is None:
        return (scale(grad, ctx.dtype, ctx.tag, src_scales=src_scales, dst_scales=dst_scales) if needs[0] else None,)

    source = {"src_scales": src_scales, "src_zero_points": zero_points}
    src_grad = src_scales_grad = dst_scales_grad = None
    grad = scale(grad, dst_scales=dst_scales)
    chain = {"post_ops": ctx.post_ops, "post_operands": operands, "post_params": ctx.post_params}
    if needs[3]:
        dst_scales_grad = -_sum_blocks(
            grad * scale(src, dst_scales=dst_scales, **source, **chain), dst_scales, ctx.block
        )
    grad, operand_grads = chain_gradients(grad, lambda: scale(src, **source), **chain, needs=operands and needs[8])
    if needs[2]:
        src_scales_grad = _sum_blocks(grad * scale(src, src_zero_points=zero_points), src_scales, ctx.block)
    if needs[0]:
        src_grad = scale(grad, ctx.dtype, ctx.tag, src_scales=src_scales)
    return src_grad, None, src_scales_grad, dst_scales_grad, None, None, None, None, operand_grads or None


def _sum_blocks(terms: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor:
    """For each of `scales`, the sum of the terms that share it."""
    for dim, size in zip((-2, -1), block or (), strict=False):
        if scales.ndim and (count := scales.shape[dim]) not in (1, terms.shape[dim]):
            rows = terms.movedim(dim, -1)
            rows = torch.nn.functional.pad(rows, (0, count * size - rows.shape[-1])).unflatten(-1, (count, size))
            terms = sum_to(rows, (*rows.shape[:-1], 1), rows.dtype).squeeze(-1).movedim(-1, dim)
    return sum_to(terms, scales.shape, scales.dtype)
