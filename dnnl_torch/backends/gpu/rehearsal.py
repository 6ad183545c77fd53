"""Before its first run, a plan of several kernels runs once with no launches, so that they compile side by side.

Such a plan must bear that. Between its launches it may allocate and fill, but it may not read what a kernel wrote,
add to its results, or count its runs.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from ...core.dispatch import D, Program, Run

_rehearsing = ContextVar("dnnl_torch_rehearsing", default=False)
is_rehearsing = _rehearsing.get
"""While this holds, a `Launch` only starts to compile its kernel. Any failure is left for the real run to raise."""


def rehearsed(plan: Callable[[D], Program]) -> Callable[[D], Program]:
    def plan_with_rehearsal(problem: D) -> Program:
        run, kernels = plan(problem)
        return Program(_rehearsing_once(run), kernels)

    return plan_with_rehearsal


def _rehearsing_once(run: Run) -> Run:
    is_rehearsed = False

    def rehearse_and_run(*operands: object) -> None:
        nonlocal is_rehearsed
        if not is_rehearsed:
            _rehearse(run, operands)
            is_rehearsed = True
        run(*operands)

    return rehearse_and_run


def _rehearse(run: Run, operands: tuple[object, ...]) -> None:
    from .compiler_threads import compiling_side_by_side

    token = _rehearsing.set(True)
    try:
        with compiling_side_by_side():
            run(*operands)
    finally:
        _rehearsing.reset(token)
