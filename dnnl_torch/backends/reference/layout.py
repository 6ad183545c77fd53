"""Reading and writing any layout. Values keep their bits, and a 4-bit one has a byte to itself."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...core.spec import Spec
from ...layout.blocks import Blocks, digits, padded_shape

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def load(tensor: Tensor, spec: Spec, blocks: Blocks = ()) -> Tensor:
    """The logical tensor that starts at `tensor`'s data pointer."""
    padded = padded_shape(spec, blocks)
    bits = _bits(tensor)
    if spec.type.bits == 4:
        pairs = bits.as_strided(((math.prod(padded) + 1) // 2,), (1,))
        bits = torch.stack((pairs & 15, pairs >> 4), dim=1)
    values = _by_digit(bits, spec, blocks).reshape(padded)
    return values[_corner(spec)].view(spec.type.storage)


def store(tensor: Tensor, spec: Spec, blocks: Blocks, values: Tensor) -> None:
    """Write a logical tensor from `tensor`'s data pointer on, with zeros in the padding."""
    padded, bits = padded_shape(spec, blocks), _bits(values).expand(spec.shape)
    if padded != spec.shape:
        data, bits = bits, bits.new_zeros(padded)
        bits[_corner(spec)] = data
    codes = bits.new_zeros((bits.numel() + 1) // 2, 2) if spec.type.bits == 4 else _bits(tensor)
    target = _by_digit(codes, spec, blocks)
    target.copy_(bits.reshape(target.shape))
    if spec.type.bits == 4:
        tensor.as_strided((len(codes),), (1,)).copy_(codes[:, 0] | codes[:, 1] << 4)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_BITS[tensor.element_size()])


def _by_digit(tensor: Tensor, spec: Spec, blocks: Blocks) -> Tensor:
    """A view with an axis for each digit of each dimension, in logical order."""
    axes = [digit for dim in range(spec.ndim) for digit in reversed(digits(spec, blocks, dim))]
    return tensor.as_strided([axis.extent for axis in axes], [axis.stride for axis in axes])


def _corner(spec: Spec) -> tuple[slice, ...]:
    return tuple(map(slice, spec.shape))
