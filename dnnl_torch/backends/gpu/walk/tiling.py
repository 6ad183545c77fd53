"""How a loop nest is dealt to programs and threads.

A stream's tile has one shape whatever the counts, so a new token count compiles nothing. A transpose's tile and the
width of a vector follow the counts, in powers of two.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....core.spec import ALIGNMENT
from ....layout.compensation import Table
from ....layout.nest import Loop, Nest
from ..device import Gpu

_VECTOR_BITS = 8 * ALIGNMENT
_TABLE_TILE = 4096
_MOST_GROWTH = 4

Loops = list[Loop]


class Tuning(NamedTuple):
    warps: int = 4
    stream_bytes: int = 64  # What a thread of a stream reads and writes, about.
    tile_bytes: int = 16384  # What a program of a transpose reads and writes, about.
    run_bytes: int = 256  # What a transpose reads and writes in one piece, if its tile can hold that.
    chain_run_bytes: int = 128  # A chain needs more registers, and two programs must fit on a processor.
    most_woven: int = 15  # Channels.
    small: int = 1 << 16  # Below this many elements the launch sets the time, and the stream's kernel serves all.


TUNING = Tuning()


class Axis(NamedTuple):
    """A flat index over `loops`, of which a tile takes `extent` values."""

    loops: tuple[Loop, ...] = ()
    extent: int = 1
    vector: int = 1  # The most values that one access may take.
    fixed: bool = False  # Whether its size is compiled in.
    generic: bool = False  # Whether one kernel serves for any strides, so that one token looks like many.

    @property
    def size(self) -> int:
        return _size(self.loops)

    @property
    def tiles(self) -> int:
        return -(-self.size // self.extent)

    def strides(self, operand: int) -> list[int]:
        return [loop.strides[operand] for loop in self.loops]

    def varies(self, operand: int) -> bool:
        return self.generic or any(self.strides(operand))

    def straight(self, operand: int) -> int:
        """Through how many of the first loops an operand's elements are neighbours."""
        if self.strides(operand)[:1] != [1]:
            return 0
        return max(count for count in range(1, len(self.loops) + 1) if _is_straight(self.loops[:count], operand))


class Way(NamedTuple):
    """How a program gets at its tile of one operand."""

    flipped: bool = False  # As [columns, rows, lanes], which takes a transpose in shared memory.
    along: int = 0  # The dimension of that tile in which its vectors lie.
    run: int = 1  # The elements of a vector. They are neighbours, aligned, and all or none within the nest.
    woven: int = 0  # The channels that it interleaves.


class Tiling(NamedTuple):
    """Lanes are contiguous in every operand, columns go on through dst, and rows through a transposed input."""

    lanes: Axis
    columns: Axis
    rows: Axis = Axis()
    outer: tuple[Loop, ...] = ()
    warps: int = 4
    ragged: bool = False  # The columns may end within a vector.
    woven: tuple[int, ...] = ()  # For each operand, the channels that it interleaves, or 0.

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.lanes, self.columns, self.rows

    @property
    def tiled(self) -> list[Axis]:
        """The axes that programs share out, fastest first: neighbours continue each other's writes."""
        return [self.columns, self.rows] if self.rows.loops else [self.columns]

    @property
    def programs(self) -> int:
        return self.columns.tiles * self.rows.tiles * _size(self.outer)

    def flips(self, operand: int) -> bool:
        """Whether an input's threads run along the rows."""
        if self.woven:  # Along the pixels, so that each has all the channels.
            return bool(operand and self.woven[0])
        across, down = (next(filter(None, axis.strides(operand)), 0) for axis in (self.columns, self.rows))
        return operand > 0 and 0 < down < across

    def way(self, operand: int, offset: int, flipped: bool) -> Way:
        dims = (self.columns, self.rows, self.lanes) if flipped else (self.rows, self.columns, self.lanes)
        along = max((dim for dim, axis in enumerate(dims) if axis.extent > 1 and axis.varies(operand)), default=0)
        axis, straight = dims[along], dims[along].straight(operand)
        length = 0 if self.ragged and straight == len(axis.loops) else _size(axis.loops[:straight])
        jumps = [stride for each in dims for stride in each.strides(operand)[straight if each is axis else 0 :]]
        run = math.gcd(axis.vector, length, offset, *jumps, *(loop.strides[operand] for loop in self.outer))
        return Way(flipped, along, run, self.woven[operand] if self.woven else 0)


