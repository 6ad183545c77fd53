"""Results as Markdown tables with geometric means."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

from .case import Figures

RECORDED = "recorded best peer"
"""Ends the name of a figure that holds another library's ratio, from an earlier run."""


@dataclass
class Row:
    suite: str
    group: str
    name: str
    seconds: dict[str, float] = field(default_factory=dict)
    eager_seconds: dict[str, float] = field(default_factory=dict)
    flops: float = 0
    bytes: float = 0
    figures: Figures = field(default_factory=dict)
    error: str = ""

    @property
    def ratios(self) -> dict[str, float]:
        """How many times as fast as each other candidate, and as the best of them, ours is."""
        if not self.seconds:
            return {}
        (_, ours), *others = self.seconds.items()
        ratios = {name: seconds / ours for name, seconds in others}
        return ratios | {"best": min(ratios.values())} if len(ratios) > 1 else ratios

    def cells(self) -> Figures:
        if self.error:
            return {"error": self.error}
        ours = next(iter(self.seconds.values()), None)
        rates = {"GFLOP/s": self.flops, "GB/s": self.bytes}
        return {
            **{f"{name} us": seconds * 1e6 for name, seconds in self.seconds.items()},
            **{f"x {name}": ratio for name, ratio in self.ratios.items()},
            **{unit: amount / ours / 1e9 for unit, amount in rates.items() if amount and ours},
            **{f"eager {name} us": seconds * 1e6 for name, seconds in self.eager_seconds.items()},
            **self.figures,
        }


def _text(value: float | str) -> str:
    if isinstance(value, (str, int)):
        return str(value)
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def table(rows: list[Row]) -> str:
    """Columns whose names start with "x " hold ratios, and get a geometric mean."""
    lines = [{"case": row.name, **row.cells()} for row in rows]
    columns = list(dict.fromkeys(column for line in lines for column in line))
    ratios = {name: [float(line[name]) for line in lines if name in line] for name in columns if name.startswith("x ")}
    if ratios and len(rows) > 1:
        lines.append({"case": "geometric mean"} | {name: statistics.geometric_mean(x) for name, x in ratios.items()})
    grid = [columns, *([_text(line.get(column, "")) for column in columns] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    grid.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in grid)


def tables(rows: list[Row]) -> str:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(f"{row.suite}: {row.group}" if row.group else row.suite, []).append(row)
    return "".join(f"\n### {title}\n{table(members)}\n" for title, members in groups.items())
