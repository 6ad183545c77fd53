"""From the `Rows` of a checkpoint's matrices to those of a model's weights, in one way for every format."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from .entries import Entry
from .internals import Rules
from .readers.rows import CODES, Layout, Rows

Tables = dict[str, Tensor]

_NUMBERED = re.compile(r"(.*\.)(\d+)(\..*)")
_BATCH_BYTES = 1 << 18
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
    layouts: list[Layout] = []

    def turned(tables: Tables) -> Tables:
        return {name: table.mT for name, table in tables.items()} if k_first else tables

    def each_batch() -> Iterator[Tables]:
        formats = set()
        for read in reads:
            layout, tables = read()
            layouts.append(layout)
            formats.add((layout._replace(inputs=0), *tables))
            if len(formats) > 1:
                raise _MixedFormats
            yield turned(tables)

    try:
        combined = sources.combine(each_batch, lambda name: device if name == CODES else torch.device("cpu"))
    except _MixedFormats:
        return None
    stacked = {path: turned(tables) for path, tables in combined.items()}
    for tables in stacked.values():
        if (orders := tables.get("permutation")) is not None:
            tables["permutation"] = orders[..., :1, :]
            if not torch.equal(orders, tables["permutation"].expand_as(orders)):
                return None
    return {path: Rows(layouts[0], tables) for path, tables in stacked.items()}


def _by_number(rules: Rules, parts: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each part has one matrix of every expert. With a gap, the later experts would take the places of others."""
    matches = [[match for key in part if (match := _NUMBERED.fullmatch(key))] for part in parts]
    if not all(parts) or list(map(len, matches)) != list(map(len, parts)):
        return [rules.in_order(part) for part in parts]
    numbered = [sorted((int(match[2]), match[0]) for match in part) for part in matches]
    for part, (first, *_) in zip(numbered, matches, strict=True):
        present = {number for number, _ in part}
        if (gap := next(at for at in itertools.count() if at not in present)) <= max(each[-1][0] for each in numbered):
            raise InvalidArguments(f"the checkpoint lacks {first[1]}{gap}{first[3].removesuffix('.weight')}")
    return [[key for _, key in part] for part in numbered]


class Sources(NamedTuple):
    """The tensors of a checkpoint that one of the model's rules puts together."""

    rules: Rules
    keys: list[str]  # By the experts' numbers. If `experts` is set, their rows lie in this order in the result.
    experts: int  # 0 if the rule does more than stack them and join their rows.

    @staticmethod
    def of(rules: Rules, keys: Collection[str]) -> Sources:
        """It refuses a gap in the experts' numbers."""
        route = rules.route(next(iter(keys)))
        parts = [[key for key in keys if rules.route(key).pattern == each] for each in route.stacked_patterns]
        parts = _by_number(rules, parts)
        if len(set(map(len, parts))) != 1 or sum(map(len, parts)) < len(keys):
            return Sources(rules, rules.in_order(keys), 0)
        return Sources(rules, [key for expert in zip(*parts, strict=True) for key in expert], len(parts[0]))

    def combine(
        self, read: Callable[[], Iterable[Tables]], device_of: Callable[[str], torch.device]
    ) -> dict[str, Tables]:
        """The tables of the model's weights, by their paths.

        `read` gives those of `keys` in batches, and may be called twice. `device_of` goes by a table's name.
        """
        path = self.rules.route(self.keys[0]).target
        if self.experts and (whole := self._copy_into_place(read(), device_of)) is not None:
            return {path: whole}
        every_batch = list(read())
        combined: dict[str, Tables] = defaultdict(dict)
        for name in list(every_batch[0]):
            tensors = [tensor for batch in every_batch for tensor in batch.pop(name).to(device_of(name))]
            try:
                for target, table in self.rules.combine(dict(zip(self.keys, tensors, strict=True))).items():
                    combined[target][name] = table
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise InvalidArguments(f"the checkpoint's tensors for {path} do not fit together: {error}") from error
        return combined

    def _copy_into_place(
        self, every_batch: Iterable[Tables], device_of: Callable[[str], torch.device]
    ) -> Tables | None:
        """What the rule gives, if the tensors are all alike.

        The rule itself needs them all at once and copies them twice. That takes longer, and the allocator keeps much
        of the memory afterwards.
        """
        whole: Tables = {}
        filled: Counter[str] = Counter()
        for batch in every_batch:
            for name, table in batch.items():
                if name not in whole:
                    whole[name] = table.new_empty(len(self.keys), *table.shape[1:], device=device_of(name))
                if (table.shape[1:], table.dtype) != (whole[name].shape[1:], whole[name].dtype):
                    return None
                whole[name].narrow(0, filled[name], len(table)).copy_(table)
                filled[name] += len(table)
        return {name: table.view(self.experts, -1, *table.shape[2:]) for name, table in whole.items()}
