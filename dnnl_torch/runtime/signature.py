"""An operator's arguments, read off the annotations of its call's record.

The record is the only place where an argument is written down. From it come the schema, the flat list that the
dispatcher carries, the key of a warm call, and the names under which autograd asks for gradients.
"""

from __future__ import annotations

import json
import marshal
import types
import typing
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core.chain import operand_name
from ..core.records import EAGER_ONLY
from ..core.spec import T
from ..formats.stored import Stored

C = TypeVar("C")

_SCHEMA_TYPES = {T: "Tensor", str: "str", bool: "bool", int: "int", float: "float", torch.dtype: "ScalarType"}
_REQUIRED = object()


class Field(NamedTuple):
    """A field that is no record itself."""

    name: str  # In the schema.
    path: tuple[str, ...]  # From the call down to it.
    type: str  # In the schema.
    default: object

    @property
    def holds_tensors(self) -> bool:
        return self.type.startswith("Tensor")

    @property
    def is_list(self) -> bool:
        return "[]" in self.type

    @property
    def is_required(self) -> bool:
        return self.default is _REQUIRED or (self.default is None and not self.type.endswith("?"))

    def of(self, call: object) -> Any:
        for step in self.path:
            call = getattr(call, step)
        return call


class Signature(Generic[C]):
    """Nested records are flattened in place. A `Stored` called x gives the arguments x, x_scales, x_form and so on.

    order      the arguments that come first. Exported programs fix a released order, and new fields then follow it
    without    fields that this schema lacks, which keep their defaults
    prefixes   for a nested record, what its fields' names start with. A `Stored` has its own name otherwise
    types      the schema's type, for a field that has another here than in its annotation
    """

    def __init__(
        self,
        record: type[C],
        *,
        order: Sequence[str] = (),
        without: Collection[str] = (),
        prefixes: Mapping[str, str] = {},
        types: Mapping[str, str] = {},
    ) -> None:
        self._record, self._order, self._prefixes = record, order, prefixes
        declared = [field._replace(type=types.get(field.name, field.type)) for field in _fields(record, (), prefixes)]
        by_name = {field.name: field for field in declared}
        ordered = [by_name[name] for name in dict.fromkeys((*order, *by_name))]
        self.arguments = [field for field in ordered if field.type != EAGER_ONLY and field.name not in without]
        self.fields = self.arguments + [field for field in ordered if field not in self.arguments]
        self.forms = [field for field in declared if field.path[-1] == "form"]
        self.build: Callable[..., C] = _compile_builder(record, self.fields)
        self._tensors = [field for field in declared if field.holds_tensors]
        self.identify = _compile_identifier(record, declared)

    def without_packed(self, but: Collection[str]) -> Signature[C]:
        """With only the data of each `Stored`, and the tables that `but` names. It is `self` if there is none."""
        owners, shown = [form.path[:-1] for form in self.forms], ("data", *but)
        hidden = [field.name for field in self.fields if field.path[:-1] in owners and field.path[-1] not in shown]
        return Signature(self._record, order=self._order, without=hidden, prefixes=self._prefixes) if hidden else self

    @property
    def schema(self) -> str:
        """The text between the parentheses. Only the arguments after the last required one can have defaults."""
        last_required = max(i for i, field in enumerate(self.arguments) if field.is_required)
        return ", ".join(
            f"{field.type} {field.name}" + (f"={_literal(field.default)}" if i > last_required else "")
            for i, field in enumerate(self.arguments)
        )

    def flatten(self, call: C) -> list[object]:
        return [field.of(call) for field in self.arguments]

    def tensors(self, call: C) -> dict[str, Tensor]:
        """Those of a valid call, by name and in the record's order."""
        named: dict[str, Tensor] = {}
        for field in self._tensors:
            if (value := field.of(call)) is not None:
                named |= (
                    {operand_name(i): item for i, item in enumerate(value)} if field.is_list else {field.name: value}
                )
        return named


def _members(record: type) -> Iterator[tuple[str, Any, type | None]]:
    """Each field's name, its annotation, and its class if it is a record."""
    for name, annotation in typing.get_type_hints(record, include_extras=True).items():
        kind = typing.get_origin(annotation) or annotation
        yield name, annotation, kind if hasattr(kind, "_fields") else None


