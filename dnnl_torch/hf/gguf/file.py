"""The container: a header of named values and a list of tensors, whose bytes are mapped and not read."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ...core.errors import InvalidArguments, Unimplemented
from ..readers.ggml import TYPES, GgmlType

Metadata = dict[str, int | float | str]
"""Arrays, such as the tokenizer's, are left out."""

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class Blocks(NamedTuple):
    """A tensor that is not yet read."""

    type: GgmlType
    shape: tuple[int, ...]  # In PyTorch's order, so blocks run along the last dimension.
    read: Callable[[], Tensor]  # Floats, or else the bytes of each row.


class Contents(NamedTuple):
    metadata: Metadata
    tensors: dict[str, Blocks]


def shard_names(name: str) -> list[str]:
    """Of all the files of a model, given any one."""
    if (match := _SHARD.fullmatch(name)) is None or not int(match[2]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def read_shards(paths: list[Path]) -> Contents:
    files = [_read_file(path) for path in paths]
    if (count := files[0].metadata.get("split.count") or 1) != len(files):
        raise InvalidArguments(f"{paths[0]} is one of {count} files; they must keep their names, and lie together")
    return Contents(files[0].metadata, {name: tensor for file in files for name, tensor in file.tensors.items()})


class _Header:
    """Reading past the end raises struct.error."""

    def __init__(self, data: Tensor) -> None:
        self._data, self.at = data.numpy().data, 0

    def number(self, code: str) -> int:
        (value,) = struct.unpack_from(f"<{code}", self._data, self.at)
        self.at += struct.calcsize(f"<{code}")
        return value

    def text(self) -> str:
        size = self.number("Q")
        self.at += size
        return bytes(self._data[self.at - size : self.at]).decode(errors="replace")

    def value(self, kind: int) -> int | float | str | None:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            number = self.number(_NUMBERS[kind])
            return float(str(numpy.float32(number))) if _NUMBERS[kind] == "f" else number  # 1e-6 stays 1e-6.
        kind, count = self.number("I"), self.number("Q")
        if kind in _NUMBERS:
            self.at += count * struct.calcsize(f"<{_NUMBERS[kind]}")
        else:
            for _ in range(count):
                self.value(kind)
        return None


def _read_file(path: Path) -> Contents:
    with path.open("rb") as file:
        if (start := file.read(8)) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
            raise InvalidArguments(
                f"{path} starts with {start!r}; expected a little-endian GGUF file of version 2 or 3"
            )
    data = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8, device="cpu")
    header, metadata, places = _Header(data), {}, {}
    try:
        _, tensor_count, value_count = (header.number("Q") for _ in range(3))
        for _ in range(value_count):
            name = header.text()
            if (value := header.value(header.number("I"))) is not None:
                metadata[name] = value
        for _ in range(tensor_count):
            name, sizes = header.text(), [header.number("Q") for _ in range(header.number("I"))]
            places[name] = tuple(reversed(sizes)), header.number("I"), header.number("Q")
        first = header.at + -header.at % int(metadata.get("general.alignment", 32))
    except (struct.error, KeyError, ArithmeticError, RecursionError):
        raise InvalidArguments(f"{path} is truncated or damaged within its header") from None
    return Contents(metadata, {name: _locate(path, name, data[first:], *place) for name, place in places.items()})


def _locate(path: Path, name: str, data: Tensor, shape: tuple[int, ...], number: int, offset: int) -> Blocks:
    if (kind := TYPES.get(number)) is None:
        raise Unimplemented(f"{path} has {name} in GGUF's type {number}, which is unknown; choose another of its files")
    if not shape or 0 in shape or shape[-1] % kind.weights or (kind.dtype and offset % kind.nbytes):
        raise InvalidArguments(f"{path} is damaged: {name} is {kind.name} of shape {list(shape)} at byte {offset}")
    if (stop := offset + math.prod(shape) // kind.weights * kind.nbytes) > len(data):
        raise InvalidArguments(f"{path} is truncated: {name} lacks {stop - len(data)} bytes")
    return Blocks(kind, shape, lambda: data[offset:stop].view(kind.dtype or torch.uint8).view(*shape[:-1], -1))
