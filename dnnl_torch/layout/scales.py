"""The one check of scales and other tables against their data. A table's shape says what a oneDNN mask would."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import NamedTuple

from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..core.types import E8M0, S8, U8
from .blocks import Block, Blocks

# A table that another one scales may hold small integers.
_SCALED_BY = {"scales": "second_scales", "float_offsets": "offset_scales"}


class Fitted(NamedTuple):
    """A table beside its data. Where one entry serves a whole dimension, it has the data's size there and stride 0."""

    table: Spec
    block: tuple[int, ...]  # For each dimension, how many of the data's indices share an entry.

    def as_operand(self, data: Spec) -> tuple[Spec, Blocks]:
        """In the data's shape, as a walk takes it."""
        blocks = tuple(Block(dim, size, 0) for dim, size in enumerate(self.block, -data.ndim) if size != 1)
        return self.table._replace(shape=data.shape), blocks


def check_block(
    block: Sequence[int] | None, ndim: int, argument: str = "block", limit: int = 1 << 61
) -> tuple[int, int] | None:
    if block is None:
        return None
    sizes = block if isinstance(block, (tuple, list)) else ()
    if len(sizes) != 2 or not all(isinstance(size, Integral) and size is not True and int(size) > 0 for size in sizes):
        raise InvalidArguments(f"{argument} is {block!r}; expected two positive sizes, for the last two dimensions")
    if max(sizes) > limit:
        raise InvalidArguments(f"{argument} is {tuple(block)}; the limit is {limit} in each dimension")
    if ndim < 2:
        raise InvalidArguments(f"{argument} is {tuple(block)}; it needs two dimensions, and the tensor has {ndim}")
    return int(block[0]), int(block[1])


def fit_table(
    name: str,
    table: Spec,
    data: Spec,
    block: tuple[int, int] | None,
    argument: str,
    misfit: str = "",
    beside: Collection[str] = (),
) -> Fitted:
    """Check the table that `Stored` calls `name` against its data.

    `misfit` replaces the message for a wrong shape, and `beside` names the data's other tables.
    """
    if not (table.type is S8 and _SCALED_BY.get(name) in beside):
        table = _checked_type(name, table, data, argument)
    table.require_device(data.device, argument)
    if table.ndim == 0:
        return Fitted(table.broadcast_to(data.shape, argument), (1,) * data.ndim)
    sizes = [*[1] * (data.ndim - 2), *block] if block and name != "permutation" else [1] * data.ndim
    counts = [(full + size - 1) // size for full, size in zip(data.shape, sizes, strict=True)]
    if table.ndim != data.ndim or any(
        have != 1 and have != full and have != count
        for have, full, count in zip(table.shape, data.shape, counts, strict=True)
    ):
        blocked = f"its count of blocks, {counts}" if block else "a count of blocks whose sizes `block` gives"
        usual = f"a 0-D tensor, or {data.ndim} dimensions that are each 1, as in {list(data.shape)}, or {blocked}"
        raise InvalidArguments(misfit or f"{argument} has shape {list(table.shape)}; expected {usual}")
    shape, strides = list(table.shape), list(table.strides)
    for dim, count in enumerate(table.shape):
        if count == 1:
            shape[dim], strides[dim] = data.shape[dim], 0
        if shape[dim] == data.shape[dim]:
            sizes[dim] = 1
    return Fitted(table._replace(shape=tuple(shape), strides=tuple(strides)), tuple(sizes))


def _checked_type(name: str, table: Spec, data: Spec, argument: str) -> Spec:
    if name in ("zero_points", "permutation"):
        if table.type.kind != "int":
            raise InvalidArguments(f"{argument} has type {table.type}; expected an integer type")
    elif name == "scales" and table.type is U8:  # As in checkpoints, and before torch had a dtype for e8m0.
        return table._replace(type=E8M0)
    elif not table.type.is_float:
        also = ", or uint8 for e8m0 codes" if name == "scales" else ""
        raise InvalidArguments(f"{argument} has type {table.type}; expected a float type{also}")
    if name == "zero_points" and data.type.kind != "int":
        raise InvalidArguments(f"{argument} is given for {data.type} data; only integers have zero points")
    return table
