"""The layers of a hybrid model's cache that hold a state of fixed size, as linear attention and Mamba do.

The model's own step changes such a state in place. So it is given a twin of each layer, which is filled before every
step, and copied back only once the step is accepted.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Sequence
from operator import is_

import torch
from torch import Tensor

from ..torch_internals import copy_each

KINDS = ("LinearAttentionLayer", "DummyLayer")  # The second stands for a layer that keeps nothing.


def is_recurrent(layer: object) -> bool:
    kind = type(layer)
    is_known = kind.__module__ == "transformers.cache_utils" and kind.__name__ in KINDS
    return is_known and not getattr(layer, "record_past", False)


def _values(layers: Sequence[object]) -> Iterator[object]:
    for layer in layers:
        for value in vars(layer).values():
            yield from value.values() if isinstance(value, dict) else (value,)


def _states(layers: Sequence[object], device: torch.device) -> list[Tensor]:
    return [value for value in _values(layers) if isinstance(value, Tensor) and value.device == device]


def outline(layers: Sequence[object], device: torch.device) -> tuple[Hashable, ...]:
    """Everything about the layers but the values of their states."""

    def of(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return (value.shape, value.dtype) if value.device == device else str(value)
        return tuple(map(id, value)) if isinstance(value, list) else value

    return tuple(map(of, _values(layers)))


def _twin(layer: object) -> object:
    """`deepcopy` would refuse a state that a prompt with gradients has written."""

    def of(value: object) -> object:
        if isinstance(value, dict):
            return {key: of(each) for key, each in value.items()}
        return value.clone() if isinstance(value, Tensor) else copy.copy(value)

    twin = copy.copy(layer)
    vars(twin).update({name: of(value) for name, value in vars(layer).items()})
    return twin


class Twins:
    def __init__(self, layers: Sequence[object], device: torch.device) -> None:
        self.layers, self._device = [_twin(layer) for layer in layers], device
        self._states, self._outline = _states(self.layers, device), outline(layers, device)
        self.nbytes = sum(state.nbytes for state in self._states)

    def match(self, layers: Sequence[object]) -> bool:
        return outline(layers, self._device) == self._outline

    def are_in_place(self) -> bool:
        """Whether a step has done no more than write into the states, which is all that a graph repeats."""
        return self.match(self.layers) and all(map(is_, _states(self.layers, self._device), self._states))

    def load(self, layers: Sequence[object]) -> None:
        if self._states:
            copy_each(self._states, _states(layers, self._device))

    def commit(self, layers: Sequence[object]) -> None:
        if self._states:
            copy_each(_states(layers, self._device), self._states)
