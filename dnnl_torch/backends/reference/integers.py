"""Binary algorithms on integers of any width, with nothing lost to floats."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.algorithms import COMPARISONS
from ...core.types import S64, DataType
from .algorithms import BINARY
from .conversion import convert, saturate


def exact_binary(alg: str, a: Tensor, tensors: Sequence[Tensor], type: DataType) -> Tensor:
    """alg(a, tensors[0]) as `type` stores it. Each value is carried as its low 64 bits and an f64 estimate."""
    b = tensors[0]
    low, estimate = (a.to(torch.int64), b.to(torch.int64)), (a.double(), b.double())
    if alg in ("add", "sub", "mul"):
        return _finish(BINARY[alg](*low), BINARY[alg](*estimate), type)
    difference = saturate(torch.sub(*low), torch.sub(*estimate), S64)
    if alg in COMPARISONS:
        return convert(BINARY[alg](difference, difference.new_zeros(())), type)
    first = tensors[1].to(torch.bool) if alg == "select" else difference < 0 if alg == "min" else difference > 0
    return _finish(torch.where(first, *low), torch.where(first, *estimate), type)


def _finish(low_bits: Tensor, estimate: Tensor, type: DataType) -> Tensor:
    if type.kind == "int":
        return saturate(low_bits, estimate, type)
    fits = (estimate - low_bits.double()).abs() < 2.0**63
    return convert(torch.where(fits, low_bits.double(), estimate), type)
