"""Results as Markdown tables with geometric means, a summary of the goals, and JSON."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .case import Figures, Goal

RECORDED = "recorded best peer"
"""Ends the name of a figure that holds another library's ratio to the second candidate, from an earlier run."""

OVER_RECORDED = "x that peer"
OVER_LESS_WORK = "over less work"
"""A swept row's time over the longest in its group that had no more work."""

STEEPEST_FALL = 0.95
"""Less than this is flagged. More may be noise."""

FORMAT = 1

Machine = dict[str, str | int]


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
    swept: bool = False

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name

    @property
    def our_seconds(self) -> float:
        return next(iter(self.seconds.values()), 0.0)

    @property
    def recorded(self) -> float | None:
        return next((float(value) for name, value in self.figures.items() if name.endswith(RECORDED)), None)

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
        ours = self.our_seconds
        rates = {"GFLOP/s": self.flops, "GB/s": self.bytes}
        return {
            **{f"{name} us": seconds * 1e6 for name, seconds in self.seconds.items()},
            **{f"x {name}": ratio for name, ratio in self.ratios.items()},
            **{unit: amount / ours / 1e9 for unit, amount in rates.items() if amount and ours},
            **{f"eager {name} us": seconds * 1e6 for name, seconds in self.eager_seconds.items()},
            **self.figures,
            **({OVER_RECORDED: next(iter(self.ratios.values())) / self.recorded} if self.recorded else {}),
        }


def in_brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:100]


def flag_falls(rows: list[Row]) -> None:
    """Give each swept row the figure OVER_LESS_WORK, and a flag that names the row that it fell from."""
    swept = [row for row in rows if row.swept and row.seconds]
    for row in swept:
        group = [other for other in swept if (other.suite, other.group) == (row.suite, row.group)]
        lighter = [other for other in group if other.flops <= row.flops and other.bytes <= row.bytes]
        slowest = max(lighter, key=lambda other: other.our_seconds)
        row.figures[OVER_LESS_WORK] = ratio = row.our_seconds / slowest.our_seconds
        row.figures.pop("flag", None)
        if ratio < STEEPEST_FALL:
            row.figures["flag"] = f"FALLS from {slowest.name}"


def _text(value: float | str) -> str:
    if isinstance(value, (str, int)):
        return str(value)
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def _markdown(lines: list[Figures]) -> str:
    columns = list(dict.fromkeys(column for line in lines for column in line))
    grid = [columns, *([_text(line.get(column, "")) for column in columns] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    grid.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in grid)


def table(rows: list[Row]) -> str:
    """Columns whose names start with "x " hold ratios, and get a geometric mean."""
    lines = [{"case": row.name, **row.cells()} for row in rows]
    columns = {column for line in lines for column in line if column.startswith("x ")}
    ratios = {name: [float(line[name]) for line in lines if name in line] for name in columns}
    if ratios and len(rows) > 1:
        lines.append({"case": "geometric mean"} | {name: statistics.geometric_mean(x) for name, x in ratios.items()})
    return _markdown(lines)


def tables(rows: list[Row]) -> str:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(f"{row.suite}: {row.group}" if row.group else row.suite, []).append(row)
    return "".join(f"\n### {title}\n{table(members)}\n" for title, members in groups.items())


def _judged(goal: Goal, rows: list[Row]) -> Figures:
    """A row may lack the column because the peer declined it, as oneDNN does bf16 on some CPUs."""
    measured = [(float(cells[goal.column]), row.title) for row in rows if goal.column in (cells := row.cells())]
    values = [value for value, _ in measured]
    count = len(rows) if len(values) == len(rows) else f"{len(values)} of {len(rows)}"
    line: Figures = {"goal": goal.name, "rows": count, "measured": goal.reduce(values) if values else ""}
    line |= {"need": f"{'<=' if goal.at_most else '>='} {goal.need:.3g}", "aim": f"{goal.aim:.3g}" if goal.aim else ""}
    if failed := sum(bool(row.error) or not values for row in rows):
        return line | {"verdict": f"{failed} FAILED"}
    figure = float(line["measured"])
    if not goal.is_met(figure, goal.need):
        line["verdict"] = "MISSED"
    else:
        line["verdict"] = "aim met" if goal.aim and goal.is_met(figure, goal.aim) else "met"
    return line | ({"at": dict(measured)[figure]} if goal.reduce in (min, max) else {})


def summary(rows: list[Row], goals: Mapping[str, Sequence[Goal]]) -> str:
    """`goals` are by suite. One of whose rows none was run is left out."""
    lines = [
        {"suite": suite, **_judged(goal, matched)}
        for suite in goals
        for goal in goals[suite]
        if (matched := [row for row in rows if row.suite == suite and re.search(goal.rows, row.title)])
    ]
    return f"\n### Summary\n{_markdown(lines)}\n" if lines else ""


def save(path: Path, machine: Machine, rows: list[Row]) -> None:
    path.write_text(json.dumps({"version": FORMAT, "machine": machine, "rows": list(map(vars, rows))}))


def load(paths: Sequence[Path]) -> tuple[Machine, list[Row]]:
    """The results of runs on one kind of device. Where a case was run twice, the later file wins."""
    machines: dict[str, Machine] = {}
    rows: dict[tuple[str, str], Row] = {}
    for path in paths:
        try:
            results = json.loads(path.read_bytes())
            if results["version"] != FORMAT:
                raise ValueError(f"its version is {results['version']!r}; expected {FORMAT}")
            machines[results["machine"]["device"]] = results["machine"]
            rows |= {(row.suite, row.title): row for row in (Row(**fields) for fields in results["rows"])}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} holds no results of the benchmark ({type(error).__name__}: {error})") from None
    if len(machines) > 1:
        raise ValueError(f"the results come from {' and '.join(machines)}; expected one kind of device")
    return machines.popitem()[1], list(rows.values())
