"""oneDNN's format tags: `acdb` and `ABc16b16a2b`, and names such as `nChw16c`, which are read by rule."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch

from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..core.types import DataType
from .blocks import Block, Blocks

LETTERS = "abcdefghijkl"
MAX_BLOCKS = 12
MAX_BLOCK_ELEMENTS = 1 << 24
MAX_PADDING = 1 << 26
"""Elements. More is allowed only while the buffer is within MAX_GROWTH times its data."""
MAX_GROWTH = 256

_SPATIAL = ("", "w", "hw", "dhw")
_ALPHABETS = (
    *(lead + spatial for lead in ("nc", "oi", "goi") for spatial in _SPATIAL),
    *("x", "tn", "tnc", "ldnc", "ldio", "ldgo", "ldigo"),
)
"""The dimensions of each family of names, in logical order."""


class Tag(NamedTuple):
    """The outer dimensions and then the blocks, as (dimension, size), both slowest first."""

    order: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        blocked = {dim for dim, _ in self.blocks}
        outer = "".join(LETTERS[dim].upper() if dim in blocked else LETTERS[dim] for dim in self.order)
        return outer + "".join(f"{size}{LETTERS[dim]}" for dim, size in self.blocks)

    @property
    def mT(self) -> Tag:
        """The same bytes, with the last two logical dimensions exchanged."""
        *others, rows, columns = range(len(self.order))
        name = (*others, columns, rows)
        return Tag(tuple(name[dim] for dim in self.order), tuple((name[dim], size) for dim, size in self.blocks))

    def padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(count * self._block(dim) for dim, count in enumerate(self._outer(shape)))

    def lay_out(self, shape: Sequence[int], type: DataType, device: torch.device) -> tuple[Spec, Blocks]:
        """Where each element of a dense buffer lies."""
        blocks, step = [], 1
        for dim, size in reversed(self.blocks):
            blocks += [Block(dim - len(shape), size, step)] * (size > 1)
            step *= size
        outer = Spec.dense(self._outer(shape), type, device, self.order)
        strides = tuple(stride * step for stride in outer.strides)
        return Spec(tuple(shape), strides, type, device), tuple(reversed(blocks))

    def check_padding(self, shape: Sequence[int]) -> None:
        data, padded = math.prod(shape), math.prod(self.padded(shape))
        if padded - data > MAX_PADDING and padded > MAX_GROWTH * data:
            raise InvalidArguments(
                f"tag {str(self)!r} pads shape {list(shape)} to {padded} elements; "
                f"the limit is {MAX_PADDING} elements of padding, or {MAX_GROWTH} times the data"
            )

    def _block(self, dim: int) -> int:
        return math.prod(size for blocked, size in self.blocks if blocked == dim)

    def _outer(self, shape: Sequence[int]) -> list[int]:
        return [(size + self._block(dim) - 1) // self._block(dim) for dim, size in enumerate(shape)]


def parse(text: str | None, ndim: int) -> Tag:
    """The tag of a tensor with `ndim` dimensions. None is row-major."""
    if ndim > len(LETTERS):
        raise InvalidArguments(f"the tensor has {ndim} dimensions; the limit is {len(LETTERS)}")
    if text is None:
        return Tag(tuple(range(ndim)))
    if not isinstance(text, str):
        raise InvalidArguments(f"tag is {text!r}; expected a string such as {_examples(ndim)}")
    return _parse(text.strip(), ndim)


@functools.lru_cache(maxsize=1024)
def _parse(text: str, ndim: int) -> Tag:
    def refuse(position: int, cause: str) -> NoReturn:
        first = max(position - 60, 0)
        shown = "".join(each if each.isprintable() else "?" for each in text[first : position + 20])
        raise InvalidArguments(
            f"tag is malformed at character {position + 1}: {cause}\n    {shown}\n    {'^':>{position - first + 1}}\n"
            f"A tag of {ndim} dimensions looks like {_examples(ndim)}"
        )

    outer = re.split("[^A-Za-z]", text, maxsplit=1)[0]
    letters = outer.lower()
    if text[len(outer) :] and text[len(outer)] not in "0123456789":
        refuse(len(outer), f"{text[len(outer)]!r} is neither a letter nor a block size")
    alphabet = _alphabet(letters, ndim)
    for position, letter in enumerate(letters):
        if letter in letters[:position]:
            refuse(position, f"{letter!r} comes twice")
        if letter not in alphabet:
            refuse(position, f"{letter!r} is not one of the dimensions {alphabet!r}")
    if len(letters) != ndim:
        refuse(min(len(letters), ndim), f"{outer!r} has {len(letters)} dimensions, and the tensor has {ndim}")

    blocks: list[tuple[int, int]] = []
    for block in re.compile("(?=.)([0-9]*)(.?)", re.DOTALL).finditer(text, len(outer)):
        size, letter = block.groups()
        if not size or size.startswith("0"):
            refuse(block.start(), "expected a block size, from 1 up")
        if not letter or letter not in alphabet:
            refuse(block.start(2), f"expected the blocked dimension, one of {alphabet!r}")
        if letter.upper() not in outer:
            refuse(letters.index(letter), f"{letter!r} has a block, so it must be a capital here")
        blocks.append((alphabet.index(letter), int(size[:12])))
        if len(blocks) > MAX_BLOCKS:
            refuse(block.start(), f"the limit is {MAX_BLOCKS} blocks")
        if math.prod(size for _, size in blocks) > MAX_BLOCK_ELEMENTS:
            refuse(block.start(), f"the blocks and their padding pass the limit of {MAX_BLOCK_ELEMENTS} elements")
    for position, letter in enumerate(outer):
        if letter.isupper() and letter.lower() not in text[len(outer) :]:
            refuse(position, f"{letter!r} is a capital, so a block such as '16{letter.lower()}' must follow")
    return Tag(tuple(map(alphabet.index, letters)), tuple(blocks))


def _alphabet(letters: str, ndim: int) -> str:
    """The family that has just these letters, or failing that the nearest of the right rank."""
    used = set(letters)
    for alphabet in (LETTERS[: len(used)], *_ALPHABETS):
        if set(alphabet) == used:
            return alphabet
    candidates = [LETTERS[:ndim], *(alphabet for alphabet in _ALPHABETS if len(alphabet) == ndim)]
    return max(candidates, key=lambda alphabet: len(used & set(alphabet)))


def _examples(ndim: int) -> str:
    plain = Tag(tuple(range(ndim)))
    return f"'{plain}' or '{plain._replace(blocks=((min(1, ndim - 1), 16),))}'" if ndim else "''"
