"""Symbols that stand for tensors, and record the formula that code computes from them.

Equal formulas have equal values and derivatives, up to rounding. Whatever has no exact record raises `Unknown`.
"""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch

from .torch_internals import ACTIVATION_BUILTINS

Constant = float | range | str | None
_NEUTRAL = {"sum": 0, "product": 1}


class Unknown(Exception):
    """The traced code does something that no formula describes."""


class Opaque:
    """Stands for a value that traced code may pass around. Any use of it that a subclass does not define is unknown."""

    def _unknown(self, *arguments: object, **options: object) -> NoReturn:
        raise Unknown

    def __getattr__(self, name: str) -> object:
        raise Unknown


_BINARY = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_OTHERS = (
    "eq ne lt le gt ge hash neg pos abs invert bool int float index repr format "
    "len iter contains getitem setitem delitem setattr delattr call"
)
for _name in (*_OTHERS.split(), *(prefix + name for name in _BINARY.split() for prefix in ("", "r", "i"))):
    setattr(Opaque, f"__{_name}__", Opaque._unknown)


@dataclass(frozen=True)
class Formula:
    """`operation` of `operands`, with constant `parameters`.

    A "sum" or "product" is flat, and holds its operands as a set of (operand, count), so their order does not matter.
    Its parameter, if any, is its constant term or factor. That of the "input" is its range of columns.
    """

    operation: str
    operands: frozenset[tuple[Formula, int]] = frozenset()
    parameters: tuple[Constant, ...] = ()

    def parts(self) -> list[Formula]:
        """This formula and all that it is made of."""
        return [self, *(part for operand, _ in self.operands for part in operand.parts())]


class Shape(NamedTuple):
    rows: Opaque
    columns: int

    def __getattr__(self, name: str) -> NoReturn:
        raise Unknown


_OWN_DTYPE = Opaque()


class Symbol(Opaque):
    """A matrix of floats with any number of rows. Its methods are those of `Tensor` that a formula can record."""

    formula: Formula
    dtype = _OWN_DTYPE

    def __init__(self, formula: Formula) -> None:
        vars(self)["formula"] = formula

    @staticmethod
    def input(columns: range) -> Symbol:
        return Symbol(Formula("input", parameters=(columns,)))

    def __add__(self, other: Symbol | float) -> Symbol:
        return _combine("sum", self, other)

    def __mul__(self, other: Symbol | float) -> Symbol:
        return _combine("product", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: float) -> Symbol:
        require(_is_number(other))
        return self + -other

    def __truediv__(self, divisor: float) -> Symbol:
        require(_is_number(divisor) and divisor != 0)
        return self * (1 / divisor)

    def __pow__(self, exponent: float) -> Symbol:
        require(_is_number(exponent) and exponent in (2, 3))
        return self * self if exponent == 2 else self * self * self

    def __getitem__(self, index: object) -> Symbol:
        match index:
            case (rows, slice() as columns) if rows is Ellipsis or rows == slice(None):
                return Symbol.input(_columns(self)[columns])
        raise Unknown

    @property
    def shape(self) -> Shape:
        return Shape(Opaque(), len(_columns(self)))

    def __getattr__(self, name: str) -> Callable[..., object]:
        require(name in _METHODS)
        return lambda *arguments, **options: apply(_METHODS[name], self, *arguments, **options)


def require(condition: bool) -> None:
    if not condition:
        raise Unknown


def apply(rule: Callable[..., object], *arguments: object, **options: object) -> object:
    """Record a call of PyTorch's. A rule takes only the arguments that it can record, so `out=` is unknown, say."""
    require(bool(arguments) and isinstance(arguments[0], Symbol))
    try:
        inspect.signature(rule).bind(*arguments, **options)
    except TypeError:
        raise Unknown from None
    return rule(*arguments, **options)


def unary(operation: str, x: Symbol, *parameters: float | str | None) -> Symbol:
    require(not any(isinstance(parameter, Opaque) for parameter in parameters))
    return Symbol(Formula(operation, frozenset({(x.formula, 1)}), parameters))


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _combine(operation: str, *terms: Symbol | float) -> Symbol:
    operands: Counter[Formula] = Counter()
    constants: list[Constant] = []
    for term in terms:
        if not isinstance(term, Symbol):
            require(_is_number(term))
            if term != _NEUTRAL[operation]:
                constants.append(term)
        elif term.formula.operation == operation:
            operands.update(dict(term.formula.operands))
            constants += term.formula.parameters
        else:
            operands[term.formula] += 1
    require(len(constants) <= 1)  # Two are not folded: adding a large number and taking it away is a way to round.
    if not constants and operands.total() == 1:
        return Symbol(next(iter(operands)))
    return Symbol(Formula(operation, frozenset(operands.items()), tuple(constants)))


def _columns(x: Symbol) -> range:
    """Only the input can be measured or cut."""
    match x.formula:
        case Formula("input", _, (range() as columns,)):
            return columns
    raise Unknown


def _chunk(x: Symbol, chunks: int, dim: int = 0) -> tuple[Symbol, ...]:
    require(chunks == 2 and dim in (1, -1) and x.shape.columns % 2 == 0)
    half = x.shape.columns // 2
    return x[:, :half], x[:, half:]


def _clamp(x: Symbol, min: float | None = None, max: float | None = None) -> Symbol:
    is_unbounded = (min, max) in ((-math.inf, math.inf), (None, math.inf), (-math.inf, None))
    return x if is_unbounded else unary("clamp", x, min, max)


def _cast(x: Symbol, dtype: object) -> Symbol:
    """A cast to float32, or back to the input's type, changes only the rounding."""
    require(dtype is _OWN_DTYPE or dtype is torch.float32)
    return x


def _elementwise(operation: str) -> Callable[[Symbol], Symbol]:
    return lambda x: unary(operation, x)


_METHODS: dict[str, Callable[..., object]] = {
    **{name: _elementwise(name) for name in ("erf", "relu", "sigmoid", "tanh")},
    "add": Symbol.__add__,
    "mul": Symbol.__mul__,
    "pow": Symbol.__pow__,
    "square": lambda x: x * x,
    "clamp": _clamp,
    "clip": _clamp,
    "chunk": _chunk,
    "to": _cast,
    "float": lambda x: x,
    "contiguous": lambda x: x,
}
_ACTIVATIONS: dict[str, Callable[..., object]] = {
    **{name: _elementwise(name) for name in ("hardswish", "mish", "silu")},
    "gelu": lambda x, approximate="none": unary("gelu", x, approximate),
    "leaky_relu": lambda x, negative_slope=0.01: unary("leaky_relu", x, negative_slope),
}

FUNCTIONS: dict[object, Callable[..., object]] = {
    **{getattr(torch, name): rule for name, rule in _METHODS.items() if inspect.isbuiltin(getattr(torch, name, None))},
    **{ACTIVATION_BUILTINS[name]: rule for name, rule in _ACTIVATIONS.items()},
}
"""PyTorch's native functions, each with the rule that records it."""
