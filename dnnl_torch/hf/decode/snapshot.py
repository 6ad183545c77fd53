"""Notice any change to a model, quickly enough to look at every token.

Each comparison runs over a whole list inside the interpreter, with no Python frame for a module or a tensor.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from itertools import chain, compress
from operator import attrgetter, methodcaller

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...formats.stored import TABLES
from ...layout.packed import Packed
from ..internals import function_registries
from ..torch_internals import Hooks, children_table, forward_hooks, global_forward_hooks, tensor_tables

_values_of = methodcaller("values")
_parts_of = attrgetter("buffer", *TABLES)


class Snapshot:
    """The attributes, hooks, children, classes and tensors' addresses of a model's modules.

    It keeps no module or weight alive. `on_loss` is called as soon as one of them is freed, so an id or an address
    that is the same as before stands for the same thing.
    """

    def __init__(self, model: nn.Module, on_loss: Callable[[object], None]) -> None:
        modules = list(model.modules())
        self._root = vars(model)
        self._children = [table for module in modules if (table := children_table(module))]
        self._tensors = [table for module in modules for table in tensor_tables(module) if table]
        self._namespaces = _namespaces(modules)
        self._copies: list[object] = [{**namespace} for namespace in self._namespaces]
        self._lists = [each for config in _configs(modules) for each in vars(config).values() if type(each) is list]
        self._list_copies = [each.copy() for each in self._lists]
        tables = chain.from_iterable(
            (children_table(module), *tensor_tables(module), *forward_hooks(module)) for module in modules
        )
        self._empty = [table for table in tables if not table]

        tensors = self._read_tensors()
        self._is_packed = [isinstance(tensor, Packed) for tensor in tensors]
        self._is_plain = [tensor is not None and not isinstance(tensor, Packed) for tensor in tensors]
        self._kinds = self._read_kinds(tensors)
        memory = self._memory(tensors)
        self._places = self._read_places(memory)
        # A weak reference to a parameter itself would stop `Module.to` from swapping it.
        storages = [tensor.untyped_storage() for tensor in memory]
        self._references = [weakref.ref(each, on_loss) for each in (*modules, *storages)]

    def _read_tensors(self) -> list[Tensor | None]:
        return list(chain.from_iterable(map(_values_of, self._tensors)))

    def _read_kinds(self, tensors: list[Tensor | None]) -> tuple[list[type], list[int], list[type]]:
        children = list(chain.from_iterable(map(dict.values, self._children)))
        return list(map(type, tensors)), list(map(id, children)), list(map(type, children))

    def _memory(self, tensors: list[Tensor | None]) -> list[Tensor]:
        parts = chain.from_iterable(map(_parts_of, compress(tensors, self._is_packed)))
        return [*compress(tensors, self._is_plain), *[part for part in parts if part is not None]]  # type: ignore[list-item]

    @staticmethod
    def _read_places(memory: list[Tensor]) -> tuple[list[int], list[int], list[tuple[int, ...]]]:
        return list(map(Tensor.data_ptr, memory)), list(map(Tensor.numel, memory)), list(map(Tensor.stride, memory))

    def is_of(self, model: nn.Module) -> bool:
        """A shallow copy of a model shares what we attached to the original."""
        return vars(model) is self._root

    def is_current(self) -> bool:
        try:
            if any(self._empty) or self._namespaces != self._copies or self._lists != self._list_copies:
                return False
        except (RuntimeError, ValueError):  # An attribute is now another array, and their comparison has no truth.
            return False
        tensors = self._read_tensors()
        return self._read_kinds(tensors) == self._kinds and self._read_places(self._memory(tensors)) == self._places


def _configs(modules: list[nn.Module]) -> list[PreTrainedConfig]:
    found = (vars(module).get("config") for module in modules)
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def _namespaces(modules: list[nn.Module]) -> list[Mapping[str, object] | Hooks]:
    """Wherever a name that the modules' code reads can be given a new value."""
    classes = {kind for leaf in set(map(type, modules)) for kind in leaf.__mro__[:-1]}
    files = {sys.modules[kind.__module__] for kind in classes if kind.__module__.startswith("transformers.models.")}
    functions = [value for file in files for value in vars(file).values() if isinstance(value, nn.Module)]
    configs = _configs(modules)
    settings = [value for config in configs for value in vars(config).values() if isinstance(value, dict)]
    return [
        *map(vars, (*modules, *classes, *configs, *files, *functions)),
        *(hooks for module in modules for hooks in forward_hooks(module) if hooks),
        *settings,
        *global_forward_hooks(),
        *function_registries(),
    ]
