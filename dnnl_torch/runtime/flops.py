"""Formulas for FlopCounterMode. Its module imports Triton, so they wait until someone else imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_MODULE = "torch.utils.flop_counter"
_waiting: dict[object, Callable[..., int]] = {}


def register(packet: object, formula: Callable[..., int]) -> None:
    """`formula` takes the operator's arguments."""
    _waiting[packet] = lambda *arguments, out_val=None: formula(*arguments)
    if _MODULE in sys.modules:
        _hand_over(sys.modules[_MODULE])
    elif _HOOK not in sys.meta_path:
        sys.meta_path.insert(0, _HOOK)


def _hand_over(flop_counter: ModuleType) -> None:
    while _waiting:
        packet, formula = _waiting.popitem()
        flop_counter.register_flop_formula(packet, get_raw=True)(formula)


class _ImportHook(MetaPathFinder, Loader):
    """Stands in as that module's loader once, and then takes itself out of the import system."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _MODULE else None
        if spec:
            spec.loader, spec.loader_state = self, spec.loader
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        loader = module.__spec__.loader = module.__loader__ = module.__spec__.loader_state
        loader.exec_module(module)
        sys.meta_path.remove(self)
        _hand_over(module)


_HOOK = _ImportHook()
