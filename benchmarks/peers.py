"""Other libraries' recorded figures. peers.json holds them, with each run's versions and method."""

from __future__ import annotations

import json
from pathlib import Path

OURS = "dnnl_torch"
"""What a run calls the version of this library that took part in it."""

_RUNS = json.loads(Path(__file__).with_suffix(".json").read_text())
_TABLES = {name: table for run in _RUNS.values() for name, table in run["tables"].items()}


def rows(table: str) -> list[tuple[str, int]]:
    """Each shape and count of tokens that a table has."""
    return [
        (shape, int(tokens))
        for shape, candidates in _TABLES[table].items()
        for tokens in dict.fromkeys(tokens for figures in candidates.values() for tokens in figures)
    ]


def figures(table: str, shape: str, tokens: int) -> dict[str, float]:
    """By candidate. It is empty where nothing was recorded."""
    candidates = _TABLES.get(table, {}).get(shape, {})
    return {name: each[str(tokens)] for name, each in candidates.items() if str(tokens) in each}
