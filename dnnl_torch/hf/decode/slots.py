"""Buffers with room to spare, for a step to read and write at fixed addresses.

The caller's cache stays transformers' own `DynamicCache`. A slot copies it in once, and after each step gives it longer
views of the buffers. A step writes only past the end of every view, and a slot takes another cache only when no view of
it is left anywhere, so nothing that a caller holds is ever overwritten.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..torch_internals import storage_users
from .calls import Call
from .graphs import Graph
from .recurrent import Twins

IDLE_BYTES = 576 << 20
"""The most that a model's graphs and idle buffers may hold. The allocator reserves up to a third more for them."""

MOST_SLOTS = 8
_GRAIN = 128  # Capacities are multiples of this, and leave at least this much room.

_keys_of, _values_of, _length_of = attrgetter("keys"), attrgetter("values"), attrgetter("cumulative_length")


def window_of(layer: DynamicLayer) -> int | None:
    return layer.sliding_window if type(layer) is DynamicSlidingWindowLayer else None


def _held(length: int, window: int | None) -> int:
    """How many of `length` tokens a layer of the cache keeps."""
    return length if window is None else min(length, window - 1)


class Shape(NamedTuple):
    """A layer of a cache, less its length."""

    window: int | None
    key_heads: int
    key_width: int
    value_heads: int
    value_width: int
    dtype: torch.dtype


def shapes_of(call: Call, device: torch.device) -> tuple[Shape, ...] | None:
    """None unless every layer is on `device`, with what it should have of the call's past tokens."""
    shapes = []
    for layer in call.attending:
        if getattr(layer, "record_past", False):
            return None
        window, keys, values = window_of(layer), layer.keys, layer.values
        if layer.get_seq_length() != call.length:
            return None
        expected = len(call.tokens), _held(call.length, window)
        for tensor in keys, values:
            if type(tensor) is not Tensor or tensor.ndim != 4 or tensor.shape[::2] != expected:
                return None
            if tensor.device != device or tensor.dtype != keys.dtype:
                return None
        shapes.append(Shape(window, keys.shape[1], keys.shape[3], values.shape[1], values.shape[3], keys.dtype))
    return tuple(shapes)


@dataclass
class Span:
    """The stretch of the text that some layers' buffers cover."""

    position: Tensor  # Of the new token in the buffers, as int64 [1].
    mask: Tensor  # bool [B, capacity], false for padding.
    start: int = 0  # The place in the text of the buffers' first token.


class Buffers(NamedTuple):
    keys: Tensor
    values: Tensor
    span: Span
    window: int | None


