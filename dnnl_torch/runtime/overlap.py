"""Whether `out` shares memory with itself or with an input."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..core.errors import InvalidArguments

_OVERLAP_SEARCH_LIMIT = 100_000


class _Extent(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_bytes: int


def check_overlap(
    kind: str, out: Tensor, inputs: Mapping[str, Tensor], in_place: Collection[str], argument: str = "out"
) -> None:
    """Refuse an `out` that shares memory with itself or an input, unless it is exactly one of those `in_place`."""
    if not out.is_contiguous() and _overlaps_itself(_extent(out)):
        raise InvalidArguments(
            f"{kind}: {argument} has shape {list(out.shape)} and strides {list(out.stride())}, so it overlaps itself"
        )
    storage = out.untyped_storage()
    start = storage.data_ptr()
    stop = start + storage.nbytes()
    for name, tensor in inputs.items():
        may_be_out = name in in_place
        if (may_be_out and tensor is out) or tensor.data_ptr() >= stop:
            continue
        storage = tensor.untyped_storage()
        if storage.data_ptr() + storage.nbytes() <= start:
            continue
        ours, theirs, distance = _extent(out), _extent(tensor), tensor.data_ptr() - out.data_ptr()
        if not (may_be_out and distance == 0 and ours == theirs) and _overlap(ours, theirs, distance):
            allowed = "exactly that tensor or apart from it" if may_be_out else "apart from it"
            raise InvalidArguments(f"{kind}: {argument} overlaps {name}; expected it to be {allowed}")


def _extent(tensor: Tensor) -> _Extent:
    shape, strides = tensor.shape, tensor.stride()
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    return _Extent(tuple(shape[dim] for dim in dims), tuple(strides[dim] for dim in dims), tensor.element_size())


@functools.lru_cache(maxsize=256)
def _overlaps_itself(extent: _Extent) -> bool:
    """Only the difference of two indices matters, so each dimension's first slice is compared with its others."""
    shape, strides, size = extent
    return 0 not in shape and any(
        _overlap(
            _Extent(shape[dim + 1 :], strides[dim + 1 :], size),
            _Extent((shape[dim] - 1, *shape[dim + 1 :]), strides[dim:], size),
            strides[dim] * size,
        )
        for dim in range(len(shape))
    )


@functools.lru_cache(maxsize=256)
def _overlap(first: _Extent, second: _Extent, distance: int) -> bool:
    """Exact, so that two interleaved views, such as the halves of each row, count as apart."""
    try:
        base = 1 << 62
        return bool(np.shares_memory(_array(first, base), _array(second, base + distance), _OVERLAP_SEARCH_LIMIT))
    except np.exceptions.TooHardError:
        return True


def _array(extent: _Extent, address: int) -> NDArray[np.void]:
    """An array with no memory behind it, whose addresses NumPy can reason about."""
    shape, strides, size = extent
    layout = {"shape": shape, "strides": tuple(stride * size for stride in strides), "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (address, True), **layout}))
