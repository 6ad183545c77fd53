"""The sum that undoes a broadcast, in an order that no thread count can change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.spec import specify
from ..runtime.operator import define

_SERIAL = 1 << 15
"""PyTorch sums fewer elements than this on one thread."""


def sum_to(src: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`src` summed over the dimensions along which `shape` broadcasts to it, and rounded once."""
    return src.to(dtype) if tuple(shape) == tuple(src.shape) else _OPERATOR(src, shape, dtype)


def _sum_to(src: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    specify(src)  # PyTorch's own kernels would read freed storage.
    work = torch.float64 if torch.float64 in (src.dtype, dtype) else torch.float32
    target = (1,) * (src.ndim - len(shape)) + tuple(shape)
    dims = [dim for dim in range(src.ndim) if src.shape[dim] != target[dim]]
    for dim in dims:
        while src.is_cpu and src.numel() >= _SERIAL and src.shape[dim] > 1:
            src = _fold(src, dim, work)
    return _fake(src, shape, dtype).copy_((src.sum(dims, dtype=work) if dims else src).reshape(shape))


def _fold(src: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Add the second half of a dimension to the first."""
    half, odd = divmod(src.shape[dim], 2)
    folded = torch.ops.dnnl_torch.binary(src.narrow(dim, 0, half), src.narrow(dim, half, half), "add", out_dtype=dtype)
    if odd:
        folded.narrow(dim, 0, 1).add_(src.narrow(dim, -1, 1).to(dtype))
    return folded


def _fake(src: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return src.new_empty(shape, dtype=dtype)


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad.to(ctx.dtype).expand(ctx.shape), None, None


_OPERATOR = define(
    "_sum_to(Tensor src, SymInt[] shape, ScalarType dtype) -> Tensor", _sum_to, _fake, _remember, _backward
)
