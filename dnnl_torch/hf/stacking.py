"""From the `Rows` of a checkpoint's matrices to those of a model's weights, in one way for every format."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from ..core.types import S8
from .entries import Entry
from .internals import Rules
from .readers.rows import CODES, Rows

_BATCH_BYTES = 1 << 19
"""Enough that the cost of a call into PyTorch fades, and few enough that a reader's temporaries stay in the cache."""


class _MixedFormats(Exception):
    pass


def batches(keys: Iterable[str], parts_of: Callable[[str], Mapping[str, Entry]]) -> list[list[str]]:
    """Cut `keys` into runs of weights whose tensors have the same names, types and shapes."""
    runs: list[list[str]] = []
    last_kind, room = None, 0
    for key in keys:
        parts = parts_of(key)
        kind = [(name, entry.dtype, entry.shape) for name, entry in parts.items()]
        if kind != last_kind or len(runs[-1]) >= room:
            runs.append([])
            last_kind, room = kind, _BATCH_BYTES // max(1, *(entry.nbytes for entry in parts.values()))
        runs[-1].append(key)
    return runs


def stack(
    sources: Sources, reads: Sequence[Callable[[], Rows]], k_first: bool, device: torch.device
) -> dict[str, Rows] | None:
    """Put each table through the model's rule for the float weights. One rule may fill several projections.

    Each of `reads` gives the next batch of the sources. None means that one `Packed` cannot hold them: they differ in
    format, or a gate and an up in the order of K.
    """
    seen: list[Rows] = []  # Without their codes, which are stacked as they are read.

    def turned(table: Tensor) -> Tensor:
        return table.mT if k_first else table

    def each_codes() -> Iterator[Tensor]:
        seen.clear()
        for read in reads:
            seen.append(rows := read())
            if rows.layout._replace(inputs=0) != seen[0].layout._replace(inputs=0):
                raise _MixedFormats
            yield turned(rows.tables.pop(CODES))

    def each_table(name: str) -> Iterator[Tensor]:
        return (turned(_table(rows, name)) for rows in seen)

    try:
        stacked = {path: {CODES: turned(codes)} for path, codes in sources.combine(each_codes, device).items()}
    except _MixedFormats:
        return None
    for name in dict.fromkeys(name for rows in seen for name in rows.tables):
        for path, table in sources.combine(functools.partial(each_table, name), torch.device("cpu")).items():
            stacked[path][name] = turned(table)
    layout = seen[0].layout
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
        return torch.arange(rows.layout.inputs, dtype=torch.int32).expand(len(rows.tables["scales"]), 1, -1)
    return rows.tables[name]


class Sources(NamedTuple):
    """The tensors of a checkpoint that one of the model's rules puts together."""

    rules: Rules
    keys: list[str]  # By the experts' numbers. If `experts` is set, their rows lie in this order in the result.
    experts: int  # 0 if the rule does more than stack them and join their rows.

    @staticmethod
    def of(rules: Rules, keys: Collection[str]) -> Sources:
        in_order, by_pattern = rules.in_order(keys), defaultdict(list)
        for key in in_order:
            by_pattern[rules.route(key).pattern].append(key)
        parts = [by_pattern[pattern] for pattern in rules.route(in_order[0]).stacked_patterns]
        if len(set(map(len, parts))) != 1:
            return Sources(rules, in_order, 0)
        return Sources(rules, [key for expert in zip(*parts, strict=True) for key in expert], len(parts[0]))

    def combine(self, read: Callable[[], Iterable[Tensor]], device: torch.device) -> dict[str, Tensor]:
        """The model's tensors, by their paths. `read` gives those of `keys` in batches, and may be called twice."""
        path = self.rules.route(self.keys[0]).target
        if self.experts and (whole := self._copy_into_place(read(), device)) is not None:
            return {path: whole}
        tensors = dict(zip(self.keys, (tensor for batch in read() for tensor in batch.to(device)), strict=True))
        try:
            return self.rules.combine(tensors)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InvalidArguments(f"the checkpoint's tensors for {path} do not fit together: {error}") from error

    def _copy_into_place(self, stacks: Iterable[Tensor], device: torch.device) -> Tensor | None:
        """What the rule gives, if the tensors are all alike.

        The rule itself needs them all at once and copies them twice. That takes longer, and the allocator keeps much
        of the memory afterwards.
        """
        whole, filled = None, 0
        for batch in stacks:
            if whole is None:
                whole = torch.empty(len(self.keys), *batch.shape[1:], dtype=batch.dtype, device=device)
            if (batch.shape[1:], batch.dtype) != (whole.shape[1:], whole.dtype):
                return None
            whole[filled : (filled := filled + len(batch))] = batch
        assert whole is not None
        return whole.view(self.experts, -1, *whole.shape[2:])
