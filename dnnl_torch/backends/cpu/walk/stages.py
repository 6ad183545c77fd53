"""What happens to one tile: the kernel of each stage, and the loops that it takes. Strides count bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ....core.types import DataType
from ....layout.nest import Loop, merged
from . import nibbles

WIDEST_ELEMENT = 8
SHORT_ROW = 16
"""Elements. A kernel spends more time between shorter rows than in them."""

TRANSPOSED_BYTES = 64
"""An axis of a transpose takes in further loops until it is this long."""

SUM_COLUMNS = 256


class Stage(NamedTuple):
    """A kernel over `columns` and `rows`, run at each step of `repeats`. csrc/walk/stages.h describes the kernels."""

    kernel: Literal["compute", "copy", "transpose", "pack", "unpack", "sum"]
    numbers: Sequence[int]  # The ports' type codes, the width of an element, or the factor of a sum.
    ports: Sequence[int]  # Among the tiling's places, the one that is written first. Loops have a stride for each.
    columns: Sequence[Loop]
    rows: Sequence[Loop]
    repeats: Sequence[Loop]
    gathers: bool = False  # It only moves an input to scratch.


def width_of(type: DataType) -> int:
    """Bytes, once a 4-bit element is unpacked."""
    return max(type.bits // 8, 1)


def compute(ports: Sequence[int], types: Sequence[DataType], loops: Sequence[Loop]) -> Stage:
    """The chain, over `loops` as they come."""
    columns, rows, *repeats = _at_least_two(loops, [width_of(type) for type in types])
    return Stage("compute", [type.code for type in types], ports, [columns], [rows], repeats)


def move(to: int, source: int, loops: Sequence[Loop], width: int, alignment: int, *, gathers: bool = False) -> Stage:
    """A copy of elements of `width` bytes, between places whose addresses are multiples of `alignment`."""
    loops = merged(loops)
    if len(loops) > 1 and loops[0].strides == (width, width):  # A short run that stays together is one element.
        run = loops[0].count * width
        strides = (stride for loop in loops[1:] for stride in loop.strides)
        if math.gcd(WIDEST_ELEMENT, alignment, *strides) % run == 0:
            width, loops = run, loops[1:]
    if axes := _transposed_axes(loops, width):
        return Stage("transpose", [width], (to, source), *axes, gathers)
    columns, rows, *repeats = _at_least_two(loops, (width, width))
    if columns.strides != (width, width) and columns.count < min(SHORT_ROW, rows.count):
        columns, rows = rows, columns
    return Stage("copy", [width], (to, source), [columns], [rows], repeats, gathers)


def regroup(to: int, source: int, loops: Sequence[Loop], *, packs: bool) -> Stage:
    """A copy between 4-bit codes and a byte for each. Here `loops` count codes."""
    columns, rows, *repeats = _at_least_two(nibbles.in_bytes(merged(loops), 0 if packs else 1), (0, 0))
    return Stage("pack" if packs else "unpack", [], (to, source), [columns], [rows], repeats, gathers=not packs)


def add_up(factor: int, loops: Sequence[Loop]) -> Stage:
    """Sums of place 1's bytes in place 0's entries, over `loops` in the order of those bytes."""
    rest, columns, run = list(loops), [], 1
    while rest and rest[0].strides[1] == run and run * rest[0].count <= SUM_COLUMNS:
        run *= rest[0].count
        columns.append(rest.pop(0))
    summed = [loop for loop in rest if not loop.strides[0]]
    rows = max(summed, default=Loop(1, (0, 0)))
    return Stage("sum", [factor], (0, 1), columns, [rows], [loop for loop in rest if loop is not rows])


def _at_least_two(loops: Sequence[Loop], widths: Sequence[int]) -> list[Loop]:
    padded = list(loops) or [Loop(1, tuple(widths))]
    return padded if len(padded) > 1 else [*padded, Loop(1, (0,) * len(widths))]


def _transposed_axes(loops: Sequence[Loop], width: int) -> tuple[list[Loop], list[Loop], list[Loop]] | None:
    """The loops along which each side is dense, and the rest. None unless each has its own."""
    rest = list(loops)
    axes: tuple[list[Loop], list[Loop]] = [], []

    def run(side: int) -> int:
        return width * math.prod(loop.count for loop in axes[side])

    def extend(side: int) -> bool:
        following = next((loop for loop in rest if loop.strides[side] == run(side)), None)
        if following:
            axes[side].append(following)
            rest.remove(following)
        return following is not None

    if not (extend(0) and extend(1)):
        return None
    for side in sorted((0, 1), key=run):
        while run(side) < TRANSPOSED_BYTES and len(axes[1 - side]) == 1 and extend(side):
            pass
    return *axes, rest
