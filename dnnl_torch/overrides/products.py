"""PyTorch's matrix products, each as a grouped GEMM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import post
from ..core.chain import NO_CHAIN, EncodedChain, PostOp, encode
from ..core.spec import ALIGNMENT, Spec, spec_of
from ..core.types import F32, S32
from ..formats.stored import Stored
from ..ops.grouped_gemm import GROUPED_GEMM
from ..problems.grouped_gemm import GroupedGemmCall
from .interception import Rule, Serve, planned, require
from .operands import number, require_floats

Operand = Tensor | Spec


def _call(
    src: Operand, weights: Tensor, offsets: Operand, bias: Tensor | None = None, chain: EncodedChain[Tensor] = NO_CHAIN
) -> GroupedGemmCall[Any]:
    """A plan reads only the addresses of a call's tensors, so it can be made for views and run on their bases."""
    return GroupedGemmCall(Stored(src), Stored(weights), offsets, bias, chain=chain)


def _require_factors(a: Tensor, b: Tensor, *ranks: int) -> None:
    require_floats(a, b)
    require(a.dtype is b.dtype and (a.ndim, b.ndim) == ranks, "matrices of one type")


def _even_groups(groups: int, rows: int, device: torch.device) -> tuple[Spec, Callable[[], Tensor]]:
    """The offsets, and how to make them. Kept in a GPU's plan, they would be tied to one stream or graph."""
    make = functools.partial(torch.arange, rows, (groups + 1) * rows, rows, dtype=torch.int32, device=device)
    kept = make() if device.type == "cpu" else None
    return Spec.dense((groups,), S32, device), make if kept is None else lambda: kept


def _one_group(a: Tensor, b: Tensor, bias: Tensor | None = None, post_ops: Sequence[PostOp] = ()) -> Serve:
    _require_factors(a, b, 2, 2)
    dst = Spec.dense((len(a), b.shape[1]), spec_of(a).type, a.device)
    ends, make_ends = _even_groups(1, len(a), a.device)
    allocate, multiply = dst.allocator(), planned(GROUPED_GEMM, _call(a, b[None], ends, bias, encode(post_ops)), dst)

    def run(a: Tensor, b: Tensor, bias: Tensor | None = None, chain: EncodedChain[Tensor] = NO_CHAIN) -> Tensor:
        multiply(result := allocate(), _call(a, b, make_ends(), bias, chain))
        return result

    return run


def _addmm(addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Serve:
    _require_factors(a, b, 2, 2)
    require_floats(a, addend)
    require(addend.dtype is a.dtype, "an addend of the matrices' type")
    spread = spec_of(addend).broadcast_to((len(a), b.shape[1]), "input")
    beta, alpha = number(beta, F32), number(alpha, F32)
    require(alpha, "a product to compute")
    if alpha == beta == 1 and spread.strides[0] == 0:
        run = _one_group(a, b, addend.expand(spread.shape)[:1])
        return lambda addend, a, b: run(a, b, addend)
    scaled = [post.binary("mul", alpha)] if alpha != 1 else []
    added = [post.sum(addend, beta)] if beta else []  # With beta = 0, a NaN in the addend does not count.
    run = _one_group(a, b, None, [*scaled, *added])
    return lambda addend, a, b: run(a, b, None, EncodedChain(post_operands=[addend] if beta else None))


def _batched(a: Tensor, b: Tensor, row_stride: int | None = None) -> Serve:
    _require_factors(a, b, 3, 3)
    (groups, m, k), n, src = a.shape, b.shape[2], spec_of(a)
    row_stride = row_stride or n
    dst = Spec((groups, m, n), (m * row_stride, row_stride, 1), src.type, a.device)
    stacked = 1 in (groups, m) or a.stride(0) == m * a.stride(1)
    rows = a.view(groups * m, k) if stacked else Spec.dense((groups * m, k), src.type, a.device)
    ends, make_ends = _even_groups(groups, m, a.device)
    flat = dst._replace(shape=(groups * m, n), strides=dst.strides[1:])
    allocate, multiply = dst.allocator(), planned(GROUPED_GEMM, _call(rows, b, ends), flat)

    def run(a: Tensor, b: Tensor, *unused: None) -> Tensor:
        multiply(result := allocate(), _call(a if stacked else a.contiguous(), b, make_ends()))
        return result

    return run


def _suits_grouped_mm(matrix: Tensor) -> bool:
    """PyTorch refuses other layouts."""
    *_, rows, columns = matrix.shape
    *_, down, across = matrix.stride()
    lead = across if down == 1 and across >= rows else down if across == 1 and down >= columns else None
    aligned = matrix.is_cpu or matrix.data_ptr() % ALIGNMENT == 0
    return aligned and lead is not None and lead * matrix.itemsize % ALIGNMENT == 0


def _grouped_mm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Serve:
    require({a.ndim, b.ndim} <= {2, 3} and bias is None and out_dtype in (None, a.dtype), "a call that PyTorch takes")
    _require_factors(a, b, a.ndim, b.ndim)
    require(_suits_grouped_mm(a) and _suits_grouped_mm(b), "layouts that PyTorch takes")
    m, n, lanes = a.shape[-2], b.shape[-1], ALIGNMENT // a.itemsize
    padded = -(-n // lanes) * lanes
    if offsets is None:
        return _batched(a, b, padded)
    require(offsets.dtype is torch.int32 and offsets.ndim == 1 and 2 in (a.ndim, b.ndim), "offsets that PyTorch takes")
    shape, strides = ((len(offsets), m, n), (m * padded, padded, 1)) if a.ndim == b.ndim else ((m, n), (padded, 1))
    dst, cuts_columns = Spec(shape, strides, spec_of(a).type, a.device), a.ndim == 3
    call, written = (_call(b.mT, a.mT, offsets), dst.mT) if cuts_columns else (_call(a, b, offsets), dst)
    allocate, multiply = dst.allocator(), planned(GROUPED_GEMM, call, written)

    def run(a: Tensor, b: Tensor, offsets: Tensor, *unused: object) -> Tensor:
        multiply(result := allocate(), _call(b, a, offsets) if cuts_columns else _call(a, b, offsets))
        return result

    return run


RULES: dict[str, Rule] = {"mm": _one_group, "addmm": _addmm, "bmm": _batched, "_grouped_mm": _grouped_mm}
