"""Where our kernels beat PyTorch's, as `python -m benchmarks override` and `rv64_override` measure it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.cpu import isa
from .operands import FLOATS
from .products import RULES as PRODUCTS

Test = Callable[..., bool]
"""Takes an operator's positional arguments, which nothing has checked. Every call that is passed on pays for it."""

FEWEST_ELEMENTS = 4096
"""On riscv64. PyTorch's scalar loop finishes fewer before a call has crossed Python."""


def test(name: str, device_type: str) -> Test | None:
    """None if the operator never gains here."""
    if device_type == "cuda":
        return _has_offsets if name == "_grouped_mm" else None
    family = next(iter(isa.usable_families()), None)
    if name not in PRODUCTS:
        return _has_many_elements if family == "rvv" else None
    if name == "_grouped_mm":
        return _has_offsets
    return lambda *args: args[-1].dtype is not torch.float32 and args[-1].numel() >= 1 << 14


def _has_offsets(a: Tensor, b: Tensor, offsets: Tensor | None = None, *rest: Any) -> bool:
    return offsets is not None


def _has_many_elements(*args: Any) -> bool:
    for operand in args:
        if isinstance(operand, Tensor) and operand.numel() >= FEWEST_ELEMENTS and operand.dtype in FLOATS:
            return True
    return False
