"""How a loop nest is dealt to programs and threads, and the same as the arguments of triton_kernels/tile.py.

A stream's tile has one shape whatever the counts, so a new token count compiles nothing. A transpose's tile and the
width of a vector follow the counts, in powers of two.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from ...core.nest import Loop
from ...core.spec import ALIGNMENT
from .device import Gpu


class Tuning(NamedTuple):
    warps: int = 4
    stream_bytes: int = 32  # Of the widest operand, for each thread.
    transpose_elements: int = 4096
    run_bytes: int = 128  # What a transpose reads and writes in one piece, at least.
    rows_first: bool = False  # Whether neighbouring programs continue each other's reads, rather than their writes.
    small: int = 1 << 16  # Below this many elements the launch sets the time, and the stream's kernel serves all.


TUNING = Tuning()


class Axis(NamedTuple):
    """A flat index over `loops`, of which a tile takes `extent` values. The first `fixed` loops are compiled in."""

    loops: tuple[Loop, ...] = ()
    extent: int = 1
    fixed: int = 0

    @property
    def tiles(self) -> int:
        return -(-_size(self.loops) // self.extent)


class Tiling(NamedTuple):
    """Lanes are contiguous in every operand, columns go on through dst, and rows through a transposed input."""

    lanes: Axis
    columns: Axis
    rows: Axis = Axis()
    outer: tuple[Loop, ...] = ()
    warps: int = 4

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.lanes, self.columns, self.rows

    @property
    def programs(self) -> int:
        return self.columns.tiles * self.rows.tiles * _size(self.outer)

    def flips(self, operand: int) -> bool:
        """Whether an input is better read along the rows."""
        across, down = (
            next((loop.strides[operand] for loop in axis.loops if loop.strides[operand]), 0) for axis in self.axes[1:]
        )
        return 0 < down < across


def _size(loops: Sequence[Loop]) -> int:
    return math.prod(loop.count for loop in loops)


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _split(loop: Loop, inner: int) -> tuple[Loop, Loop]:
    return Loop(inner, loop.strides), Loop(loop.count // inner, tuple(stride * inner for stride in loop.strides))


def _vector(loop: Loop, bits: Sequence[int]) -> int:
    """The steps of `loop` that one access of its widest contiguous operand can take."""
    widest = max((width for width, stride in zip(bits, loop.strides, strict=False) if stride == 1), default=0)
    return math.gcd(loop.count, 8 * ALIGNMENT // max(widest, 8)) if widest else 1


def vectorized(loops: Sequence[Loop], extent: int, bits: Sequence[int]) -> Axis:
    """An axis whose first loop, of constant count, is a vector."""
    if not loops or (vector := min(_vector(loops[0], bits), extent)) == 1:
        return Axis(tuple(loops), extent)
    return Axis((*_split(loops[0], vector), *loops[1:]), extent, fixed=1)


def choose(loops: Sequence[Loop], transposed: bool, bits: Sequence[int], gpu: Gpu) -> Tiling:
    """`loops` are a nest's. They have a stride for each operand, whose elements have `bits`, and perhaps some more."""
    (first, *rest), size = loops, _size(loops)
    streamed = [max(width, 8) for width, stride in zip(bits, first.strides, strict=False) if stride] or [8]
    per_thread = max(TUNING.stream_bytes // power_of_two(len(streamed) // 3), ALIGNMENT) * 8 // max(streamed)
    elements = _interpreted_elements(size, gpu) if gpu.interpreted else 32 * TUNING.warps * per_thread
    vector = _vector(first, bits)

    if size < (64 if gpu.interpreted else TUNING.small):
        if vector * max(streamed) < 8 * ALIGNMENT:  # Not a kernel for each shorter vector. A byte needs both halves.
            vector = 2 if bits[0] == 4 else 1
    elif transposed:
        return _rectangle([], [first], rest[:1], rest[1:], bits, gpu)
    elif resumed := _resumed(loops, bits):
        return _rectangle([first], rest[:1], [rest.pop(resumed - 1)], rest[1:], bits, gpu)
    elif vector == 1 and first.count >= 256:  # Spares each element a division.
        across = min(elements, power_of_two(first.count) // 4)
        return Tiling(Axis(), Axis((first,), across), Axis((rest[0],), elements // across), (*rest[1:],), TUNING.warps)
    lanes, vectors = _split(first, vector)
    return Tiling(Axis((lanes,), vector, fixed=1), Axis((vectors, *rest), elements // vector), warps=TUNING.warps)


def _interpreted_elements(size: int, gpu: Gpu) -> int:
    """The interpreter's time goes by the number of programs."""
    return min(power_of_two(max(size // gpu.processors, 256 if size < 64 else 16)), 1 << 18)


def _resumed(loops: Sequence[Loop], bits: Sequence[int]) -> int | None:
    """If an input breaks off after a short first loop, the later loop that continues it."""
    first = loops[0]
    for operand, width in enumerate(bits[1:], 1):
        strides = [loop.strides[operand] for loop in loops]
        short = first.count * width < 16 * TUNING.run_bytes
        if short and strides[0] == 1 and strides[1] > first.count and first.count in strides[2:]:
            return strides.index(first.count, 2)
    return None


def _continue(loops: list[Loop], rest: list[Loop], operand: int) -> bool:
    """Move over the loop, if there is one, along which the operand goes straight on."""
    end = loops[-1].count * loops[-1].strides[operand]
    position = next((i for i, loop in enumerate(rest) if loop.strides[operand] == end), None)
    if position is not None:
        loops.append(rest.pop(position))
    return position is not None


def _is_wasteful(loops: Sequence[Loop], extent: int) -> bool:
    return _size(loops) < 4 * extent and _size(loops) % extent != 0


def _rectangle(
    lanes: list[Loop], columns: list[Loop], rows: list[Loop], rest: list[Loop], bits: Sequence[int], gpu: Gpu
) -> Tiling:
    """Lengthen the columns and the rows, where they are short, with loops from the rest."""
    reader = next((i for i in range(1, len(bits)) if 0 < rows[0].strides[i] < columns[0].strides[i]), 1)
    depth = power_of_two(_size(lanes))
    across, down = (max(8 * TUNING.run_bytes // max(bits[i], 8) // depth, 1) for i in (0, reader))
    while _size(columns) * 2 < across and _continue(columns, rest, 0):
        pass
    across = min(across, power_of_two(_size(columns)))

    area = max(TUNING.transpose_elements // depth // power_of_two(len(bits) // 3), across * down)
    if gpu.interpreted:
        area = max(_interpreted_elements(_size([*lanes, *columns, *rows, *rest]), gpu) // depth, across, 2)
    across = min(across * power_of_two(math.isqrt(area // (across * down))), power_of_two(_size(columns)))
    while _is_wasteful(rows, area // across) and _continue(rows, rest, reader):
        pass
    if power_of_two(_size(columns)) * power_of_two(_size(rows)) < area:
        rest.sort(key=lambda loop: loop.strides[reader])
        while rest and _is_wasteful(rows, area // across):
            rows.append(rest.pop(0))

    down = min(power_of_two(_size(rows)), area // across)
    across = min(power_of_two(_size(columns)), area // down)
    warps = TUNING.warps * min(max(depth * area // (2 * TUNING.transpose_elements), 1), 4)
    axes = vectorized(lanes, depth, bits), vectorized(columns, across, bits), vectorized(rows, down, bits)
    return Tiling(*axes, tuple(rest), warps)


def number(value: int, unit: int = 1) -> tuple[Any, ...]:
    return tl.constexpr(unit), 2 * (value // unit) + 3


def _constant(value: int) -> tuple[Any, ...]:
    return (tl.constexpr(value),)


def axis_argument(axis: Axis, digit: int) -> tuple[Any, ...]:
    counts = [_constant(loop.count) if i < axis.fixed else number(loop.count) for i, loop in enumerate(axis.loops)]
    return tl.constexpr(axis.extent), tl.constexpr(digit), (*counts,) or (_constant(1),)


def _tile_loops(tiling: Tiling) -> list[Axis]:
    if not tiling.rows.loops:
        return [tiling.columns]
    return [tiling.rows, tiling.columns] if TUNING.rows_first else [tiling.columns, tiling.rows]


def geometry(tiling: Tiling) -> dict[str, Any]:
    """`program_counts` and `axes`. The program's first digits count tiles, and the others are the outer loops."""
    tiled = _tile_loops(tiling)
    digits = (next((i for i, each in enumerate(tiled) if each is axis), -1) for axis in tiling.axes)
    counts = [axis.tiles for axis in tiled] + [loop.count for loop in tiling.outer]
    return {"program_counts": tuple(map(number, counts)), "axes": tuple(map(axis_argument, tiling.axes, digits))}


def operand_argument(tiling: Tiling, operand: int, offset: int) -> tuple[Any, ...]:
    vectors = [axis.loops[0] for axis in tiling.axes if axis.fixed and axis.loops[0].strides[operand] == 1]
    others = [*tiling.outer, *(loop for axis in tiling.axes for loop in axis.loops)]
    steps = [loop.strides[operand] for loop in others if not vectors or loop is not vectors[0]]
    unit = math.gcd(vectors[0].count, offset, *steps) if vectors else 1

    def along(axis: Axis) -> tuple[Any, ...]:
        strides = [loop.strides[operand] for loop in axis.loops]
        # In a stream, a single token must not look like an operand that never varies.
        if operand and not any(strides) and (axis is not tiling.columns or tiling.rows.loops):
            return ()
        return tuple(_constant(s) if i < axis.fixed and s <= 1 else number(s, unit) for i, s in enumerate(strides))

    outer = [_constant(0) for _ in _tile_loops(tiling)] + [number(loop.strides[operand], unit) for loop in tiling.outer]
    return number(offset, unit), (*outer,) if tiling.outer else (), *map(along, tiling.axes)
