"""A call is a record: a named tuple of tensors and attributes, which may hold further records and lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

R = TypeVar("R")
L = TypeVar("L")

EAGER_ONLY = ""
"""As the schema's type in an `Annotated` field: operators lack the field, so only calls past the dispatcher set it."""


def map_leaves(value: object, kind: type[L], function: Callable[[L], object]) -> Any:
    """The same records and lists, with `function` applied in order to each thing of that kind within them."""
    if isinstance(value, kind):
        return function(value)
    if not isinstance(value, (list, tuple)):
        return value
    items = [item if item is None else map_leaves(item, kind, function) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else items  # type: ignore[arg-type]


def leaves(values: Iterable[object], kind: type[L]) -> list[L]:
    """Each thing of that kind within a record or a list, in order."""
    found = []
    for value in values:
        if value is None:
            continue
        if isinstance(value, (list, tuple)) and not isinstance(value, kind):
            found += leaves(value, kind)
        elif isinstance(value, kind):
            found.append(value)
    return found


def replaced(record: R, **changes: object) -> R:
    """`_replace`, which torch.compile cannot trace in 2.6."""
    fields = zip(type(record)._fields, record)  # type: ignore[attr-defined, call-overload]  # noqa: B905
    return type(record)(*[changes.get(name, value) for name, value in fields])
