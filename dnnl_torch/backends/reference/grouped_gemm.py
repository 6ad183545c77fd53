"""Grouped GEMM: an expert at a time, widened to the values that it stands for."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core import faults
from ...core.dispatch import Implementation
from ...core.spec import Spec
from ...core.types import F64
from ...problems.products import Dynamic, Factor, GroupedGemm
from .chain import apply_chain
from .conversion import convert, widen

Stored = tuple[Tensor, Tensor | None, Tensor | None]
"""A factor's data, scales and zero points."""


def grouped_gemm(
    p: GroupedGemm,
    dst: Tensor,
    src: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    src_scales: Tensor | None,
    weight_scales: Tensor | None,
    src_zero_points: Tensor | None,
    weight_zero_points: Tensor | None,
    operands: Sequence[Tensor] | None,
) -> None:
    _, m, k, n = p.sizes
    spans = spans_of(offsets.tolist(), k if p.cuts_k else m)
    types = (p.src.data.type, p.weights.data.type)
    exact = F64 in (*types, p.dst.type) or not any(type.is_float for type in types)
    dtype = torch.float64 if exact else torch.float32
    x = requantize(dequantize(p.src, (src, src_scales, src_zero_points), dtype), p.dynamic)
    stored = (weights, weight_scales, weight_zero_points)
    if p.cuts_k:
        w = dequantize(p.weights, stored, dtype)
        for group, span in enumerate(spans):
            dst[group] = convert(x[:, span] @ w[span], p.dst.type)
        return
    r, row_groups = x.new_zeros(m, n), offsets.new_zeros(m, dtype=torch.int64)
    for group, span in enumerate(spans):
        if span.start < span.stop:
            r[span] = x[span] @ dequantize(p.weights, stored, dtype, group)
            row_groups[span] = group
            if bias is not None:
                r[span] += bias[group].to(dtype)
    r = apply_chain(r, p.chain, operands, row_groups)
    r[spans[-1].stop :] = 0
    dst.copy_(convert(r, p.dst.type))


def spans_of(ends: list[int], limit: int) -> list[slice]:
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    for position, span in enumerate(spans):
        if not span.start <= span.stop <= limit:
            raise faults.error(faults.BAD_OFFSET, position, span.stop)
    return spans


def dequantize(factor: Factor, stored: Stored, dtype: torch.dtype, group: int = 0) -> Tensor:
    """scales * (data - zero_points), for one matrix of `factor`."""
    data, scales, zero_points = stored
    values = _matrix(data, factor.data, group, dtype)
    if factor.zero_points and zero_points is not None:
        values = values - _spread(
            _matrix(zero_points, factor.zero_points, group, dtype), factor.zero_point_block, values
        )
    if factor.scales and scales is not None:
        values = values * _spread(_matrix(scales, factor.scales, group, dtype), factor.scale_block, values)
    return values


def requantize(x: Tensor, dynamic: Dynamic | None) -> Tensor:
    """What is left of the rows of x once they have been quantized on the fly."""
    if dynamic is None or x.numel() == 0:
        return x
    runs = []
    for run in x.split(dynamic.block or x.shape[1], dim=1):
        scale = run.abs().amax(dim=1, keepdim=True) / dynamic.type.max
        quantized = convert(torch.where(scale == 0, 0, run / scale), dynamic.type)
        runs.append(scale * widen(quantized, dynamic.type, x.dtype))
    return torch.cat(runs, dim=1)


def _matrix(tensor: Tensor, spec: Spec, group: int, dtype: torch.dtype) -> Tensor:
    first, matrix = group * spec.strides[0], spec._replace(shape=spec.shape[-2:], strides=spec.strides[-2:])
    if matrix.numel == 0:
        return tensor.new_zeros(matrix.shape, dtype=dtype)
    tensor = tensor.view(spec.type.storage)
    if spec.type.bits == 4:
        skipped = first % 2
        pairs = tensor.as_strided(((skipped + matrix.span + 1) // 2,), (1,), tensor.storage_offset() + first // 2)
        tensor, first = torch.stack((pairs & 15, pairs >> 4), dim=1), skipped
    return widen(tensor.as_strided(matrix.shape, matrix.strides, tensor.storage_offset() + first), spec.type, dtype)


def _spread(entries: Tensor, block: tuple[int, int], like: Tensor) -> Tensor:
    for dim, step in enumerate(block):
        if step > 1:
            entries = entries.index_select(dim, torch.arange(like.shape[dim], device=like.device) // step)
    return entries


IMPLEMENTATIONS = (Implementation[GroupedGemm]("ref:any", lambda p: (), lambda p: functools.partial(grouped_gemm, p)),)
