"""From the `Rows` of a checkpoint's matrices to those of a model's weights, in one way for every format."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from ..core.types import S8
from .internals import Rules
from .readers.rows import CODES, Rows


class _MixedFormats(Exception):
    pass


def stack(
    rules: Rules, keys: Collection[str], read: Callable[[str], Rows], k_first: bool, device: torch.device
) -> dict[str, Rows] | None:
    """Put each table through the model's rule for the float weights. One rule may fill several projections.

    None means that one `Packed` cannot hold them: they differ in format, or a gate and an up in the order of K.
    """
    matrices: dict[str, Rows] = {}  # Without their codes, which are stacked as they are read.

    def turned(table: Tensor) -> Tensor:
        return table.mT if k_first else table

    def codes_of(key: str) -> Tensor:
        rows = matrices[key] = read(key)
        if rows.layout._replace(inputs=0) != next(iter(matrices.values())).layout._replace(inputs=0):
            raise _MixedFormats
        return turned(rows.tables.pop(CODES))

    def table_of(name: str, key: str) -> Tensor:
        return turned(_table(matrices[key], name))

    sources = Sources.of(rules, keys)
    try:
        stacked = {path: {CODES: turned(codes)} for path, codes in sources.combine(codes_of, device).items()}
    except _MixedFormats:
        return None
    for name in dict.fromkeys(name for rows in matrices.values() for name in rows.tables):
        for path, table in sources.combine(functools.partial(table_of, name), torch.device("cpu")).items():
            stacked[path][name] = turned(table)
    layout = matrices[sources.keys[0]].layout
    for tables in stacked.values():
        if (orders := tables.get("permutation")) is not None:
            tables["permutation"] = orders[..., :1, :]
            if (orders != tables["permutation"]).any():
                return None
        if layout.codes is S8 and "zero_points" in tables and not tables["zero_points"].any():
            del tables["zero_points"]
    return {path: Rows(layout, tables) for path, tables in stacked.items()}


def _table(rows: Rows, name: str) -> Tensor:
    """An expert that calibration never reached has no act-order, though its neighbours do."""
    if name == "permutation" and name not in rows.tables:
        return torch.arange(rows.layout.inputs, dtype=torch.int32)[None]
    return rows.tables[name]


class Sources(NamedTuple):
    """The tensors of a checkpoint that one of the model's rules puts together."""

    rules: Rules
    keys: list[str]
    by_expert: list[tuple[str, ...]]  # The keys whose rows each expert has in turn. Empty if the rule does more.

    @staticmethod
    def of(rules: Rules, keys: Collection[str]) -> Sources:
        in_order, by_pattern = rules.in_order(keys), defaultdict(list)
        for key in in_order:
            by_pattern[rules.route(key).pattern].append(key)
        parts = [by_pattern[pattern] for pattern in rules.route(in_order[0]).stacked_patterns]
        is_regular = len(set(map(len, parts))) == 1
        return Sources(rules, in_order, list(zip(*parts, strict=True)) if is_regular else [])

    def combine(self, read: Callable[[str], Tensor], device: torch.device) -> dict[str, Tensor]:
        """The model's tensors, by their paths. A key may be read twice."""
        path = self.rules.route(self.keys[0]).target
        if self.by_expert and (whole := self._copy_into_place(read, device)) is not None:
            return {path: whole}
        tensors = {key: read(key).to(device) for key in self.keys}
        try:
            return self.rules.combine(tensors)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InvalidArguments(f"the checkpoint's tensors for {path} do not fit together: {error}") from error

    def _copy_into_place(self, read: Callable[[str], Tensor], device: torch.device) -> Tensor | None:
        """What the rule gives, if the tensors are all alike.

        The rule itself needs them all at once and copies them twice. That takes longer, and the allocator keeps much
        of the memory afterwards.
        """
        keys = [key for expert in self.by_expert for key in expert]
        first = read(keys[0])
        whole = torch.empty(len(keys), *first.shape, dtype=first.dtype, device=device)
        for key, place in zip(keys, whole, strict=True):
            tensor = first if key is keys[0] else read(key)
            if (tensor.shape, tensor.dtype) != (first.shape, first.dtype):
                return None
            place.copy_(tensor)
        return whole.view(len(self.by_expert), -1, *first.shape[1:])
