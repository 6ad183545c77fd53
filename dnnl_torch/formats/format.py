"""A weight format: the types and blocks of a `Stored`, with no sizes or tensors. Back ends find readers by it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..core.types import DataType
from .stored import TABLES

WHOLE = 1 << 30
"""As the size of a block: one entry serves the whole dimension."""


class Table(NamedTuple):
    type: DataType
    block: tuple[int, int] = (WHOLE, 1)  # Along K, and along N. The default is an entry for each column.


class Dynamic(NamedTuple):
    """Activations quantized on the fly: each run of `block` along K (None: the row) is scaled by amax / type.max."""

    type: DataType
    block: int | None = None


class Ranges(NamedTuple):
    """The least and the greatest of each block's weights and zero, in f32."""

    low: Tensor
    high: Tensor


@dataclass(frozen=True)
class Format:
    """Of weights [G, K, N]. The tables have the names and the meaning that `Stored` gives them."""

    codes: DataType
    scales: Table | None = None
    zero_points: Table | None = None
    second_scales: Table | None = None
    float_offsets: Table | None = None
    permutation: Table | None = None
    offset_scales: Table | None = None
    activations: Dynamic | None = None
    choose: Callable[[Ranges, Format], dict[str, Tensor]] | None = field(default=None, compare=False, repr=False)
    """Gives `quantize` the entries of each table, by name."""

    @property
    def tables(self) -> dict[str, Table]:
        """Those that it has, by name. A checkpoint stores each under the weights' key, "_" and that name."""
        return {name: table for name in TABLES if (table := getattr(self, name))}

    @property
    def block(self) -> tuple[int, int] | None:
        """That of the scales, or None if each column has one."""
        return self.scales.block if self.scales and self.scales.block != (WHOLE, 1) else None
