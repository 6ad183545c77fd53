"""Know a function by its code. transformers copies a few originals into each family, and the copies share a digest.

A fingerprint covers the syntax of the function and of the helpers that it calls, but no comment, docstring or
annotation, and it is the same on every version of Python. So a change that could alter a result gives another one.
"""

from __future__ import annotations

import ast
import builtins
import functools
import hashlib
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from torch import nn

from ..formulas import Unknown, require
from ..recognition import MISSING, Facts

# Fields of the syntax tree with no effect on a call. A decorator that has one replaces the function with its own.
_IGNORED = ("annotation", "returns", "decorator_list", "type_comment", "ctx", "kind")
_DEEPEST = 4  # This also ends a recursion.


class _Syntax(NamedTuple):
    text: str
    names: list[str]  # All but its own variables.
    methods: list[str]  # The attributes of `self` that it calls.


def fingerprint(facts: Facts, function: object) -> str | None:
    """Of a function, or a method of the facts' module. None if it has no source, or uses more than can be covered."""
    try:
        return hashlib.sha256(_spell(facts, function, _DEEPEST).encode()).hexdigest()[:16]
    except Unknown:
        return None


def _spell(facts: Facts, function: object, depth: int) -> str:
    if type(function) is not FunctionType or function.__closure__ or not depth:
        raise Unknown
    facts.watch(function, "__code__")
    syntax = _syntax(function.__code__)
    parts = [syntax.text]
    for name in syntax.names:
        value = facts.entry(function.__globals__, name)
        if value is MISSING:
            require(hasattr(builtins, name))
        else:
            parts.append(value.__name__ if isinstance(value, ModuleType) else _spell(facts, value, depth - 1))
    for name in syntax.methods:
        method = facts.attribute(facts.module, name)
        if type(method) is MethodType and method.__self__ is facts.module:
            parts.append(_spell(facts, method.__func__, depth - 1))
        else:
            require(isinstance(method, nn.Module))  # A shortcut calls a child as the function would.
    return repr(parts)


@functools.lru_cache(maxsize=256)
def _syntax(code: CodeType) -> _Syntax:
    node = _definition(code)
    body = node.body[1:] if ast.get_docstring(node) else node.body
    inside = [each for statement in body for each in ast.walk(statement)]
    names = {each.id for each in inside if isinstance(each, ast.Name)} - {*code.co_varnames, *code.co_cellvars}
    methods = set()
    for each in inside:
        match each:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                methods.add(name)
    return _Syntax(_text([node.args, *body]), sorted(names), sorted(methods))


def _definition(code: CodeType) -> ast.FunctionDef:
    """The file may have changed since it was imported, so it has to compile to this very code."""
    tree, codes = _parse(code.co_filename)
    require(code in codes)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
    raise Unknown


@functools.lru_cache(maxsize=1)  # A model's classes are mostly in one file.
def _parse(file: str) -> tuple[ast.Module, list[CodeType]]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
        return tree, list(nested(compile(tree, file, "exec", dont_inherit=True)))
    except SyntaxError:
        raise Unknown from None


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of each function, class or comprehension in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _text(node: object) -> str:
    """As `ast.dump`, whose text differs between versions of Python."""
    if isinstance(node, list):
        return f"[{','.join(map(_text, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED and value != []]
    return f"{type(node).__name__}({','.join(f'{name}={_text(value)}' for name, value in fields)})"