def _fields(record: type, path: tuple[str, ...], prefixes: Mapping[str, str]) -> Iterator[Field]:
    for name, annotation, nested in _members(record):
        if nested:
            first, *others = _fields(nested, (*path, name), prefixes)
            is_optional = typing.get_args(annotation) == (T | None,)  # A `Stored` whose data may be absent.
            yield from (first._replace(type="Tensor?", default=None) if is_optional else first, *others)
            continue
        argument = name
        if record is Stored:
            argument = path[-1] if name == "data" else f"{prefixes.get(path[-1], path[-1])}_{name}"
        elif path and path[-1] in prefixes:
            argument = f"{prefixes[path[-1]]}_{name}"
        default = record._field_defaults.get(name, _REQUIRED)  # type: ignore[attr-defined]
        yield Field(argument, (*path, name), _schema_type(annotation), default)


def _schema_type(annotation: Any) -> str:
    origin, parameters = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return str(parameters[1])
    if origin in (typing.Union, types.UnionType):
        return f"{_schema_type(parameters[0])}?"
    return f"{_schema_type(parameters[0])}[]" if origin is Sequence else _SCHEMA_TYPES[annotation]


def _literal(default: object) -> str:
    return json.dumps(default) if isinstance(default, str) else repr(default)


# Every call runs the two functions below, so like a dataclass's methods they are compiled from text, once. The text is
# made of the record's field names alone.


def _compile_builder(record: type, fields: list[Field]) -> Callable[..., Any]:
    """Makes the record from a value for each of `fields`. The trailing ones have their defaults."""
    scope: dict[str, object] = {"new": tuple.__new__}
    names = {field.path: field.name for field in fields}

    def construction(kind: type, path: tuple[str, ...]) -> str:
        scope[kind.__name__] = kind
        parts = (
            construction(nested, (*path, name)) if nested else names[(*path, name)]
            for name, _, nested in _members(kind)
        )
        return f"new({kind.__name__}, ({', '.join(parts)},))"

    build = eval(f"lambda {', '.join(names.values())}: {construction(record, ())}", scope)
    build.__defaults__ = tuple(field.default for field in fields)
    return build  # type: ignore[no-any-return]


def _compile_identifier(
    record: type, fields: list[Field]
) -> Callable[[object, Hashable], tuple[Hashable, list[Tensor]]]:
    """Gives a key for the call in some setting, and its tensors in the record's order. It raises if it cannot.

    The key has all that is no tensor, which tensors are absent, and the first one's shape. Numbers enter it as
    marshal's bytes, which take lists and tell 1 from True and 0.0 from -0.0. == would not. For eltwise:

        def identify(call, setting):
            (src, alg, alpha, beta, (post_ops, post_operands, post_params,), out_dtype, forms,) = call
            tensors = [src]
            if post_operands: tensors += post_operands
            numbers = dumps((alpha, beta, post_params, forms,), 2)
            return (setting, tensors[0].shape, len(tensors), numbers, alg, post_ops, out_dtype), tensors
    """
    names = {field.path: field.name for field in fields}

    def pattern(kind: type, path: tuple[str, ...]) -> str:
        parts = (
            pattern(nested, (*path, name)) if nested else names[(*path, name)] for name, _, nested in _members(kind)
        )
        return f"({', '.join(parts)},)"

    first, *others = [field for field in fields if field.holds_tensors]
    words = [field.name for field in fields if field.type.startswith(("str", "ScalarType"))]
    numbers = [field.name for field in fields if not field.holds_tensors and field.name not in words]
    absent = [f"{field.name} is None" for field in others if not field.is_list]
    lines = [
        f"{pattern(record, ())} = call",
        f"tensors = [{first.name}]",
        *(
            f"if {field.name}: tensors += {field.name}"
            if field.is_list
            else f"if {field.name} is not None: tensors.append({field.name})"
            for field in others
        ),
        f"numbers = dumps(({''.join(f'{name}, ' for name in numbers)}), 2)",
        f"return (setting, tensors[0].shape, len(tensors), numbers, {', '.join(words + absent)}), tensors",
    ]
    scope: dict[str, Any] = {"dumps": marshal.dumps}
    exec("\n    ".join(["def identify(call, setting):", *lines]), scope)
    return scope["identify"]  # type: ignore[no-any-return]
