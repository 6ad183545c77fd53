"""A tiling as the arguments of triton_kernels/walk/tile.py, which describes them. Importing this imports Triton."""

from __future__ import annotations

import triton.language as tl

from ....triton_kernels.walk import tile
from .tiling import Axis, Tiling, Way


def number(value: int, constant: bool = False) -> tile.Number:
    """Odd and above 1, since Triton compiles a kernel afresh for an integer that is 1 or a multiple of 16."""
    return tl.constexpr(2 * value + 3) if constant else 2 * value + 3


def count(steps: int) -> tuple[int, int]:
    """Below 2^31, an index times the multiplier, shifted down, is its quotient by `steps`."""
    shift = 31 + (steps - 1).bit_length()
    return number(steps), -(-(1 << shift) // steps) << 8 | shift << 1 | 1


def axis(of: Axis, digit: int) -> tile.Axis:
    counts = tuple(count(loop.count) for loop in of.loops[:-1])
    return tile.Axis(tl.constexpr(of.extent), tl.constexpr(digit), number(of.size, of.fixed or not of.loops), counts)


def programs(tiling: Tiling) -> dict[str, object]:
    """A program's first digits count tiles, and the others are the outer loops."""
    counts = [each.tiles for each in tiling.tiled] + [loop.count for loop in tiling.outer]
    digits = [next((i for i, tiled in enumerate(tiling.tiled) if tiled is each), -1) for each in tiling.axes]
    return {"program_counts": tuple(map(count, counts[:-1])), "axes": tuple(map(axis, tiling.axes, digits))}


def operand(tiling: Tiling, position: int, offset: int, way: Way) -> tile.Operand:
    def over(of: Axis) -> tuple[tile.Number, ...]:
        if position and not of.varies(position):
            return ()
        strides = enumerate(of.strides(position))
        return tuple(number(stride, not of.generic and i == 0 and stride <= 1) for i, stride in strides)

    outer = [number(0, True) for _ in tiling.tiled] + [number(loop.strides[position]) for loop in tiling.outer]
    strides = tuple(outer) if tiling.outer else (), *map(over, tiling.axes)
    return tile.Operand(number(offset), strides, *map(tl.constexpr, way))
