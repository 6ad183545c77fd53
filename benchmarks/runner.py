"""Find the suites, choose their cases, and run them."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import pkgutil
import re
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch

from . import suites, timing
from .case import Case, Contest
from .report import Row


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(suites.__path__) if not module.name.startswith("_")]


def load(suite: str) -> ModuleType:
    return importlib.import_module(f"{suites.__name__}.{suite}")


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
    row = Row(suite, case.group, case.name)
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
    except Exception as error:
        traceback.print_exc()
        row.error = f"{type(error).__name__}: {error}".splitlines()[0][:100]
    finally:
        torch.set_num_threads(threads)
    return row


def _warm(selection: Selection, suite: str, index: int) -> None:
    with contextlib.suppress(Exception):  # The timed run reports a fault, and has all the memory to itself.
        if isinstance(built := selection.cases(suite)[index].build(), Contest):
            for call in built.candidates.values():
                call()
    torch.cuda.empty_cache()


def warm_up(selection: Selection, chosen: dict[str, list[Case]], processes: int) -> None:
    """Run every candidate once, over many processes, so that compilers fill their disk caches in parallel."""
    jobs = [(suite, index) for suite, cases in chosen.items() for index, case in enumerate(cases) if case.warm_up]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, context, partial(torch.set_num_threads, 1)) as pool:
        for job in jobs:
            pool.submit(_warm, selection, *job)
