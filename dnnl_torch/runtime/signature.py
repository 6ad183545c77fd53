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
from operator import attrgetter, itemgetter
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
    prefixes   for a `Stored`, what its tables' names start with instead of its own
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
        self._defaults = tuple(field.default for field in self.fields)
        self._build = _builder(record, (), [field.path for field in self.fields])
        self._tensors = [field for field in declared if field.holds_tensors]
        self.identify = _identifier(declared)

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

    def build(self, values: Sequence[object]) -> C:
        """From the values of the leading `fields`. The dispatcher leaves out trailing defaults."""
        call: C = self._build((*values, *self._defaults[len(values) :]))
        return call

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


def _builder(record: type, path: tuple[str, ...], paths: list[tuple[str, ...]]) -> Callable[[Sequence[object]], Any]:
    """Makes the record at `path` from a value for each of `paths`."""
    parts = [
        _builder(nested, (*path, name), paths) if nested else itemgetter(paths.index((*path, name)))
        for name, _, nested in _members(record)
    ]
    return lambda values: tuple.__new__(record, [part(values) for part in parts])


def _identifier(fields: list[Field]) -> Callable[[object], tuple[Hashable, list[Tensor]]]:
    """Gives all of a call but its tensors as a key, and the tensors in the record's order. It raises if it cannot.

    Every call runs this, so one `attrgetter` reads all the fields, sorted by what is then done with them.
    Numbers enter the key as marshal's bytes, which take lists and tell 1 from True and 0.0 from -0.0. == would not.
    """
    singles = [field for field in fields if field.holds_tensors and not field.is_list]
    lists = [field for field in fields if field.holds_tensors and field.is_list]
    words = [field for field in fields if field.type.startswith(("str", "ScalarType"))]
    numbers = [field for field in fields if field not in (*singles, *lists, *words)]
    read = attrgetter(*(".".join(field.path) for field in (*singles, *words, *numbers, *lists)))
    first_word, first_number = len(singles), len(singles) + len(words)
    end, has_list = first_number + len(numbers), bool(lists)
    assert len(lists) <= 1, "only a chain has a list of tensors"

    def identify(call: object) -> tuple[Hashable, list[Tensor]]:
        values = read(call)
        slots = values[:first_word]
        if has_list and values[end]:
            slots += tuple(values[end])
        key = values[first_word:first_number], marshal.dumps(values[first_number:end], 2), *map(type, slots)
        return key, [tensor for tensor in slots if tensor is not None]

    return identify
