"""PyTorch's matrix products, each as a grouped GEMM."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import post
from ..backends import ordered
from ..core.chain import encode
from ..core.dispatch import Run
from ..core.spec import ALIGNMENT, Spec, specify
from ..core.types import F32, S32
from ..problems.grouped_gemm import describe_grouped_gemm
from ..runtime.operator import allows_tf32
from .interception import Rule, planner, require
from .operands import number, require_floats

_plan = planner("grouped_gemm", describe_grouped_gemm, ordered.GROUPED_GEMM)


def _multiply(dst: Spec, src: Any, weights: Any, offsets: Any, tf32: bool, bias: Any = None, chain: Any = ()) -> Run:
    """run(dst, src, weights, offsets, bias, operands), in which only the tensors' data pointers count."""
    run = _plan(dst, tf32, src, weights, offsets, bias, *[None] * 6, *encode(chain), None, "", "")
    return lambda dst, a, b, ends, bias=None, operands=(): run(dst, a, b, ends, bias, None, None, None, None, operands)


def _require_factors(a: Tensor, b: Tensor, *ranks: int) -> None:
    require_floats(a, b)
    require(a.dtype is b.dtype and (a.ndim, b.ndim) == ranks, "matrices of one type")


def _even_groups(groups: int, rows: int, device: torch.device) -> tuple[Spec, Callable[[], Tensor]]:
    """The offsets, and how to make them. Kept in a GPU's plan, they would be tied to one stream or graph."""
    make = functools.partial(torch.arange, rows, (groups + 1) * rows, rows, dtype=torch.int32, device=device)
    kept = make() if device.type == "cpu" else None
    return Spec.dense((groups,), S32, device), make if kept is None else lambda: kept


def _one_group(a: Tensor, b: Tensor, bias: Tensor | None = None, chain: Any = ()) -> Run:
    _require_factors(a, b, 2, 2)
    dst = Spec.dense((len(a), b.shape[1]), specify(a).type, a.device)
    ends, make_ends = _even_groups(1, len(a), a.device)
    allocate, multiply = dst.allocator(), _multiply(dst, a, b[None], ends, allows_tf32(a), bias, chain)

    def run(a: Tensor, b: Tensor, *extras: Any) -> Tensor:
        multiply(result := allocate(), a, b, make_ends(), *extras)
        return result

    return run


def _addmm(addend: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Run:
    _require_factors(a, b, 2, 2)
    require_floats(a, addend)
    require(addend.dtype is a.dtype, "an addend of the matrices' type")
    spread = specify(addend).broadcast_to((len(a), b.shape[1]), "input")
    beta, alpha = number(beta, F32), number(alpha, F32)
    require(alpha, "a product to compute")
    if alpha == beta == 1 and spread.strides[0] == 0:
        run = _one_group(a, b, addend.expand(spread.shape)[:1])
        return lambda addend, a, b: run(a, b, addend)
    scaled, added = [post.binary("mul", alpha)] * (alpha != 1), [post.sum(addend, beta)] * (beta != 0)
    run = _one_group(a, b, None, [*scaled, *added])  # With beta = 0, a NaN in the addend does not count.
    return lambda addend, a, b: run(a, b, None, (addend,) if beta else ())


def _batched(a: Tensor, b: Tensor, row_stride: int | None = None) -> Run:
    _require_factors(a, b, 3, 3)
    (groups, m, k), n, src = a.shape, b.shape[2], specify(a)
    row_stride = row_stride or n
    dst = Spec((groups, m, n), (m * row_stride, row_stride, 1), src.type, a.device)
    stacked = 1 in (groups, m) or a.stride(0) == m * a.stride(1)
    rows = a.view(groups * m, k) if stacked else Spec.dense((groups * m, k), src.type, a.device)
    ends, make_ends = _even_groups(groups, m, a.device)
    flat = dst._replace(shape=(groups * m, n), strides=dst.strides[1:])
    allocate, multiply = dst.allocator(), _multiply(flat, rows, b, ends, allows_tf32(a))

    def run(a: Tensor, b: Tensor, *unused: None) -> Tensor:
        multiply(result := allocate(), a if stacked else a.contiguous(), b, make_ends())
        return result

    return run


def _suits_grouped_mm(matrix: Tensor) -> bool:
    """PyTorch refuses other layouts."""
    *_, rows, columns = matrix.shape
    *_, down, across = matrix.stride()
    lead = across if down == 1 and across >= rows else down if across == 1 and down >= columns else None
    aligned = matrix.is_cpu or matrix.data_ptr() % ALIGNMENT == 0
    return aligned and lead is not None and lead * matrix.itemsize % ALIGNMENT == 0


def _grouped_mm(a: Tensor, b: Tensor, offsets: Any = None, bias: Any = None, out_dtype: Any = None) -> Run:
    require({a.ndim, b.ndim} <= {2, 3} and bias is None and out_dtype in (None, a.dtype), "a call that PyTorch takes")
    _require_factors(a, b, a.ndim, b.ndim)
    require(_suits_grouped_mm(a) and _suits_grouped_mm(b), "layouts that PyTorch takes")
    m, n, lanes = a.shape[-2], b.shape[-1], ALIGNMENT // a.itemsize
    padded = -(-n // lanes) * lanes
    if offsets is None:
        return _batched(a, b, padded)
    require(offsets.dtype is torch.int32 and offsets.ndim == 1 and 2 in (a.ndim, b.ndim), "offsets that PyTorch takes")
    shape, strides = ((len(offsets), m, n), (m * padded, padded, 1)) if a.ndim == b.ndim else ((m, n), (padded, 1))
    dst, cuts_columns = Spec(shape, strides, specify(a).type, a.device), a.ndim == 3
    factors = (dst.mT, b.mT, a.mT) if cuts_columns else (dst, a, b)
    allocate, multiply = dst.allocator(), _multiply(*factors, offsets, allows_tf32(a))

    def run(a: Tensor, b: Tensor, offsets: Tensor, *unused: Any) -> Tensor:
        multiply(result := allocate(), *((b, a) if cuts_columns else (a, b)), offsets)
        return result

    return run


RULES: dict[str, Rule] = {"mm": _one_group, "addmm": _addmm, "bmm": _batched, "_grouped_mm": _grouped_mm}
