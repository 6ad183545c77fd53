"""From the `Rows` of a checkpoint's matrices to those of a model's weights, in one way for every format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from ..core.types import S8
from .internals import Rules
from .readers.rows import CODES, Rows


def stack(rules: Rules, matrices: Mapping[str, Rows], k_first: bool, device: torch.device) -> dict[str, Rows] | None:
    """Put each table through the model's rule for the float weights. One rule may fill several projections.

    None means that one `Packed` cannot hold them: they differ in format, or a gate and an up in the order of K.
    """
    if len({rows.layout._replace(inputs=0) for rows in matrices.values()}) > 1:
        return None
    layout = next(iter(matrices.values())).layout

    def turned(table: Tensor) -> Tensor:
        return table.mT if k_first else table

    stacked: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in dict.fromkeys(name for rows in matrices.values() for name in rows.tables):
        place = device if name == CODES else torch.device("cpu")
        tables = {key: turned(_table(rows, name).to(place)) for key, rows in matrices.items()}
        for path, table in combine(rules, tables).items():
            stacked[path][name] = turned(table)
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


def combine(rules: Rules, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    try:
        return rules.combine(tensors)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        path = rules.route(next(iter(tensors))).target
        raise InvalidArguments(f"the checkpoint's tensors for {path} do not fit together: {error}") from error
