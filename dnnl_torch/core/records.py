"""A call is a record: a named tuple of tensors and attributes, which may hold further records and lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")
L = TypeVar("L")

EAGER_ONLY = ""
"""As the schema's type in an `Annotated` field: operators lack the field, so only calls past the dispatcher set it."""


def map_leaves(value: object, kind: type[L], function: Callable[[L], object]) -> Any:
    """The same records and lists, with `function` applied in order to each thing of that kind within them."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [map_leaves(item, kind, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return value


def leaves(value: object, kind: type[L]) -> list[L]:
    """Each thing of that kind within records and lists, in order."""
    if isinstance(value, kind):
        return [value]
    return [leaf for item in value for leaf in leaves(item, kind)] if isinstance(value, (list, tuple)) else []


def replaced(record: R, **changes: object) -> R:
    """`_replace`, which torch.compile cannot trace in 2.6."""
    return type(record)(*[changes.get(name, getattr(record, name)) for name in type(record)._fields])  # type: ignore[attr-defined]
