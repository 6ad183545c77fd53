"""Grouped GEMM: an expert at a time, widened to the values that it stands for."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...core import faults
from ...core.dispatch import Implementation, Program
from ...core.spec import Spec
from ...core.types import F64
from ...formats.format import Dynamic
from ...formats.stored import Stored, dequantize, spread, with_tables
from ...problems.factor import Factor
from ...problems.grouped_gemm import GroupedGemm, GroupedGemmCall
from .chain import apply_chain
from .conversion import convert, widen


@torch.no_grad()
def grouped_gemm(p: GroupedGemm, dst: Tensor, call: GroupedGemmCall[Tensor]) -> None:
    _, m, k, n = p.sizes
    spans = spans_of(call.offsets, k if p.ragged_k else m)
    types = (p.src.data.type, p.weights.data.type)
    exact = F64 in (*types, p.dst.type) or not any(type.is_float for type in types)
    dtype = torch.float64 if exact else torch.float32
    x = requantize(values_of(p.src, call.src, dtype), p.dynamic)
    if p.ragged_k:
        w = values_of(p.weights, call.weights, dtype)
        for group, span in enumerate(spans):
            dst[group] = convert(x[:, span] @ w[span], p.dst.type)
        return
    r, row_groups = x.new_zeros(m, n), x.new_zeros(m, dtype=torch.int64)
    for group, span in enumerate(spans):
        if span.start < span.stop:
            r[span] = x[span] @ values_of(p.weights, call.weights, dtype, group)
            row_groups[span] = group
            if p.bias and call.bias is not None:
                r[span] += p.bias.view(call.bias)[group].to(dtype)
    specs = (spec for step in p.chain for spec in step.operands)
    operands = [spec.view(operand) for spec, operand in zip(specs, call.chain.post_operands or (), strict=True)]
    r = apply_chain(r, p.chain, operands, row_groups)
    r[spans[-1].stop :] = 0
    p.dst.view(dst).copy_(convert(r, p.dst.type))


def spans_of(offsets: Tensor | None, limit: int) -> list[slice]:
    ends = [limit] if offsets is None else offsets.tolist()
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    for position, span in enumerate(spans):
        if not span.start <= span.stop <= limit:
            raise faults.error(faults.BAD_OFFSET, position, span.stop)
    return spans


def values_of(factor: Factor, stored: Stored[Tensor], dtype: torch.dtype, group: int = 0) -> Tensor:
    """What one matrix of `factor` stands for."""
    codes, tables = _matrix(stored.data, factor.data, group, dtype), {}
    for name, spec in factor.tables.items():
        entries = _matrix(getattr(stored, name), spec, group, spec.type.storage if name == "permutation" else dtype)
        tables[name] = spread(entries, codes.shape, factor.block(name))
    return dequantize(with_tables(codes, tables))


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


IMPLEMENTATIONS = (
    Implementation[GroupedGemm]("ref:any", lambda p: (), lambda p: Program(functools.partial(grouped_gemm, p))),
)
