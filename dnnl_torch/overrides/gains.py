"""Where our kernels beat PyTorch's, as the benchmark suites `override` and `rv64_override` measure it."""

from __future__ import annotations

import math
import platform
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.cpu import isa
from ..core.algorithms import COMPARISONS
from ..core.types import FLOAT_DTYPES
from . import originals

Test = Callable[..., bool]
"""Takes an operator's positional arguments, which nothing has checked. Every call that is passed on pays for it."""

FEWEST_ELEMENTS = 4096
"""PyTorch's scalar loops on riscv64 finish fewer before a call has crossed Python, and compare twice as many."""


class Region(NamedTuple):
    """The products of [M, K] by [K, N] on which we gain."""

    least_work: int  # Multiply-adds, over the whole batch.
    least_depth: int = 8
    most_rows: float = math.inf
    most_rows_as_linear: float = math.inf  # With K contiguous in the second matrix.
    most_rows_batched: float = math.inf


OVER_SCALAR_CODE = Region(1 << 14, least_depth=1)
OVER_DOT_PRODUCTS = Region(1 << 17)  # How PyTorch multiplies 16-bit types on x86 without oneDNN.
OVER_ONEDNN = Region(1 << 14, 64, 1, most_rows_as_linear=8, most_rows_batched=1)  # It repacks weights at every call.
OVER_ONEDNN_ON_AMD = OVER_ONEDNN._replace(most_rows_as_linear=64)  # No AMX there. More rows tie or lose.
OVER_MKL_ON_AMD = Region(1 << 22, least_depth=64, most_rows_batched=0)  # It leaves AVX-512 unused there.


def _regions(family: str) -> dict[torch.dtype, Region]:
    """A machine on which nothing was measured gets none."""
    halves = torch.bfloat16, torch.float16
    if platform.machine() == "riscv64":
        return dict.fromkeys(halves, OVER_SCALAR_CODE)
    if family not in ("avx512", "avx2"):
        return {}
    regions = {dtype: OVER_DOT_PRODUCTS for dtype in halves if not originals.multiplies_in_onednn(dtype)}
    is_zen = family == "avx512" and "amd" in isa.FEATURES
    regions.setdefault(torch.bfloat16, OVER_ONEDNN_ON_AMD if is_zen else OVER_ONEDNN)
    if is_zen and torch.backends.mkl.is_available():
        regions[torch.float32] = OVER_MKL_ON_AMD
    return regions


def test(name: str, device_type: str) -> Test | None:
    """None if the operator never gains here."""
    if device_type == "cuda":
        return _has_offsets if name == "_grouped_mm" else None
    family = next(iter(isa.usable_families()), "")
    if name not in ("_grouped_mm", "mm", "addmm", "bmm"):
        fewest = FEWEST_ELEMENTS * (2 if name.partition(".")[0] in COMPARISONS else 1)
        return _at_least(fewest) if family == "rvv" else None
    if not (family and (regions := _regions(family))):
        return None
    return _has_offsets if name == "_grouped_mm" else _within(regions, rank=2 + (name == "bmm"))


def _within(regions: dict[torch.dtype, Region], rank: int) -> Test:
    def gains(*args: Tensor) -> bool:
        shape, b = args[-2].shape, args[-1]
        if (region := regions.get(b.dtype)) is None or len(shape) != rank:
            return False
        if (rows := shape[-2]) * b.numel() < region.least_work or shape[-1] < region.least_depth or b.ndim != rank:
            return False
        if rank == 3:
            return rows <= region.most_rows_batched
        return rows <= (region.most_rows_as_linear if b.stride(0) == 1 else region.most_rows)

    return gains


def _has_offsets(a: Tensor, b: Tensor, offsets: Tensor | None = None, *rest: object) -> bool:
    return offsets is not None


def _at_least(elements: int) -> Test:
    def gains(*args: object) -> bool:
        for operand in args:
            if isinstance(operand, Tensor) and operand.numel() >= elements and operand.dtype in FLOAT_DTYPES:
                return True
        return False

    return gains
