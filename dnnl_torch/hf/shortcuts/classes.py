"""Give a module a shortcut, by making it an instance of a subclass that has the same name and another `forward`.

Its hooks, children and parameters stay where they are, and are looked up at every call. A `forward` set on the instance
would make a reference cycle, and a copy such as DataParallel's would go on calling the original module.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import NamedTuple

from torch import nn
from torch.compiler import is_compiling

from ..recognition import Facts, ask
from .fingerprints import fingerprint
from .guards import Forward, guarded
from .norms import NORMS
from .rotary import rotary_names, with_rotation
from .routers import ROUTERS

_OWN_CLASSES: dict[type[nn.Module], type[nn.Module]] = {}


class _Kind(NamedTuple):
    kernel: str
    resembles: Callable[[type[nn.Module]], bool]  # It only spares us reading the code of every other module.
    shortcut: Callable[[Facts, FunctionType], Forward | None]


def _from_table(table: Mapping[str | None, Forward]) -> Callable[[Facts, FunctionType], Forward | None]:
    def shortcut(facts: Facts, forward: FunctionType) -> Forward | None:
        row = table.get(fingerprint(facts, forward))
        return row and guarded(row, forward)

    return shortcut


_KINDS = (
    _Kind("rms_norm", lambda own: own.__name__.endswith(("Norm", "NormGated")), _from_table(NORMS)),
    _Kind("route", lambda own: own.__name__.endswith(("Router", "Gate", "Gating")), _from_table(ROUTERS)),
    _Kind("rotate", lambda own: bool(rotary_names(own.forward)), with_rotation),
)


class Finding(NamedTuple):
    """What a module is or resembles, by the operator that would serve it, and any reason to leave it alone."""

    kernel: str
    objection: str | None


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, or the one that it had before `install`."""
    return _OWN_CLASSES.get(type(module), type(module))


def inspect(module: nn.Module) -> Finding | None:
    """None for a module that is no norm, router or attention with a rotary embedding."""
    own = own_class(module)
    if (kind := _kind_of(own)) is None:
        return None
    if "forward" in vars(module):
        return Finding(kind.kernel, "its forward was replaced, as offloading does")
    if getattr(sys.modules.get(own.__module__), own.__qualname__, None) is not own:
        # FSDP and parametrizations make such a class, and rely on its place among the module's bases.
        return Finding(kind.kernel, "its class was made at run time")
    if _shortcut(Facts(module), own) is None:
        return Finding(kind.kernel, f"its code is not known to equal {kind.kernel}")
    return Finding(kind.kernel, None)


def install(module: nn.Module) -> None:
    module.__class__ = _subclass(own_class(module))


def uninstall(module: nn.Module) -> None:
    module.__class__ = own_class(module)


def _kind_of(own: type[nn.Module]) -> _Kind | None:
    if own.__module__.startswith("torch."):  # PyTorch's own norms are one kernel already.
        return None
    return next((kind for kind in _KINDS if kind.resembles(own)), None)


def _shortcut(facts: Facts, own: type[nn.Module]) -> Forward | None:
    forward, kind = facts.attribute(own, "forward"), _kind_of(own)
    return kind.shortcut(facts, forward) if kind and type(forward) is FunctionType else None


def _subclass(own: type[nn.Module]) -> type[nn.Module]:
    if known := next((subclass for subclass, base in _OWN_CLASSES.items() if base is own), None):
        return known

    @functools.wraps(own.forward)
    def forward(self: nn.Module, /, *arguments: object, **options: object) -> object:
        # A compiler gets the model's own code, which it fuses with what surrounds it.
        if is_compiling() or (shortcut := ask(_shortcut, self, own)) is None:  # type: ignore[arg-type]
            return own.forward(self, *arguments, **options)
        return shortcut(self, *arguments, **options)

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return _blank, (own,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": own.__module__, "__doc__": own.__doc__}
    subclass = type(own.__name__, (own,), members)
    _OWN_CLASSES[subclass] = own
    return subclass


def _blank(own: type[nn.Module]) -> nn.Module:
    """Pickles name this function, since the subclass cannot be imported."""
    return object.__new__(_subclass(own))
