"""The one rounding, to every type of the table, and the way back.

Stored values have their type's `storage` dtype. A 4-bit value is a code in the low half of its own byte.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...core.types import BOOL, E4M3, E8M0, F4, S4, U64, DataType


def convert(values: Tensor, type: DataType) -> Tensor:
    """f32 or f64 values, or exact integers, as `type` stores them."""
    if type is BOOL:
        return values.to(torch.bool)
    if not type.is_float:
        if values.is_floating_point():
            values = values.double().nan_to_num(0.0).clamp(-(2.0**64), 2.0**64).round()
            return saturate(_modulo_2_64(values), values, type)
        return saturate(values.to(torch.int64), values.double(), type)
    if type.bits >= 32:
        return values.to(type.storage)
    values = _round_to_odd(values)
    if type is E8M0:  # As in oneDNN: the exponent's bits, whatever the sign and the rest.
        return (values.view(torch.int32) >> 23).to(torch.uint8).view(type.storage)
    if type is F4:
        return _encode_f4(values)
    return (values.clamp(type.min, type.max) if type is E4M3 else values).to(type.storage)


def widen(stored: Tensor, type: DataType, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that `stored` stands for."""
    if type is E8M0:
        code = stored.view(torch.uint8).to(torch.int32)
        power = (code << 23).clamp(min=1 << 22).view(torch.float32)  # 2**-127 is subnormal.
        return torch.where(code == 255, math.nan, power).to(dtype)
    if type is F4:
        code = (stored & 7).float()  # It stands for 0, 0.5, 1, 1.5, 2, 3, 4 or 6. A table would make a GPU wait.
        magnitude = torch.where(code < 4, code / 2, torch.where(code < 6, code - 2, 2 * code - 8))
        return torch.where(stored & 8 != 0, -magnitude, magnitude).to(dtype)
    if type is S4:
        return ((stored.to(torch.int8) ^ 8) - 8).to(dtype)
    return stored.to(dtype)


def saturate(low_bits: Tensor, estimate: Tensor, type: DataType) -> Tensor:
    """Integers of any size, given as their low 64 bits and an f64 estimate, held within `type`'s limits."""
    if type is U64:
        lost, lowest, highest = estimate - low_bits.view(torch.uint64).double(), 0, -1
    else:
        lost, lowest, highest = estimate - low_bits.double(), int(type.min), int(type.max)
        low_bits = low_bits.clamp(lowest, highest)
    held = torch.where(lost > 2.0**63, highest, torch.where(lost < -(2.0**63), lowest, low_bits))
    return (held & 15 if type.bits == 4 else held).to(type.storage)


def _modulo_2_64(integers: Tensor) -> Tensor:
    return (integers - 2.0**64 * (integers >= 2.0**63) + 2.0**64 * (integers < -(2.0**63))).to(torch.int64)


def _round_to_odd(values: Tensor) -> Tensor:
    """An f32 that a narrower type rounds as it would have rounded `values` directly."""
    if values.dtype is torch.float32:
        return values
    exact = values.double()
    nearest = exact.float()
    toward_zero = nearest.view(torch.int32) - (nearest.double().abs() > exact.abs()).int()
    return (toward_zero | (nearest.double() != exact).int()).view(torch.float32)


def _encode_f4(values: Tensor) -> Tensor:
    """Nearest, ties to the even code. There is no NaN: it becomes 6, as in oneDNN."""
    size = values.abs().nan_to_num(F4.max)
    # Codes are evenly spaced below 2, from 2 to 4, and from 4 to 6.
    code = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return (code.clamp(max=7) + 8 * (values.signbit() & ~values.isnan())).to(torch.uint8)
