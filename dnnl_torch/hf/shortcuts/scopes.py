"""Run a module's own `forward` with some of its global names bound to functions of ours.

An attention module finds its rotary function and the registry of attention functions among the globals of its file,
which every model of the family shares. So the module runs its code as a second function, with globals of its own.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType

from ..recognition import MISSING, Facts
from .fingerprints import nested

Replacer = Callable[[Facts, FunctionType], dict[str, object]]
"""Gives new values for some globals of a `forward` that has no decorator."""


def globals_read(forward: Callable[..., object]) -> list[str]:
    """By the function inside any decorators."""
    inner = inspect.unwrap(forward)
    return _globals_read(inner.__code__) if type(inner) is FunctionType else []


def with_globals(facts: Facts, forward: FunctionType, replacers: Sequence[Replacer]) -> FunctionType | None:
    """A copy of `forward` with the replacers' globals. None if they have none for it."""
    facts.watch(forward, "__code__")
    if hasattr(forward, "__wrapped__"):
        return _decorated_again(facts, forward, replacers)
    names = _globals_read(forward.__code__)
    scope = {name: value for name in names if (value := facts.entry(forward.__globals__, name)) is not MISSING}
    ours = {name: value for replacer in replacers for name, value in replacer(facts, forward).items()}
    if not ours:
        return None
    scope |= ours | {name: value for name, value in forward.__globals__.items() if name.startswith("__")}
    return _copy(forward, scope, forward.__closure__)


def _decorated_again(facts: Facts, wrapper: FunctionType, replacers: Sequence[Replacer]) -> FunctionType | None:
    """A decorator's wrapper holds the function in its closure, so a copy of it can hold ours."""
    inner, cells = vars(wrapper)["__wrapped__"], wrapper.__closure__ or ()
    holders = [cell for cell in cells if cell != CellType() and cell.cell_contents is inner]
    if len(holders) != 1 or type(inner) is not FunctionType or (ours := with_globals(facts, inner, replacers)) is None:
        return None
    facts.watch(holders[0], "cell_contents")
    return _copy(wrapper, wrapper.__globals__, tuple(CellType(ours) if cell is holders[0] else cell for cell in cells))


def _copy(function: FunctionType, scope: dict[str, object], cells: tuple[CellType, ...] | None) -> FunctionType:
    # Python and Dynamo keep what they learn of a function's globals with its code, so the copy gets code of its own.
    copy = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> list[str]:
    """None are given for code that assigns a global, since a copy would assign its own."""
    steps = [step for each in nested(code) for step in dis.get_instructions(each) if step.opname.endswith("_GLOBAL")]
    return sorted({step.argval for step in steps}) if all(step.opname == "LOAD_GLOBAL" for step in steps) else []
