"""The loop-nest planner: layouts become a few rectangular nests, in which every offset is linear in the counters.

Kernels never see a block or a tail. A dimension is cut wherever an operand's offset stops being linear, which covers
a partial last block, block scales and blocks that do not divide each other. Strided operands always give one nest.
So do blocks that divide their dimension, and a dimension shorter than its innermost block (3 channels in `nChw16c`).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..core.spec import Spec
from .blocks import Blocks, Digit, digits, offset, padded_shape

MAX_NESTS = 64


class Loop(NamedTuple):
    """Strides count elements and are never negative. There is one for each operand, dst's first."""

    count: int  # type: ignore[assignment]
    strides: tuple[int, ...]


class Nest(NamedTuple):
    """Operand o is at offsets[o] + sum(counter * loop.strides[o]), in elements from its data pointer.

    `loops` is innermost first, sorted by dst's stride and merged. There are at least two, and only those two can have
    a count of 1. If `transposed`, some input is fastest along a loop other than dst's, and that loop has been moved to
    loops[1], so that the first two span the tile to transpose.

    After its count, loops[0] goes on for `padding` more steps that read nothing and store zero bits in dst.
    A nest that is all padding has loops[0].count == 0.
    """

    loops: tuple[Loop, ...]
    offsets: tuple[int, ...]
    padding: int = 0
    transposed: bool = False

    @property
    def size(self) -> int:
        """The elements of dst that it writes."""
        return (self.loops[0].count + self.padding) * math.prod(loop.count for loop in self.loops[1:])

    def split(self, position: int, inner: int) -> Nest:
        """One loop as two, the first of `inner` steps. That must divide its count, and it must have no padding."""
        count, strides = self.loops[position]
        halves = Loop(inner, strides), Loop(count // inner, tuple(stride * inner for stride in strides))
        return self._replace(loops=(*self.loops[:position], *halves, *self.loops[position + 1 :]))

    def move(self, position: int, to: int) -> Nest:
        """The same work in another order. A loop with padding must stay first."""
        loops = list(self.loops)
        loops.insert(to, loops.pop(position))
        return self._replace(loops=tuple(loops))


class _Piece(NamedTuple):
    """A part of one dimension's range."""

    loops: tuple[Loop, ...]
    offsets: tuple[int, ...]
    padding: int = 0


def plan(operands: Sequence[Spec], blocks: Sequence[Blocks]) -> tuple[Nest, ...]:
    """Nests that together write each element of operands[0] once, padding too. It gives up after MAX_NESTS + 1."""
    return tuple(itertools.islice(_nests(operands, blocks), MAX_NESTS + 1)) if operands[0].numel else ()


def merged(loops: Iterable[Loop]) -> list[Loop]:
    """Sorted by the first stride, without loops of one step, and joined wherever every operand runs straight on."""
    result: list[Loop] = []
    for loop in sorted((loop for loop in loops if loop.count != 1), key=lambda loop: loop.strides):
        if result and loop.strides == tuple(stride * result[-1].count for stride in result[-1].strides):
            result[-1] = Loop(result[-1].count * loop.count, result[-1].strides)
        else:
            result.append(loop)
    return result


def _nests(operands: Sequence[Spec], blocks: Sequence[Blocks]) -> Iterator[Nest]:
    dst, width = operands[0], len(operands)
    axes = [[digits(*pair, dim) for pair in zip(operands, blocks, strict=True)] for dim in range(dst.ndim)]
    real = [_pieces(axis, 0, size) for axis, size in zip(axes, dst.shape, strict=True)]
    if not blocks[0]:
        yield from (_join(pieces, width) for pieces in itertools.product(*real))
        return

    # The rest of dst's innermost block shares cache lines with the data, so one nest writes both.
    inner, written, padded = blocks[0][-1].dim + dst.ndim, list(dst.shape), padded_shape(dst, blocks[0])
    if len(real[inner][-1].loops) == 1:
        real[inner][-1] = real[inner][-1]._replace(padding=-dst.shape[inner] % blocks[0][-1].size)
        written[inner] += real[inner][-1].padding
    yield from (_join(pieces, width) for pieces in itertools.product(*real))

    unread = [[axis[0]] + [[]] * (width - 1) for axis in axes]
    ranges = [(0, size) for size in padded]
    for dim in sorted(range(dst.ndim), key=lambda dim: dim == inner):
        if written[dim] < padded[dim]:
            ranges[dim] = written[dim], padded[dim]
            for pieces in itertools.product(*(_pieces(axis, *ranges[d]) for d, axis in enumerate(unread))):
                (first, *rest), offsets, _, _ = _join(pieces, width)
                yield Nest((Loop(0, first.strides), *rest), offsets, first.count)
        ranges[dim] = 0, dst.shape[dim]


def _pieces(axis: list[list[Digit]], start: int, stop: int) -> list[_Piece]:
    return list(itertools.islice(_cut(axis, start, stop), MAX_NESTS + 1))


def _cut(axis: list[list[Digit]], start: int, stop: int) -> Iterator[_Piece]:
    """Indices from `start` to `stop` of a dimension, for which `axis` has each operand's digits."""
    weights = {digit.weight for operand in axis for digit in operand[1:]}
    while start < stop:
        offsets = tuple(offset(operand, start) for operand in axis)
        crossed = [weight for weight in weights if start // weight != (stop - 1) // weight]
        if not crossed:
            strides = tuple(operand[0].stride if operand else 0 for operand in axis)
            yield _Piece((Loop(stop - start, strides),), offsets)
            return
        period = math.lcm(*crossed)
        repeats = (stop - start) // period
        if start % period == 0 and repeats > 1:
            strides = tuple(offset(operand, start + period) - offset(operand, start) for operand in axis)
            for piece in _cut(axis, start, start + period):
                yield piece._replace(loops=(*piece.loops, Loop(repeats, strides)))
            start += repeats * period
        else:
            edge = next(edge for step in (period, max(crossed)) if (edge := (start // step + 1) * step) < stop)
            yield from _cut(axis, start, edge)
            start = edge


def _join(pieces: Sequence[_Piece], width: int) -> Nest:
    """The nest over one piece of each dimension."""
    loops = [piece.loops[0] for piece in pieces if piece.padding]
    loops += merged(loop for piece in pieces if not piece.padding for loop in piece.loops)
    loops = loops or [Loop(1, (1,) * width)]
    loops += [Loop(1, (0,) * width)] * (2 - len(loops))
    offsets = tuple(sum(piece.offsets[operand] for piece in pieces) for operand in range(width))
    nest = Nest(tuple(loops), offsets, sum(piece.padding for piece in pieces))
    for operand in range(1, width):
        strides = [loop.strides[operand] for loop in loops]
        if strides[0] and (fastest := strides.index(min(filter(None, strides)))):
            return nest.move(fastest, 1)._replace(transposed=True)
    return nest
