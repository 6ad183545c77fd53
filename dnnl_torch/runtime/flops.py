"""Formulas for FlopCounterMode. Its module imports Triton, so they wait until someone else imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

_MODULE = "torch.utils.flop_counter"
_waiting: dict[Any, Callable[..., int]] = {}


def register(packet: Any, formula: Callable[..., int]) -> None:
    """`formula` takes the operator's arguments, with shapes for tensors."""
    _waiting[packet] = lambda *args, out_shape=None, **kwargs: formula(*args, **kwargs)
    if _MODULE in sys.modules:
        _hand_over(sys.modules[_MODULE])
    elif _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def _hand_over(flop_counter: ModuleType) -> None:
    while _waiting:
        packet, formula = _waiting.popitem()
        flop_counter.register_flop_formula(packet)(formula)


class _Watcher:
    @staticmethod
    def find_spec(name: str, path: Any, target: ModuleType | None = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path, target) if name == _MODULE else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _hand_over(module)

            spec.loader.exec_module = execute_and_register
        return spec
