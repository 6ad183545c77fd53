"""Entries for `post_ops=`. Each acts on the running f32 result r, before its one rounding."""

from __future__ import annotations

from torch import Tensor

from .core.algorithms import binary_algorithm, eltwise_algorithm, number
from .core.chain import PostOp
from .core.errors import InvalidArguments

__all__ = ["binary", "eltwise", "prelu", "sum"]


def eltwise(alg: str, alpha: float | None = None, beta: float | None = None) -> PostOp:
    """r = alg(r)."""
    name, alpha, beta = eltwise_algorithm(alg, alpha, beta)
    return PostOp(name, (alpha, beta))


def binary(alg: str, other: Tensor | float, *, cond: Tensor | None = None, per_group: bool = False) -> PostOp:
    """r = alg(r, other); for select, r where `cond` holds. With `per_group`, `other` has a row for each expert."""
    name = binary_algorithm(alg)
    if cond is not None and name != "select":
        raise InvalidArguments(f"cond is given; only select takes one, not {name}")
    conds = (_tensor(cond, "cond"),) if name == "select" else ()
    if not isinstance(other, Tensor):
        return PostOp(f"{name}:scalar", (number(other, "other"), 0.0), conds)
    return PostOp(f"{name}:per_group" if per_group else name, operands=(other, *conds))


def sum(old: Tensor, scale: float = 1.0, zero_point: int = 0) -> PostOp:
    """r += scale * (old - zero_point). Pass `out=old` as well to accumulate in place."""
    return PostOp("sum", (number(scale, "scale"), number(zero_point, "zero_point")), (_tensor(old, "old"),))


def prelu(weights: Tensor) -> PostOp:
    """r = r if r > 0 else weights * r."""
    return PostOp("prelu", operands=(_tensor(weights, "weights"),))


def _tensor(value: object, argument: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise InvalidArguments(f"{argument} is {value!r:.60}; expected a tensor")
    return value
