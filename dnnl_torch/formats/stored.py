"""An operand of a product as one value, from the public function down to the kernel's launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from torch import Tensor
from typing_extensions import NamedTuple

from ..core.spec import T

U = TypeVar("U")


class Stored(NamedTuple, Generic[T]):
    """Data with the named tables that say what it stands for. An ordinary tensor is `Stored(tensor)`.

        values = second_scales * scales * (data - zero_points) + offset_scales * float_offsets

    Each table has data's rank, and an entry for each block of it. Those of SECOND_LEVEL have their own blocks.
    `permutation` varies along one of the last two dimensions, K, and says where each logical index is stored. The other
    tables go by the stored order.
    """

    data: T
    scales: T | None = None
    zero_points: T | None = None
    form: str = ""  # If `data` is the buffer of a `Packed`, the text of its `Form`.
    second_scales: T | None = None
    float_offsets: T | None = None
    permutation: T | None = None
    offset_scales: T | None = None

    def tables(self) -> dict[str, T]:
        """Those that it has, by name."""
        return {name: self[at] for name, at in _POSITIONS if self[at] is not None}  # type: ignore[misc]

    @property
    def has_further_tables(self) -> bool:
        return not (self.second_scales is None and self.float_offsets is None and self.permutation is None)

    def map(self, function: Callable[[T], U]) -> Stored[U]:
        """With `function` applied to the data and to each table."""
        tables = {name: function(table) for name, table in self.tables().items()}
        return with_tables(function(self.data), tables, self.form)


FURTHER_TABLES = ("second_scales", "float_offsets", "permutation", "offset_scales")
"""Those beyond oneDNN's own."""

SECOND_LEVEL = ("second_scales", "offset_scales")
"""Those that scale another table."""

TABLES = ("scales", "zero_points", *FURTHER_TABLES)
_POSITIONS = [(name, Stored._fields.index(name)) for name in TABLES]


def with_tables(data: U, tables: Mapping[str, U], form: str = "") -> Stored[U]:
    return Stored(data, form=form, **tables)


def spread(table: Tensor, shape: Sequence[int], block: Sequence[int] | None) -> Tensor:
    """`table`, of the same rank as data of `shape`, with each entry repeated over its block so that it broadcasts."""
    for dim, size in blocked_dims(table.shape, shape, block):
        table = table.repeat_interleave(size, dim).narrow(dim, 0, shape[dim])
    return table


def blocked_dims(counts: Sequence[int], shape: Sequence[int], block: Sequence[int] | None) -> list[tuple[int, int]]:
    """Each dimension in which a table of shape `counts` has an entry for a block, and the block's size there."""
    return [(dim, size) for dim, size in enumerate(block or (), len(shape) - 2) if counts[dim] not in (1, shape[dim])]


def dequantize(stored: Stored[Tensor]) -> Tensor:
    """The values, from data and tables that have been widened to one float type and spread."""
    values = stored.data
    if stored.zero_points is not None:
        values = values - stored.zero_points
    if stored.scales is not None:
        values = values * stored.scales
    if stored.second_scales is not None:
        values = values * stored.second_scales
    if (offsets := stored.float_offsets) is not None:
        values = values + (offsets if stored.offset_scales is None else offsets * stored.offset_scales)
    if stored.permutation is not None:
        places = stored.permutation.expand_as(values)
        dim = -1 if places.stride(-1) and places.shape[-1] > 1 else -2
        values = values.gather(dim, places.long().clamp(0, values.shape[dim] - 1))  # A GPU would abort out of range.
    return values
