"""The sum that undoes a broadcast, in an order that no thread count can change."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from ..core.spec import T, spec_of
from ..runtime.autograd import Gradients, Runner, Saved
from ..runtime.library import register
from ..runtime.operator import Operator
from ..runtime.signature import Signature

_SERIAL = 1 << 15
"""PyTorch sums fewer elements than this on one thread."""


class _SumCall(NamedTuple, Generic[T]):
    src: T
    shape: Annotated[Sequence[int], "SymInt[]"]
    dtype: torch.dtype


Call = _SumCall[Tensor]


def sum_to(src: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`src` summed over the dimensions along which `shape` broadcasts to it, and rounded once."""
    return src.to(dtype) if tuple(shape) == tuple(src.shape) else _SUM_TO(_SumCall(src, list(shape), dtype))


@torch.no_grad()
def _sum(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
    src, shape, dtype = call
    work = torch.float64 if torch.float64 in (src.dtype, dtype) else torch.float32
    target = (1,) * (src.ndim - len(shape)) + tuple(shape)
    dims = [dim for dim in range(src.ndim) if src.shape[dim] != target[dim]]
    for dim in dims:
        while src.is_cpu and src.numel() >= _SERIAL and src.shape[dim] > 1:
            src = _fold(src, dim, work)
    return src.new_empty(shape, dtype=dtype).copy_((src.sum(dims, dtype=work) if dims else src).reshape(shape))


def _fold(src: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Add the second half of a dimension to the first."""
    half, odd = divmod(src.shape[dim], 2)
    folded = torch.ops.dnnl_torch.binary(src.narrow(dim, 0, half), src.narrow(dim, half, half), "add", out_dtype=dtype)
    if odd:
        folded.narrow(dim, 0, 1).add_(src.narrow(dim, -1, 1).to(dtype))
    return folded


class _Gradients(Gradients[Call]):
    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        return ()

    def backward(self, saved: Saved[Call], grad: Tensor) -> Mapping[str, Tensor]:
        return {"src": grad.to(saved.dtypes["src"]).expand(saved.specs["src"].shape)}


class _SumTo(Operator[Call]):
    name = "_sum_to"
    signature = Signature(_SumCall)
    gradients = _Gradients()

    def prepare(self, call: Call, out: Tensor | None) -> Runner[Call]:
        spec_of(call.src)  # It refuses freed storage, which PyTorch's own kernels would read.
        return _sum

    def fake(self, call: Call, out: Tensor | None) -> Tensor:
        return call.src.new_empty(call.shape, dtype=call.dtype)


_SUM_TO = register(_SumTo())
