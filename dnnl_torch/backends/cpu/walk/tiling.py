"""Loop nests as tiles that stay in the cache, for csrc/walk to run. Strides count bytes.

A tile is a box of the nest. The chain runs over it in one operand's order, the lead's. An input that lies in another
order is first moved to scratch in the lead's, and so is dst, on its way out. Partial tiles make tilings of their own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....core.spec import ALIGNMENT, Spec
from ....layout.compensation import Table
from ....layout.nest import Loop, Nest, merged
from . import nibbles, stages
from .stages import SHORT_ROW, Stage, width_of

SCRATCH, ZERO = -1, -2
CACHE_LINE = 64

STREAM_TILES = 128
"""A stream is cut for the threads alone: into about this many tiles, of a size within these limits."""
STREAM_ELEMENTS = (1 << 13, 1 << 17)

TILE_BYTES = 32 << 10
"""Of each operand, where orders differ."""

STREAM_AHEAD = 4 << 10
"""How far a stream fetches ahead. Other tiles fetch the next one."""

STAGED_BLOCK = 64
"""Elements. The padding of a longer block is written apart from its data."""


class Place(NamedTuple):
    tensor: int  # Among the operands, or SCRATCH or ZERO.
    offset: int
    ahead: int = 0  # If not 0, the caches are too small: kernels fetch this far ahead, and store past them.


class Tiling(NamedTuple):
    """For each step of `loops`, which have a stride for each place, the stages run in turn."""

    places: Sequence[Place]
    loops: Sequence[Loop]
    stages: Sequence[Stage]
    scratch: int = 0


class _Cut(NamedTuple):
    """Equal tiles. Both lists of loops follow the nest's."""

    tile: list[Loop]
    outer: list[Loop]
    offsets: list[int]


