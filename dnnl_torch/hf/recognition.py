"""Remember what was found out about another library's module, for as long as everything that it rests on is unchanged.

A question looks at the module only through `Facts`, which notes each thing that was read. `ask` keeps the answer with
those notes, reads the same things again at every call, and repeats the question if one of them differs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from types import BuiltinMethodType, MethodType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .torch_internals import calls_only_forward, module_being_compiled, show_dynamo

Answer = TypeVar("Answer")
Path = tuple[str, ...]
"""The names of the attributes that lead from the module to a value."""

MISSING = object()
"""What `Facts` returns for a name that does not exist."""

CONSTANTS = (bool, int, float, str, type(None))
_MADE_AFRESH = (float, MethodType, BuiltinMethodType)  # Each lookup may give a new object that is equal.
_MEMORY = "_dnnl_answers"


# A fact is read as `read(owner, name, MISSING)`. Most use `getattr` or `dict.get`, which cost no Python frame.


def _method(owner: object, name: str, missing: object) -> object:
    """A bound method is a new object at every lookup, so its function stands for it."""
    method = getattr(owner, name, None)
    return method.__func__ if type(method) is MethodType and method.__self__ is owner else missing


def _holds_tensor(owner: object, name: str, missing: object) -> bool:
    """Noting the tensor itself would keep it alive after it has been replaced."""
    return isinstance(getattr(owner, name, missing), Tensor)


def _calls_only_forward(module: nn.Module, name: str, missing: object) -> bool:
    return calls_only_forward(module)


class _Fact(NamedTuple):
    """`read` gave `value`. An owner of None is the module, so that its notes do not keep it alive."""

    read: Callable[..., object]
    owner: object
    name: str
    value: object


class Facts:
    """Reads things on behalf of a question about `module`, and notes what they were."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.notes: dict[Hashable, _Fact] = {}
        self.settings: dict[Path, object] = {}  # The constants among the notes that the module's attributes lead to.
        self.has_outside_floats = False  # Whether a float came from elsewhere, such as a global variable.
        self._paths: dict[int, Path] = {id(module): ()}

    def attribute(self, owner: object, name: str) -> object:
        """`getattr`. Of a tensor, only that it is one is noted: an answer must not depend on its values."""
        value = getattr(owner, name, MISSING)
        if isinstance(value, Tensor):
            self._note(_holds_tensor, owner, name)
        else:
            self._note(getattr if _method(owner, name, MISSING) is MISSING else _method, owner, name)
        if id(owner) in self._paths:
            self._note_setting((*self._paths[id(owner)], name), value)
        else:
            self.has_outside_floats |= isinstance(value, float) and owner is not math
        return value

    def watch(self, owner: object, name: str) -> None:
        """Note an attribute that Dynamo guards by itself, such as a function's code."""
        self._note(getattr, owner, name)

    def entry(self, namespace: dict[str, object], name: str) -> object:
        """A value in a function's globals, or in another dictionary of names."""
        value = self._note(dict.get, namespace, name)
        self.has_outside_floats |= isinstance(value, float)
        return value

    def calls_only_forward(self, module: nn.Module) -> bool:
        """Whether calling it just runs its `forward`, with no hook of its own and no global one."""
        return bool(self._note(_calls_only_forward, module, ""))

    def _note_setting(self, path: Path, value: object) -> None:
        if type(value) in CONSTANTS:
            self.settings[path] = value
        elif isinstance(value, float):  # Dynamo takes NumPy's for tensors.
            self.has_outside_floats = True
        elif not isinstance(value, (MethodType, Tensor)):  # The notes keep all else alive, so its id stays its own.
            self._paths.setdefault(id(value), path)
            if isinstance(value, nn.Module):
                self.settings[(*path, "__class__", "__name__")] = type(value).__name__

    def _note(self, read: Callable[..., object], owner: object, name: str) -> object:
        value = read(owner, name, MISSING)
        self.notes[read, id(owner), name] = _Fact(read, None if owner is self.module else owner, name, value)
        return value


class _Memory(dict):
    """A module's answers, by question and arguments. A copy or a pickle of the module starts with none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def ask(question: Callable[..., Answer | None], module: nn.Module, *arguments: Hashable) -> Answer | None:
    """`question(facts, *arguments)`, where None means that the module is not known and has to run.

    Under torch.compile an answer must be a tuple of constants. Its settings are guarded here, and the caller guards
    the code that it describes by calling that code on an empty tensor.
    """
    if torch.compiler.is_dynamo_compiling():
        return _ask_while_compiling(question, module, arguments)
    attributes = vars(module)
    if (memory := attributes.get(_MEMORY)) is None:
        if torch.compiler.is_compiling():  # torch.export refuses a module that gains an attribute as it runs.
            return question(Facts(module), *arguments)
        memory = attributes[_MEMORY] = _Memory()
    if (remembered := memory.get((question, arguments))) is not None:
        answer, notes = remembered
        for read, owner, name, value in notes:
            now = read(module if owner is None else owner, name, MISSING)
            if now is not value and not (type(now) in _MADE_AFRESH and type(value) is type(now) and now == value):
                break
        else:
            return answer
    facts = Facts(module)
    answer = question(facts, *arguments)
    memory[question, arguments] = answer, [tuple(fact) for fact in facts.notes.values()]  # Plain ones unpack faster.
    return answer


def _ask_while_compiling(
    question: Callable[..., Answer | None], module: nn.Module, arguments: tuple[Hashable, ...]
) -> Answer | None:
    show_dynamo(module)
    answer, settings = _answer_at_compile_time(question, arguments)
    # Dynamo traces these comparisons into guards. They also fail if the compiled code has itself changed a setting.
    for path, expected in settings:
        value: object = module
        for name in path:
            value = getattr(value, name, None)
        if value != expected:
            return None
    return answer


@torch.compiler.assume_constant_result
def _answer_at_compile_time(
    question: Callable[..., Answer | None], arguments: tuple[Hashable, ...]
) -> tuple[Answer | None, tuple[tuple[Path, object], ...]]:
    facts = Facts(module_being_compiled())
    answer = question(facts, *arguments)
    if answer is None or facts.has_outside_floats:  # Dynamo may treat a float as a variable, with no guard on it.
        return None, ()
    return answer, tuple(facts.settings.items())
