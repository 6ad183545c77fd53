"""Notice any change to a model, quickly enough to look at every token.

Each comparison runs over a whole list inside the interpreter, with no Python frame for a module or a tensor.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from itertools import chain, compress
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...layout.packed import Packed, form_text_of, parts_of, tensors_of
from ..internals import function_registries
from ..torch_internals import Hooks, children_table, dict_version, forward_hooks, global_forward_hooks, tensor_tables
from ..wrappers import is_from_peft

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class Snapshot:
    """The attributes, hooks, children, classes and tensors' addresses of a model's modules.

    It keeps no module or weight alive. `on_loss` is called as soon as one of them is freed, so an id or an address
    that is the same as before stands for the same thing.
    """

    def __init__(self, model: nn.Module, on_loss: Callable[[object], None]) -> None:
        modules = list(model.modules())
        self._root = vars(model)
        children = [table for module in modules if (table := children_table(module))]
        tensors = [table for module in modules for table in tensor_tables(module) if table]
        self._children, self._tensors = [table.values() for table in children], [table.values() for table in tensors]
        tables = chain.from_iterable(
            (children_table(module), *tensor_tables(module), *forward_hooks(module)) for module in modules
        )
        self._empty = [table for table in tables if not table]
        self._lists = [each for each in _settings(modules) if type(each) is list]
        self._list_copies = [each.copy() for each in self._lists]

        # The modules' own dictionaries are most of the memory to read, so that waits until one has been written to.
        self._own, self._shared = list(map(vars, modules)), _shared_namespaces(modules)
        self._own_copies, self._shared_copies = ([{**each} for each in group] for group in (self._own, self._shared))
        self._watched = [*self._own, *children, *tensors]
        self._versions = list(map(dict_version, self._watched))
        self._members, self._classes = self._read_members(), self._read_classes()

        held = list(chain.from_iterable(self._tensors))
        self._is_packed = [isinstance(tensor, Packed) for tensor in held]
        self._is_plain = [tensor is not None and not isinstance(tensor, Packed) for tensor in held]
        self._places = self._read_places()
        # A weak reference to a parameter itself would stop `Module.to` from swapping it.
        storages = [part.untyped_storage() for tensor in held if tensor is not None for part in tensors_of(tensor)]
        self._references = [weakref.ref(each, on_loss) for each in (*modules, *storages)]

    def _read_members(self) -> list[int]:
        return list(map(id, chain.from_iterable(self._children)))

    def _read_classes(self) -> list[type]:
        return list(map(type, chain.from_iterable(self._children)))

    def _read_places(self) -> list[object]:
        held: list[Any] = list(chain.from_iterable(self._tensors))
        plain, packed = list(compress(held, self._is_plain)), list(compress(held, self._is_packed))
        memory = chain(plain, chain.from_iterable(map(parts_of, packed)))
        geometry = chain(map(Tensor.numel, plain), map(Tensor.stride, plain), map(form_text_of, packed))
        return [*map(type, held), *map(Tensor.data_ptr, memory), *geometry]

    def is_of(self, model: nn.Module) -> bool:
        """A shallow copy of a model shares what we attached to the original."""
        return vars(model) is self._root

    def is_current(self) -> bool:
        try:
            if any(self._empty) or self._shared != self._shared_copies or self._lists != self._list_copies:
                return False
            if (versions := list(map(dict_version, self._watched))) != self._versions:
                if self._own != self._own_copies or self._read_members() != self._members:
                    return False
                self._versions = versions
            return self._read_classes() == self._classes and self._read_places() == self._places
        except (AttributeError, RuntimeError, ValueError):  # A tensor has changed its kind, or arrays were compared.
            return False


def _configs(modules: list[nn.Module]) -> list[PreTrainedConfig]:
    found = (vars(module).get("config") for module in modules)
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def _settings(modules: list[nn.Module]) -> list[object]:
    """The values of configurations and of adapters. PEFT changes its scales and its list of merged ones in place."""
    holders = (*_configs(modules), *filter(is_from_peft, modules))
    return [value for holder in holders for name, value in vars(holder).items() if name not in _MODULE_ATTRIBUTES]


def _shared_namespaces(modules: list[nn.Module]) -> list[Mapping[str, object] | Hooks]:
    """Wherever else a name that the modules' code reads can be given a new value."""
    classes = {kind for leaf in set(map(type, modules)) for kind in leaf.__mro__[:-1]}
    files = {sys.modules[kind.__module__] for kind in classes if kind.__module__.startswith("transformers.models.")}
    functions = [value for file in files for value in vars(file).values() if isinstance(value, nn.Module)]
    configs = _configs(modules)
    settings = [value for value in _settings(modules) if isinstance(value, dict)]
    return [
        *map(vars, (*classes, *configs, *files, *functions)),
        *(hooks for module in modules for hooks in forward_hooks(module) if hooks),
        *settings,
        *global_forward_hooks(),
        *function_registries(),
    ]
