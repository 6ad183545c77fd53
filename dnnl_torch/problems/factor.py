"""One side of a product, as descriptors hold it: its data, with the tables that say what the data stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..formats import schemes
from ..formats.format import WHOLE, Dynamic, Format, Table
from ..formats.stored import FURTHER_TABLES, SECOND_LEVEL, TABLES, Stored
from ..layout.form import Form
from ..layout.scales import Fitted, check_block, fit_table
from ..layout.tags import Tag
from .checks import MAX_SIZE, require_tensors


class Factor(NamedTuple):
    """The specs of a `Stored`, whose data is here the logical tensor and not a buffer.

    Each table has data's rank, with stride 0 where it repeats. Over the last two dimensions it has one entry for a
    block, so element (i, j) takes entry (i // block[0], j // block[1]). The last block may be partial.
    A 4-bit `data` is dense in either order of those two, with the even offset in a byte's low nibble.
    """

    data: Spec
    scales: Spec | None = None
    zero_points: Spec | None = None
    scales_block: tuple[int, int] = (1, 1)
    zero_points_block: tuple[int, int] = (1, 1)
    second_scales: Spec | None = None
    float_offsets: Spec | None = None
    float_offsets_block: tuple[int, int] = (1, 1)
    permutation: Spec | None = None
    offset_scales: Spec | None = None
    second_scales_block: tuple[int, int] = (1, 1)
    offset_scales_block: tuple[int, int] = (1, 1)

    @property
    def mT(self) -> Factor:
        return Factor._make(field and (field.mT if isinstance(field, Spec) else field[::-1]) for field in self)

    @property
    def tables(self) -> dict[str, Spec]:
        return {name: table for name in TABLES if (table := getattr(self, name))}

    @property
    def further_tables(self) -> list[str]:
        """The names of those that it has beyond scales and zero points."""
        return [name for name in FURTHER_TABLES if getattr(self, name)]

    def block(self, table: str) -> tuple[int, int]:
        return getattr(self, f"{table}_block", (1, 1))

    @property
    def format(self) -> Format:
        """With blocks in the order of the last two dimensions, which for weights are K and N."""

        def described(name: str, table: Spec) -> Table:
            (rows, columns), (down, across) = self.block(name), table.strides[-2:]
            return Table(table.type, (rows if down else WHOLE, columns if across else WHOLE))

        return Format(self.data.type, **{name: described(name, table) for name, table in self.tables.items()})  # type: ignore[arg-type]


def multiplied_as(form: Form) -> Form:
    """`form` itself if a `Factor` can describe it, and otherwise the form of the copy that is multiplied instead."""
    ndim = len(form.shape)
    if not form.tag.blocks and not (form.type.bits == 4 and ndim == 3 and form.tag.order[0]):
        return form
    return Form(form.shape, form.type, Tag((0, 2, 1) if ndim == 3 else tuple(range(ndim))))


def logical_data(stored: Stored[Spec], argument: str) -> Spec:
    """The tensor that is multiplied, which for a `Packed` lies in its buffer."""
    if not stored.form:
        return stored.data
    form = Form.parse(stored.form)
    data, plain = form.locate(stored.data, argument), multiplied_as(form)
    return data if plain is form else plain.locate(plain.buffer(data.device), argument)


def activations_of(weights: Stored[Spec]) -> Dynamic | None:
    """How the weights' scheme quantizes the activations that meet them."""
    scheme = weights.form and Form.parse(weights.form).scheme
    return schemes.activations_of(scheme, weights.data.device) if scheme else None


def describe_factor(prefix: str, stored: Stored[Spec], data: Spec, block: Sequence[int] | None = None) -> Factor:
    """`data` is `logical_data`'s. `prefix` starts the names of the arguments that errors speak of."""
    form = Form.parse(stored.form) if stored.form else None
    own_block, second_block = (form.block, form.second_block) if form else (None, None)
    block, tables = check_block(own_block or block, data.ndim, f"{prefix}_block", MAX_SIZE), stored.tables()
    require_tensors({prefix: data} | {f"{prefix}_{name}": table for name, table in tables.items()})
    if block and not tables:
        raise InvalidArguments(f"{prefix}_block is {block}; expected {prefix}_scales or {prefix}_zero_points with it")
    fitted = {
        name: _fit(prefix, name, tables, data, second_block if name in SECOND_LEVEL else block) for name in tables
    }
    blocks = {f"{name}_block": each.block[-2:] for name, each in fitted.items() if f"{name}_block" in Factor._fields}
    return Factor(data, **{name: each.table for name, each in fitted.items()}, **blocks)  # type: ignore[arg-type]


def _fit(prefix: str, name: str, tables: Mapping[str, Spec], data: Spec, block: tuple[int, int] | None) -> Fitted:
    """A product's table may also lack K, which is dimension 1 of both src and the weights."""
    table, without_k = tables[name], [*data.shape[:1], *data.shape[2:]]
    if block and table.ndim == data.ndim:
        counts = [
            *data.shape[:-2],
            *((size + step - 1) // step for size, step in zip(data.shape[-2:], block, strict=True)),
        ]
        blocked = f"{counts} for {prefix}_block={block}"
    else:
        blocked = f"a count of blocks in {data.ndim}-D along with {prefix}_block, as sizes are never guessed"
    misfit = f"{prefix}_{name} has shape {list(table.shape)}; expected [], {without_k}, or {blocked}"
    if table.ndim == data.ndim - 1:
        (size, *sizes), (stride, *strides) = table.shape, table.strides
        table, block = table._replace(shape=(size, 1, *sizes), strides=(stride, 0, *strides)), None
    return fit_table(name, table, data, block, f"{prefix}_{name}", misfit, tables)