def of_nest(nest: Nest, operands: Sequence[Spec], *, copies: bool, uncached: bool) -> Iterator[Tiling]:
    """`copies` says that src goes to dst as it is, with no chain, and `uncached` that they outgrow the caches."""
    widths, halves = [width_of(operand.type) for operand in operands], nibbles.among(operands)
    loops = [Loop(count, _times(strides, widths)) for count, strides in nest.loops]
    offsets, padding, (count, strides) = _times(nest.offsets, widths), nest.padding, loops[0]
    if padding and not (count and count + padding <= STAGED_BLOCK):
        start, zeros = offsets[0] + count * strides[0], [Loop(padding, strides), *loops[1:]]
        yield from _fill(start // 2, nibbles.in_bytes(zeros, 0), 1) if 0 in halves else _fill(start, zeros, widths[0])
        padding = 0
    if not count:
        return
    lead, staged = _arrange(loops, widths, padded=bool(padding), copies=copies)
    orders = {_order(loops, each) for each in {lead, *staged, *halves, *_unrepeated(loops)}}
    if is_stream := not (staged or halves or len(orders) > 1):
        budget = _stream_tile(nest.size)
    else:
        budget = TILE_BYTES // max(widths[0], widths[1], sum(widths[each] for each in staged) + len(halves))
    box = _box(loops, orders, budget, padding)
    for each in halves:
        pairs = _order(loops, each)[0]
        box[pairs] = max(box[pairs], 2)
    for cut in _cuts(loops, offsets, box):
        tiling = _Tile(cut, operands, lead).tiling(staged, padding, copies)
        yield _looking_ahead(tiling, _unrepeated(loops), is_stream) if uncached else tiling


def clearing(table: Table) -> Iterator[Tiling]:
    return _fill(table.offset, [Loop(math.prod(loop.count for loop in table.kept), (4,))], 4)


def of_table(table: Table) -> Iterator[Tiling]:
    """They add to a table that is clear."""
    entry_strides = itertools.accumulate((loop.count for loop in table.kept), lambda a, b: a * b, initial=4)
    loops = [Loop(count, (entry, *strides)) for (count, strides), entry in zip(table.kept, entry_strides, strict=False)]
    loops += [Loop(count, (0, *strides)) for count, strides in table.summed]
    if not all(loop.count for loop in loops):
        return
    loops.sort(key=lambda loop: loop.strides[1])
    for columns in _cuts(loops, (table.offset, 0), _box(loops, {_order(loops, 1)}, stages.SUM_COLUMNS // 2)):
        summed = tuple(i for i, loop in enumerate(columns.outer) if not loop.strides[0])
        for rows in _cuts(columns.outer, columns.offsets, _box(columns.outer, {summed}, 256)):
            stage = stages.add_up(table.factor, _moving([*columns.tile, *rows.tile]))
            yield Tiling([Place(0, offset) for offset in rows.offsets], _moving(rows.outer), [stage])


class _Tile:
    """Lays out the stages and the scratch of one cut."""

    def __init__(self, cut: _Cut, operands: Sequence[Spec], lead: int) -> None:
        self.operands, self.outer, self.halves = operands, _moving(cut.outer), nibbles.among(operands)
        self.counts = [loop.count for loop in cut.tile]
        self.order = sorted(range(len(cut.tile)), key=lambda i: cut.tile[i].strides[lead])
        self.places = [Place(*pair) for pair in enumerate(self._in_memory(cut.offsets))]
        self.strides = [[loop.strides[each] for loop in cut.tile] for each in range(len(operands))]  # By place.
        self.scratch = 0

    def tiling(self, staged: Sequence[int], padding: int, copies: bool) -> Tiling:
        padded = [self.counts[0] + padding, *self.counts[1:]]
        ports = list(range(len(self.operands)))
        before: list[Stage] = []
        after: list[Stage] = []
        for each in self.halves:
            ports[each] = self._buffer(each, self.counts if each else padded, self._own_order(each))
            if each:
                before.append(stages.regroup(*self._between(ports[each], each, self.counts), packs=False))
            else:
                after.append(stages.regroup(*self._between(0, ports[0], padded), packs=True))
        for each in staged:
            home, ports[each] = ports[each], self._buffer(each, self.counts if each else padded, self.order)
            if each:
                before.append(self._move(ports[each], home, each, self.counts, gathers=home == each))
            else:
                after.insert(0, self._move(home, ports[0], 0, padded))
        if padding:
            zero = self._place(Place(ZERO, 0), [0] * len(padded))
            before.append(self._move(ports[0], zero, 0, padded, gathers=True))
        main = self._move(ports[0], ports[1], 1, self.counts) if copies else self._compute(ports)
        still = (0,) * (len(self.places) - len(self.operands))
        outer = [Loop(count, self._in_memory(strides) + still) for count, strides in self.outer]
        return Tiling(self.places, outer, [*before, main, *after], self.scratch)

    def _in_memory(self, distances: Sequence[int]) -> tuple[int, ...]:
        return tuple(distance // 2 if each in self.halves else distance for each, distance in enumerate(distances))

    def _own_order(self, operand: int) -> list[int]:
        strides = self.strides[operand]
        return sorted((i for i, stride in enumerate(strides) if stride), key=strides.__getitem__)

    def _place(self, place: Place, strides: list[int]) -> int:
        self.places.append(place)
        self.strides.append(strides)
        return len(self.places) - 1

    def _buffer(self, operand: int, counts: Sequence[int], order: Sequence[int]) -> int:
        strides, size = [0] * len(counts), width_of(self.operands[operand].type)
        for i in order:
            strides[i], size = size, size * counts[i]
        place = Place(SCRATCH, self.scratch)
        self.scratch += size + -size % CACHE_LINE
        return self._place(place, strides)

    def _alignment(self, place: int) -> int:
        if place >= len(self.operands):
            return CACHE_LINE
        base = ALIGNMENT if self.operands[place].aligned else 1
        return math.gcd(base, self.places[place].offset, *(loop.strides[place] for loop in self.outer))

    def _between(self, to: int, source: int, counts: Sequence[int]) -> tuple[int, int, list[Loop]]:
        strides = zip(self.strides[to], self.strides[source], strict=True)
        return to, source, [Loop(count, pair) for count, pair in zip(counts, strides, strict=True) if pair[0]]

    def _move(self, to: int, source: int, operand: int, counts: Sequence[int], gathers: bool = False) -> Stage:
        width, alignment = width_of(self.operands[operand].type), math.gcd(self._alignment(to), self._alignment(source))
        return stages.move(*self._between(to, source, counts), width, alignment, gathers=gathers)

    def _compute(self, ports: Sequence[int]) -> Stage:
        loops = [Loop(count, tuple(self.strides[port][i] for port in ports)) for i, count in enumerate(self.counts)]
        return stages.compute(ports, [operand.type for operand in self.operands], merged(loops))


def _looking_ahead(tiling: Tiling, operands: Sequence[int], is_stream: bool) -> Tiling:
    places = list(tiling.places)
    for each in operands if tiling.loops else ():
        places[each] = places[each]._replace(ahead=STREAM_AHEAD if is_stream else tiling.loops[0].strides[each])
    return tiling._replace(places=places)


def _fill(offset: int, loops: Sequence[Loop], width: int) -> Iterator[Tiling]:
    """Zeros in dst, whose strides come first in `loops`."""
    loops = merged(Loop(count, (strides[0], 0)) for count, strides in loops)
    if size := math.prod(loop.count for loop in loops):
        for cut in _cuts(loops, (offset, 0), _box(loops, {_order(loops, 0)}, _stream_tile(size))):
            places = [Place(0, cut.offsets[0]), Place(ZERO, 0)]
            yield Tiling(places, _moving(cut.outer), [stages.move(0, 1, cut.tile, width, width)])


def _arrange(loops: Sequence[Loop], widths: Sequence[int], *, padded: bool, copies: bool) -> tuple[int, list[int]]:
    """The lead, and the operands that pass through scratch: as few bytes of them as can be."""
    if copies:
        return (1 if 1 in _unrepeated(loops) else 0, [0]) if padded else (0, [])
    best: tuple[int, int, list[int]] | None = None
    for lead in _unrepeated(loops) or [0]:
        staged = [
            each for each, width in enumerate(widths) if (padded and not each) or _is_awkward(loops, each, width, lead)
        ]
        if lead and 0 not in staged:
            continue  # dst's own order does as well.
        if not staged:
            return lead, staged
        cost = sum(widths[each] for each in staged)
        best = min(best or (cost, lead, staged), (cost, lead, staged))
    return best[1:] if best else (0, [])


def _is_awkward(loops: Sequence[Loop], operand: int, width: int, lead: int) -> bool:
    """Whether following the lead would cross the operand's grain, or break the lead's rows into short ones."""
    shared = merged(Loop(count, (strides[lead], strides[operand])) for count, strides in loops)
    if operand == lead or len(shared) < 2:
        return False
    row, following = shared[:2]
    if row.strides[1] > width and any(loop.strides[1] == width for loop in shared):
        return True
    return row.count < SHORT_ROW and following.strides[0] == row.count * row.strides[0]


def _unrepeated(loops: Sequence[Loop]) -> list[int]:
    """The operands that no loop broadcasts."""
    moving = _moving(loops)
    return [each for each in range(len(loops[0].strides)) if all(loop.strides[each] for loop in moving)]


def _order(loops: Sequence[Loop], operand: int) -> tuple[int, ...]:
    """The loops along which an operand moves, fastest first."""
    moving = [i for i, loop in enumerate(loops) if loop.count > 1 and loop.strides[operand]]
    return tuple(sorted(moving, key=lambda i: loops[i].strides[operand]))


def _stream_tile(size: int) -> int:
    return min(max(size // STREAM_TILES, STREAM_ELEMENTS[0]), STREAM_ELEMENTS[1])


def _box(loops: Sequence[Loop], orders: set[tuple[int, ...]], budget: int, padding: int = 0) -> list[int]:
    """Each loop's steps in a tile of about `budget` elements, in which all of `orders` have equally long runs."""
    counts = [loop.count for loop in loops]
    if not padding and math.prod(counts) <= budget and len(orders) > 1:
        return counts
    box = [counts[0] if padding else 1, *[1] * (len(counts) - 1)][: len(counts)]
    for doublings in range(1, budget.bit_length()):
        for order in sorted(orders):
            wider, run = list(box), 1 << doublings
            for i in order:
                steps = 1 << max(run.bit_length() - 1, 0)
                wider[i] = max(wider[i], counts[i] if 2 * counts[i] <= 3 * steps else steps)
                run //= counts[i]
            if wider and 2 * (wider[0] + padding) * math.prod(wider[1:]) > 3 * budget:
                return box
            box = wider
    return box


def _cuts(loops: Sequence[Loop], offsets: Sequence[int], box: Sequence[int]) -> Iterator[_Cut]:
    """The whole tiles of `box`, then each kind of partial one."""
    choices = [
        [(steps, count // steps, 0), *([(count % steps, 1, count - count % steps)] if count % steps else [])]
        for (count, _), steps in zip(loops, box, strict=True)
    ]
    for choice in itertools.product(*choices):
        cut = _Cut([], [], list(offsets))
        for (_, strides), (steps, tiles, first) in zip(loops, choice, strict=True):
            cut.tile.append(Loop(steps, strides))
            cut.outer.append(Loop(tiles, tuple(steps * stride for stride in strides)))
            cut.offsets[:] = [offset + first * stride for offset, stride in zip(cut.offsets, strides, strict=True)]
        yield cut


def _moving(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if loop.count > 1]


def _times(numbers: Sequence[int], widths: Sequence[int]) -> tuple[int, ...]:
    return tuple(number * width for number, width in zip(numbers, widths, strict=True))
