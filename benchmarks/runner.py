"""Find the suites, choose their cases, and run them."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import pkgutil
import random
import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from . import suites, timing
from .case import Case, Contest, Figures, Goal
from .report import Row, in_brief


def suite_names(emulated: bool = True) -> list[str]:
    """The emulated ones set up a riscv64 machine, so they run only when they are named."""
    left_out = ("_",) if emulated else ("_", "rv64_")
    return [module.name for module in pkgutil.iter_modules(suites.__path__) if not module.name.startswith(left_out)]


def load(suite: str) -> ModuleType:
    return importlib.import_module(f"{suites.__name__}.{suite}")


def goals(rows: list[Row]) -> dict[str, Sequence[Goal]]:
    """Those of the suites that `rows` come from."""
    names = dict.fromkeys(row.suite for row in rows)
    return {suite: getattr(load(suite), "GOALS", ()) for suite in names if suite in suite_names()}


@dataclass(frozen=True)
class Selection:
    device: torch.device
    pattern: re.Pattern[str]
    tiny: bool

    def cases(self, suite: str) -> list[Case]:
        module = load(suite)
        if self.device.type not in module.DEVICES and not self.tiny:
            return []
        return [case for case in module.cases(self.device, self.tiny) if self.pattern.search(case.title)]


def run(suite: str, case: Case, device: torch.device) -> Row:
    """A case that fails gives a row that says why."""
    row = Row(suite, case.group, case.name, swept=case.swept)
    threads = torch.get_num_threads()
    try:
        torch.manual_seed(0)
        built = case.build()
        if not isinstance(built, Contest):
            row.figures = built
            return row
        torch.set_num_threads(built.threads or threads)
        timing.check(built)
        row.seconds, row.eager_seconds = timing.measure(built, device)
        row.flops, row.bytes, row.figures = built.flops, built.bytes, built.figures
        if built.derive:
            row.figures |= built.derive(row.seconds)
    except Exception as error:
        traceback.print_exc()
        row.error = in_brief(error)
    finally:
        torch.set_num_threads(threads)
    return row


def batches(selection: Selection, names: Sequence[str]) -> list[list[Case]]:
    """What --warm-up runs, in the same order in every process."""
    found: dict[tuple[str, str], list[Case]] = {}
    for suite in names:
        with contextlib.suppress(Exception):
            for case in selection.cases(suite):
                if case.warm_up:
                    found.setdefault((suite, case.batch or case.title), []).append(case)
    shuffled = list(found.values())
    random.Random(0).shuffle(shuffled)  # Neighbours share kernels, which two processes would then both compile.
    return sorted(shuffled, key=len, reverse=True)  # Short ones fill the gaps at the end.


def _warm(selection: Selection, names: Sequence[str], taken: Any) -> None:
    """Take batches until none is left. A timed run reports any fault, and has all the memory to itself."""
    torch.set_num_threads(1)
    work = batches(selection, names)
    while True:
        with taken.get_lock():
            index = taken.value
            taken.value += 1
        if index >= len(work):
            return
        for case in work[index]:
            with contextlib.suppress(Exception):
                _call_once(case.build())
            torch.cuda.empty_cache()


def _call_once(built: Contest | Figures) -> None:
    if isinstance(built, Contest):
        for call in filter(None, (*built.candidates.values(), built.expected)):
            call()


@contextlib.contextmanager
def warming_up(selection: Selection, names: Sequence[str], count: int) -> Iterator[None]:
    """Meanwhile `count` processes run every case once, so that compilers fill their disk caches in parallel."""
    context = multiprocessing.get_context("spawn")
    arguments = selection, names, context.Value("i")
    processes = [context.Process(target=_warm, args=arguments, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    yield
    for process in processes:
        process.join()