class Layout(NamedTuple):
    """What two calls must agree in to use the same slot."""

    batch: int
    shapes: tuple[Shape, ...]
    recurrent: Hashable  # The outline of the cache's other layers.
    device: torch.device
    drops_past: bool  # Whether a sliding layer's buffers start at its window, rather than with the text.
    context: Hashable

    def span_of(self, shape: Shape) -> int | None:
        return shape.window if self.drops_past else None

    def capacities(self, length: int) -> dict[int | None, int]:
        """For each span. Growing by a quarter wastes little, and copies each token only a few times."""
        room = max(length // 4, _GRAIN)
        return {
            span: -(-(_held(length, span) + room) // _GRAIN) * _GRAIN for span in set(map(self.span_of, self.shapes))
        }


class Slot:
    """A step's inputs and cache, and the graph that reads them."""

    def __init__(self, layout: Layout, call: Call) -> None:
        self.layout, self.capacities = layout, layout.capacities(call.length)
        self.tokens, self.positions = (self._new(torch.int64, layout.batch, 1) for _ in range(2))
        self.spans = {
            span: Span(self._new(torch.int64, 1), self._new(torch.bool, layout.batch, capacity))
            for span, capacity in self.capacities.items()
        }
        self.layers: list[Buffers] = []
        self.twins = Twins(call.recurrent, layout.device)
        self.nbytes = self.twins.nbytes
        self.graph: Graph | None = None
        self.has_run = False
        self.owner: weakref.ref[DynamicCache] | None = None
        self._length = 0
        self._is_masked = False
        self._given: list[Tensor] = []  # The views that the owner was last given: all keys, then all values.
        self._sliding: list[int] = [index for index, shape in enumerate(layout.shapes) if shape.window is not None]
        self._own_users = storage_users(self.tokens)

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.layout.device)

    def _tensors(self) -> list[Tensor]:
        return [*map(_keys_of, self.layers), *map(_values_of, self.layers)]

    def is_owned_by(self, cache: object) -> bool:
        return self.owner is not None and self.owner() is cache

    def continues(self, call: Call) -> bool:
        """Whether the call's cache is just as the last step left it, and there is room for another token."""
        layers, length = call.attending, call.length
        return (
            length == self._length
            and len(call.tokens) == self.layout.batch
            and len(layers) == len(self.layers)
            and self.twins.match(call.recurrent)
            and all(map(is_, [*map(_keys_of, layers), *map(_values_of, layers)], self._given))
            and all(_length_of(layers[index]) == length and not layers[index].record_past for index in self._sliding)
            and all(length - span.start < self.capacities[name] for name, span in self.spans.items())
        )

    def suits(self, layout: Layout, length: int) -> bool:
        """Whether it is free for such a cache, has room, and would not waste much."""
        if self.owner is not None or layout != self.layout:
            return False
        fits = (
            _held(length, span) < self.capacities[span] <= 2 * ideal
            for span, ideal in layout.capacities(length).items()
        )
        return all(fits) and all(storage_users(tensor) == self._own_users for tensor in self._tensors())

    def adopt(self, call: Call, on_death: Callable[[object], None]) -> None:
        """Copy the cache in. It lets go of each layer at once, so that it is never held twice."""
        for name, span in self.spans.items():
            span.start = call.length - _held(call.length, name)
            span.mask.fill_(True)
        for index, (layer, shape) in enumerate(zip(call.attending, self.layout.shapes, strict=True)):
            if index == len(self.layers):
                self.layers.append(self._allocate(shape))
            else:  # A view is saved with all its storage, and a masked NaN would still spoil a product.
                self.layers[index].keys.zero_()
                self.layers[index].values.zero_()
            keys, values = self._views(self.layers[index], call.length)
            layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
        self._given = [*map(_keys_of, call.attending), *map(_values_of, call.attending)]
        self._length, self._is_masked, self.owner = call.length, False, weakref.ref(call.cache, on_death)

    def _allocate(self, shape: Shape) -> Buffers:
        batch, span = self.layout.batch, self.layout.span_of(shape)
        keys = self._new(shape.dtype, batch, shape.key_heads, self.capacities[span], shape.key_width)
        values = self._new(shape.dtype, batch, shape.value_heads, self.capacities[span], shape.value_width)
        self.nbytes += keys.nbytes + values.nbytes
        return Buffers(keys, values, self.spans[span], shape.window)

    @staticmethod
    def _views(layer: Buffers, length: int) -> tuple[Tensor, Tensor]:
        count = _held(length, layer.window)
        first = length - count - layer.span.start
        return layer.keys.narrow(2, first, count), layer.values.narrow(2, first, count)

    def release(self) -> None:
        self.owner, self._given = None, []

    def load(self, call: Call) -> None:
        """Write the step's inputs. The device waits for this, so it is kept to a few launches."""
        self.tokens.copy_(call.tokens)
        if call.positions is None:
            self.positions.fill_(call.length)
        else:
            self.positions.copy_(call.positions)
        for span in self.spans.values():
            span.position.fill_(call.length - span.start)
            if call.mask is not None:
                count = call.length + 1 - span.start
                span.mask.narrow(1, 0, count).copy_(call.mask.narrow(1, span.start, count))
            elif self._is_masked:
                span.mask.fill_(True)
        self._is_masked = call.mask is not None
        self.twins.load(call.recurrent)

    def commit(self, call: Call) -> None:
        """Show the cache the token that the step has written. Until then, the step has changed nothing."""
        self.twins.commit(call.recurrent)
        layers, self._length = call.attending, self._length + 1
        for layer, buffers in zip(layers, self.layers, strict=True):
            layer.keys, layer.values = self._views(buffers, self._length)
        for index in self._sliding:
            layers[index].cumulative_length = self._length
        self._given = [*map(_keys_of, layers), *map(_values_of, layers)]


class Slots:
    """A model's slots, the latest first. Dropping one is always safe, as its cache keeps the buffers."""

    def __init__(self, keeps_idle: bool) -> None:
        self.all: list[Slot] = []
        self._keeps_idle = keeps_idle  # A slot outlives its cache only for the sake of a CUDA graph.
        reference = weakref.ref(self)

        def on_death(cache: object) -> None:
            if (slots := reference()) is not None:
                slots.release(None)

        self._on_death = on_death

    def continued_by(self, call: Call, context: Hashable) -> Slot | None:
        for slot in self.all:
            if slot.is_owned_by(call.cache):
                return slot if slot.layout.context == context and slot.continues(call) else None
        return None

    def seat(self, call: Call, layout: Layout) -> Slot:
        """A slot that now holds the call's cache. Beam search comes here at every step, and gets the same one."""
        self._disown(call.cache)
        suitable = (slot for slot in self.all if slot.suits(layout, call.length))
        if (slot := max(suitable, key=attrgetter("nbytes"), default=None)) is None:
            self.trim()
            slot = Slot(layout, call)
        slot.adopt(call, self._on_death)
        self.all = [slot, *(other for other in self.all if other is not slot)]
        self.trim()
        return slot

    def release(self, cache: object) -> None:
        """The cache goes its own way. None stands for those that have died."""
        if self._disown(cache):
            self.trim()

    def _disown(self, cache: object) -> bool:
        owned = [slot for slot in self.all if slot.is_owned_by(cache)]
        for slot in owned:
            slot.release()
        return bool(owned)

    def trim(self) -> None:
        kept: list[Slot] = []
        total = 0
        for slot in self.all:
            is_idle = slot.owner is None
            size = (slot.graph.nbytes if slot.graph else 0) + (slot.nbytes if is_idle else 0)
            is_in_use = not is_idle and not kept
            if is_in_use or (total + size <= IDLE_BYTES and (self._keeps_idle or not is_idle)):
                kept.append(slot)
                total += size
        self.all = kept[:MOST_SLOTS]