def for_nest(nest: Nest, bits: Sequence[int], has_chain: bool, gpu: Gpu) -> tuple[Tiling, list[Way]]:
    """`bits` are each operand's. The innermost counter rides along as one more, which tells padding from data."""
    first, *rest = nest.loops
    loops = Loop(first.count + nest.padding, (*first.strides, 1)), *(Loop(n, (*strides, 0)) for n, strides in rest)
    tiling = _choose(nest._replace(loops=loops), bits, TUNING.chain_run_bytes if has_chain else TUNING.run_bytes, gpu)
    ways = [tiling.way(i, offset, tiling.flips(i)) for i, offset in enumerate(nest.offsets)]
    if nest.padding:  # An input's vector is all data or all padding.
        for i, stride in enumerate(first.strides[1:], 1):
            if stride <= 1:
                ways[i] = ways[i]._replace(run=math.gcd(ways[i].run, first.count, nest.padding) if stride else 1)
    return tiling, ways


def for_table(table: Table) -> tuple[Tiling, Way]:
    """Few entries to a program, so that there are many programs, but enough to read whole sectors."""
    flipped = table.kept[0].strides < table.summed[0].strides
    across = _extent(table.summed, _TABLE_TILE // (32 if flipped else 8))
    tiling = Tiling(Axis(), _axis(table.summed, across, [8]), _axis(table.kept, _TABLE_TILE // across, [8]))
    return tiling, tiling.way(0, 0, flipped)


def _choose(nest: Nest, bits: Sequence[int], run_bytes: int, gpu: Gpu) -> Tiling:
    first, *rest = loops = nest.loops
    size = _size(loops)
    if size < (64 if gpu.interpreted else TUNING.small):
        return _stream(loops, bits, gpu, small=True)
    # Every thread takes its share of each operand that varies within the tile, into registers.
    area = _power_of_two(8 * TUNING.tile_bytes // sum(max(width, 8) for width in _streamed(loops[:2], bits)))
    area = _interpreted_elements(size, gpu) if gpu.interpreted else area
    if nest.transposed:
        woven = None if nest.padding or 4 in bits else _woven(loops, bits, area)
        return woven or _rectangle([], [first], rest[:1], rest[1:], bits, area, run_bytes)
    if resumed := _resumed(loops, bits):
        return _rectangle([first], rest[:1], [rest.pop(resumed - 1)], rest[1:], bits, area, run_bytes)
    return _stream(loops, bits, gpu)


def _stream(loops: Sequence[Loop], bits: Sequence[int], gpu: Gpu, small: bool = False) -> Tiling:
    (first, *rest), widths = loops, [max(width, 8) for width in _streamed(loops[:1], bits)]
    full, vector = _VECTOR_BITS // max(widths), _vector(first.count, first, bits)
    elements = 32 * TUNING.warps * max(_power_of_two(8 * TUNING.stream_bytes // sum(widths)), full)
    elements = _interpreted_elements(_size(loops), gpu) if gpu.interpreted else elements
    if small and vector < full:  # Not a kernel for each shorter vector. A byte needs both its halves.
        vector = 2 if bits[0] == 4 else 1
    elif 2 * vector < full and 4 not in bits and first.strides[0] == 1 and _is_straight(loops, 0):
        # Dense operands take whole vectors across the ends of rows, and the others an element at a time.
        if not gpu.interpreted and not all(_is_straight(loops, i) for i in range(len(bits))):
            elements = 32 * TUNING.warps * full
        columns = Axis(tuple(loop for loop in loops if loop.count > 1), elements, full)
        return Tiling(Axis(), columns, warps=TUNING.warps, ragged=True)
    lanes, vectors = _split(first, vector)
    columns = Axis((vectors, *rest), elements // vector, generic=True)
    return Tiling(Axis((lanes,), vector, vector, fixed=True), columns, warps=TUNING.warps)


def _woven(loops: Sequence[Loop], bits: Sequence[int], area: int) -> Tiling | None:
    """For a transpose between a few channels and the pixels that they interleave: see triton_kernels/walk/weave.py."""
    for channels, pixels in itertools.permutations(loops[:2]):
        count, vector = channels.count, _vector(pixels.count, pixels, bits)
        pairs = zip(channels.strides, pixels.strides, strict=True)
        woven = tuple(count if pair == (1, count) else 0 for pair in pairs)
        is_awkward = count <= TUNING.most_woven and count != _power_of_two(count)
        if is_awkward and vector > 1 and (woven[0] if channels is loops[0] else any(woven[: len(bits)])):
            break
    else:
        return None

    def as_stored(loop: Loop, stride: int) -> Loop:
        return Loop(loop.count, tuple(stride if on else own for on, own in zip(woven, loop.strides, strict=True)))

    lanes, vectors = _split(pixels, vector)
    short = Axis((as_stored(channels, vector),), _power_of_two(count), fixed=True)
    long = Axis((vectors, *loops[2:]), max(area // (vector * short.extent), 32 * TUNING.warps))
    columns, rows = (short, long) if woven[0] else (long, short)
    lanes_axis = Axis((as_stored(lanes, 1),), vector, vector, fixed=True)
    return Tiling(lanes_axis, columns, rows, warps=TUNING.warps, woven=woven[: len(bits)])


def _rectangle(
    lanes: Loops, columns: Loops, rows: Loops, rest: Loops, bits: Sequence[int], area: int, run_bytes: int
) -> Tiling:
    """Lengthen the columns and the rows with loops from the rest, and share about `area` elements between them."""
    reader = next((i for i in range(1, len(bits)) if 0 < rows[0].strides[i] < columns[0].strides[i]), 1)
    depth = _power_of_two(_size(lanes))
    across, down = (max(8 * run_bytes // max(bits[i], 8) // depth, 1) for i in (0, reader))

    # A loop may continue both sides, so the one with the shorter run has its pick first.
    sides = [(columns, 0, across), (rows, reader, down)]
    while sides:
        side = loops, operand, run = min(sides, key=lambda side: _size(side[0]) / side[2])
        if not (_is_wasteful(loops, run) and _continue(loops, rest, operand)):
            sides.remove(side)

    # Long runs on both sides take a larger tile, with more warps. What room they leave is shared evenly.
    across, down = _extent(columns, across), _extent(rows, down)
    room = max(min(max(area, depth * across * down), _MOST_GROWTH * area) // depth, 2)
    across *= _power_of_two(math.isqrt(room // (across * down)))
    across = _extent(columns, min(across, max(room // min(down, 32), 2)))

    # The rows take up the rest of it: straight on if they can, and with any loops if the tile would stay part empty.
    while _is_wasteful(rows, room // across) and _continue(rows, rest, reader):
        pass
    if _extent(columns, room) * _extent(rows, room) < room:
        rest.sort(key=lambda loop: loop.strides[reader])
        while rest and _is_wasteful(rows, room // across):
            rows.append(rest.pop(0))

    down = _extent(rows, room // across)
    across = _extent(columns, room // down)
    warps = TUNING.warps * min(max(depth * across * down // area, 1), _MOST_GROWTH)
    return Tiling(_axis(lanes, depth, bits), _axis(columns, across, bits), _axis(rows, down, bits), (*rest,), warps)


def _extent(loops: Sequence[Loop], most: int) -> int:
    return min(_power_of_two(_size(loops)), most)


def _axis(loops: Sequence[Loop], extent: int, bits: Sequence[int]) -> Axis:
    return Axis(tuple(loops), extent, _vector(extent, loops[0], bits)) if loops else Axis()


def _interpreted_elements(size: int, gpu: Gpu) -> int:
    """The interpreter's time goes by the number of programs."""
    return min(_power_of_two(max(size // gpu.processors, 256 if size < 64 else 16)), 1 << 18)


def _resumed(loops: Sequence[Loop], bits: Sequence[int]) -> int | None:
    """If an input breaks off after a short first loop, the later loop that continues it."""
    first = loops[0]
    for operand, width in enumerate(bits[1:], 1):
        strides = [loop.strides[operand] for loop in loops]
        short = first.count * width < 8 * TUNING.run_bytes
        if short and strides[0] == 1 and strides[1] > first.count and first.count in strides[2:]:
            return strides.index(first.count, 2)
    return None


def _continue(loops: Loops, rest: Loops, operand: int) -> bool:
    """Move over the loop, if there is one, along which the operand goes straight on."""
    position = next((i for i, loop in enumerate(rest) if _is_straight((loops[-1], loop), operand)), None)
    if position is not None:
        loops.append(rest.pop(position))
    return position is not None


def _is_straight(loops: Sequence[Loop], operand: int) -> bool:
    steps = [loop for i, loop in enumerate(loops) if i == 0 or loop.count > 1]
    return all(b.strides[operand] == a.count * a.strides[operand] for a, b in itertools.pairwise(steps))


def _is_wasteful(loops: Sequence[Loop], extent: int) -> bool:
    return _size(loops) < 4 * extent and _size(loops) % extent != 0


def _streamed(loops: Sequence[Loop], bits: Sequence[int]) -> list[int]:
    """The bits of the operands that vary over all of `loops`, which dst does."""
    return [width for i, width in enumerate(bits) if i == 0 or all(loop.strides[i] for loop in loops)]


def _vector(count: int, loop: Loop, bits: Sequence[int]) -> int:
    """Of `count` steps, those that one access of the widest operand that is contiguous over `loop` can take."""
    widest = max((width for width, stride in zip(bits, loop.strides, strict=False) if stride == 1), default=0)
    return math.gcd(count, _VECTOR_BITS // max(widest, 8)) if widest else 1


def _split(loop: Loop, inner: int) -> tuple[Loop, Loop]:
    return Loop(inner, loop.strides), Loop(loop.count // inner, tuple(stride * inner for stride in loop.strides))


def _size(loops: Sequence[Loop]) -> int:
    return math.prod(loop.count for loop in loops)


def _power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
