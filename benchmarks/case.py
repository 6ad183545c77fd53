"""What a suite hands to the harness."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Figures = dict[str, float | str]


@dataclass
class Contest:
    """Ways to compute one thing. The first candidate is ours, and each ratio is another's time over its time.

    A candidate returns a tensor or a sequence of them, which must match `expected()`, or else the second candidate's
    result, to within `tolerance` of the largest magnitude. Those named in `unchecked` compute something else.
    """

    candidates: dict[str, Callable[[], Any]]
    expected: Callable[[], Any] | None = None
    tolerance: float = 2e-2
    unchecked: tuple[str, ...] = ()
    flops: float = 0  # Given these, the table shows our rates.
    bytes: float = 0
    figures: Figures = field(default_factory=dict)  # More columns for this row.
    derive: Callable[[dict[str, float]], Figures] | None = None  # More still, from each candidate's seconds.
    clock: Literal["graph", "events", "wall"] = "graph"  # On a GPU. The CPU has only the wall clock.
    eager: bool = True  # Whether the graph clock is joined by wall time with no graph.
    evict: bool = False  # On the CPU, empty the caches before each call. A GPU's graph and event clocks always do.
    threads: int | None = None
    rounds: int = 3
    repeats: int = 6


@dataclass(frozen=True)
class Case:
    """A row of a table. `build` allocates, and gives either a contest to time or figures that it measured itself."""

    name: str
    build: Callable[[], Contest | Figures]
    group: str = ""  # Rows of one group share a table and its geometric means.
    warm_up: bool = True  # Whether --warm-up should build and run it.
    batch: str = ""  # Cases that name the same one share costly operands, so one process warms them all up.
    swept: bool = False  # Whether a time that falls within the group, as `flops` and `bytes` grow, is flagged.

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name


@dataclass(frozen=True)
class Goal:
    """A line of the summary: `reduce` of a table's column, over the rows whose "group: name" matches the regex `rows`.

    The figure should reach `need`, and ideally `aim`. With `at_most`, it should not exceed them.
    """

    name: str
    rows: str
    column: str
    need: float
    aim: float | None = None
    reduce: Callable[[list[float]], float] = statistics.geometric_mean
    at_most: bool = False

    def is_met(self, figure: float, bound: float) -> bool:
        return figure <= bound if self.at_most else figure >= bound
