"""Run a module's Python code on symbols, to learn what it computes and everything that this depends on.

The code runs as a copy whose globals, closure and `self` are stand-ins. It reaches real objects only through `Facts`,
so each of its reads is noted and it can change nothing. An autograd.Function, a hook, a tensor of its own, a random
number or a change of grad mode leads to something that has no stand-in, and so raises `Unknown`.
"""

from __future__ import annotations

import dis
import functools
import itertools
import math
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType

import numpy as np
import torch
from torch import Tensor, nn

from .formulas import FUNCTIONS, Opaque, Unknown, apply, require
from .recognition import CONSTANTS, MISSING, Facts

_ON_NUMBERS: tuple[Callable[..., object], ...] = (abs, float, max, min, math.sqrt)

# Instructions, by how their names begin, with which code could get past the stand-ins or catch `Unknown`.
_ESCAPES = (
    *("IMPORT_", "LOAD_BUILD_CLASS", "MATCH_"),
    *("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"),
    *("PUSH_EXC_INFO", "SETUP_"),
)


def trace(facts: Facts, method: str, *arguments: object) -> object:
    """The result of calling that attribute of the module."""
    return _call(facts, facts.attribute(facts.module, method), *arguments)


class _StandIn(Opaque):
    """An object of which traced code may read the attributes, and which it may call."""

    __facts: Facts
    __target: object

    def __init__(self, facts: Facts, target: object) -> None:
        vars(self).update(_StandIn__facts=facts, _StandIn__target=target)

    def __getattr__(self, name: str) -> object:
        return _stand_in(self.__facts, self.__facts.attribute(self.__target, name))

    def __call__(self, /, *arguments: object, **options: object) -> object:
        return _call(self.__facts, self.__target, *arguments, **options)


def _stand_in(facts: Facts, value: object) -> object:
    """What traced code gets in place of `value`."""
    if type(value) in CONSTANTS or isinstance(value, torch.dtype):
        return value
    if type(value) is np.float64:
        return float(value)
    return Opaque() if value is MISSING or isinstance(value, Tensor) else _StandIn(facts, value)


def _call(facts: Facts, callee: object, /, *arguments: object, **options: object) -> object:
    """`callee` is real, and the arguments are stand-ins."""
    if type(callee) is FunctionType:
        return _copy(facts, callee)(*arguments, **options)
    if type(callee) is MethodType:
        return _call(facts, callee.__func__, _stand_in(facts, callee.__self__), *arguments, **options)
    if type(callee) is functools.partial:
        bound = _fixed(facts, callee.args)
        return _call(facts, callee.func, *bound, *arguments, **_entries(facts, callee.keywords) | options)
    if isinstance(callee, nn.Module):
        require(facts.calls_only_forward(callee))
        return _call(facts, facts.attribute(callee, "forward"), *arguments, **options)
    if callee is torch.overrides.has_torch_function_unary:  # torch.nn.functional asks this of every input.
        return False
    if isinstance(callee, BuiltinFunctionType) and callee in FUNCTIONS:
        return apply(FUNCTIONS[callee], *arguments, **options)
    for function in _ON_NUMBERS:
        if callee is function and not options and all(type(value) in (int, float) for value in arguments):
            return function(*arguments)
    raise Unknown


def _fixed(facts: Facts, values: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(_stand_in(facts, value) for value in values)


def _entries(facts: Facts, namespace: dict[str, object]) -> dict[str, object]:
    return {name: _stand_in(facts, facts.entry(namespace, name)) for name in namespace}


class _Globals(dict[str, object]):
    """A function's globals and builtins, looked up as its copy asks for them."""

    def __init__(self, facts: Facts, function: FunctionType) -> None:
        self.facts, self.function = facts, function

    def __missing__(self, name: str) -> object:
        value = self.facts.entry(self.function.__globals__, name)
        if value is MISSING:
            value = self.facts.entry(self.function.__builtins__, name)  # type: ignore[attr-defined]
        return _stand_in(self.facts, value)


def _copy(facts: Facts, function: FunctionType) -> FunctionType:
    facts.watch(function, "__code__")
    if function.__defaults__ or function.__kwdefaults__:
        facts.watch(function, "__defaults__")
        facts.watch(function, "__kwdefaults__")
    require(_stays_inside(function.__code__))
    defaults = _fixed(facts, function.__defaults__ or ())
    cells = tuple(CellType(_stand_in(facts, _contents(facts, cell))) for cell in function.__closure__ or ())
    copy = FunctionType(function.__code__, _Globals(facts, function), None, defaults, cells)
    copy.__kwdefaults__ = _entries(facts, function.__kwdefaults__ or {})
    return copy


def _contents(facts: Facts, cell: CellType) -> object:
    require(cell != CellType())  # Reading a variable that is not yet assigned would raise.
    return facts.attribute(cell, "cell_contents")


@functools.lru_cache(maxsize=256)
def _stays_inside(code: CodeType) -> bool:
    """Whether this code can neither reach real objects by itself, nor tell stand-ins from them."""
    instructions = list(dis.get_instructions(code))
    tests_identity = any(
        this.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, this in itertools.pairwise(instructions)
    )
    return (
        not tests_identity
        and not any(instruction.opname.startswith(_ESCAPES) for instruction in instructions)
        and not any(name.startswith("__") for name in code.co_names)
        and all(_stays_inside(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )
