"""4-bit operands, which are planned as if each element had a byte to itself.

That is true of a tile's scratch, which they always pass through. In their own memory every offset is then halved, so
a nest must take their elements in whole bytes.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....core.spec import Spec
from ....layout.nest import Loop, Nest


def among(operands: Sequence[Spec]) -> list[int]:
    return [each for each, operand in enumerate(operands) if operand.type.bits == 4]


def splits_a_byte(nest: Nest, operand: int) -> bool:
    first, *rest = nest.loops
    if operand and not first.count:
        return False  # Padding reads nothing.
    moving = [Loop(first.count + nest.padding, first.strides), *rest]
    odd = [loop for loop in moving if loop.count > 1 and loop.strides[operand] % 2]
    if len(odd) != 1 or odd[0].strides[operand] != 1 or nest.offsets[operand] % 2:
        return True
    return bool(odd[0].count % 2 or (odd[0] is moving[0] and first.count % 2))


def in_bytes(loops: Sequence[Loop], operand: int) -> list[Loop]:
    """`loops` over the operand's bytes. The others take two steps for each one along which it is dense."""
    result = []
    for count, strides in loops:
        steps = 2 if strides[operand] == 1 and count > 1 else 1
        scaled = (stride * steps // (2 if each == operand else 1) for each, stride in enumerate(strides))
        result.append(Loop(count // steps, tuple(scaled)))
    return result
