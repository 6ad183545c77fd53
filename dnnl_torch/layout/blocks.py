"""Blocked dimensions: how a logical index becomes an offset."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.spec import Spec


class Block(NamedTuple):
    """An inner digit of one dimension's index. The stride of the outermost digit is the spec's own.

    `aBcd16b` has Block(-3, 16, 1), and scales shared by 32 columns have Block(-1, 32, 0).
    """

    dim: int  # Negative, so that it still holds after a broadcast.
    size: int
    stride: int


Blocks = tuple[Block, ...]
"""Slowest first. Those of a dimension that the spec broadcasts, with stride 0, count for nothing."""


class Digit(NamedTuple):
    """Index i adds (i // weight % extent) * stride to the offset."""

    weight: int
    extent: int
    stride: int


def digits(spec: Spec, blocks: Blocks, dim: int) -> list[Digit]:
    """The digits of one dimension, least significant first."""
    found, weight = [], 1
    for block in reversed(blocks):
        if block.dim == dim - spec.ndim and spec.strides[dim]:
            found.append(Digit(weight, block.size, block.stride))
            weight *= block.size
    return [*found, Digit(weight, (spec.shape[dim] + weight - 1) // weight, spec.strides[dim])]


def padded_shape(spec: Spec, blocks: Blocks) -> tuple[int, ...]:
    """The shape with each dimension rounded up to whole blocks."""
    return tuple(math.prod(digit.extent for digit in digits(spec, blocks, dim)) for dim in range(spec.ndim))


def offset(of: list[Digit], index: int) -> int:
    return sum(index // weight % extent * stride for weight, extent, stride in of)
