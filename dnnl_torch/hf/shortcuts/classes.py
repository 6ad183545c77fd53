"""Give a module a shortcut, by making it an instance of a subclass that has the same name and another `forward`.

Its hooks, children and parameters stay where they are, and are looked up at every call. A `forward` set on the instance
would make a reference cycle, and a copy such as DataParallel's would go on calling the original module.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import NamedTuple

from torch import nn
from torch.compiler import is_compiling

from ..recognition import Facts, ask
from .attention import asks_registry, attention_globals, present_objection
from .fingerprints import fingerprint
from .guards import Forward, guarded
from .norms import NORMS
from .rotary import rotary_globals, rotary_names
from .routers import ROUTERS
from .scopes import Replacer, with_globals

_OWN_CLASSES: dict[type[nn.Module], type[nn.Module]] = {}


def _from_table(table: Mapping[str | None, Forward], facts: Facts, forward: FunctionType) -> Forward | None:
    row = table.get(fingerprint(facts, forward))
    return row and guarded(row, forward)


class _Kind(NamedTuple):
    """Its shortcut is either a row of `table` in place of `forward`, or `forward` with the globals of `replacer`."""

    kernel: str
    resembles: Callable[[type[nn.Module]], bool]  # It only spares us reading the code of every other module.
    table: Mapping[str | None, Forward] | None = None
    replacer: Replacer | None = None


_PROMPTS = _Kind("attend_prompt", lambda own: asks_registry(own.forward), replacer=attention_globals)
_KINDS = (
    _Kind("rms_norm", lambda own: own.__name__.endswith(("Norm", "NormGated")), NORMS),
    _Kind("route", lambda own: own.__name__.endswith(("Router", "Gate", "Gating")), ROUTERS),
    _Kind("rotate", lambda own: bool(rotary_names(own.forward)), replacer=rotary_globals),
    _PROMPTS,
)


class Finding(NamedTuple):
    """What a module is or resembles, by the operator that would serve it, and any reason to leave it alone."""

    kernel: str
    objection: str | None


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, or the one that it had before `install`."""
    return _OWN_CLASSES.get(type(module), type(module))


def can_install(module: nn.Module) -> bool:
    """Whether it has a shortcut, though that may wait for another device, type or setting."""
    return any(_objection(module, kind) is None for kind in _kinds_of(own_class(module)))


def inspect(module: nn.Module) -> list[Finding]:
    """Empty for a module that is no norm, router or attention."""
    findings = []
    for kind in _kinds_of(own_class(module)):
        objection = _objection(module, kind)
        if kind is _PROMPTS:
            if any(parameter.is_cuda for parameter in module.parameters()):
                continue
            objection = objection or present_objection(Facts(module), own_class(module).forward)
        findings.append(Finding(kind.kernel, objection))
    return findings


def install(module: nn.Module) -> None:
    module.__class__ = _subclass(own_class(module))


def uninstall(module: nn.Module) -> None:
    module.__class__ = own_class(module)


def _objection(module: nn.Module, kind: _Kind) -> str | None:
    own = own_class(module)
    if "forward" in vars(module):
        return "its forward was replaced, as offloading does"
    if getattr(sys.modules.get(own.__module__), own.__qualname__, None) is not own:
        # FSDP and parametrizations make such a class, and rely on its place among the module's bases.
        return "its class was made at run time"
    if _shortcut(Facts(module), own, (kind,)) is None:
        return f"its code is not known to equal {kind.kernel}"
    return None


def _kinds_of(own: type[nn.Module]) -> list[_Kind]:
    if own.__module__.startswith("torch."):  # PyTorch's own norms are one kernel already.
        return []
    return [kind for kind in _KINDS if kind.resembles(own)]


def _shortcut(facts: Facts, own: type[nn.Module], only: Sequence[_Kind] = ()) -> Forward | None:
    forward, kinds = facts.attribute(own, "forward"), only or _kinds_of(own)
    if not kinds or type(forward) is not FunctionType:
        return None
    if kinds[0].table is not None:
        return _from_table(kinds[0].table, facts, forward)
    return with_globals(facts, forward, [kind.replacer for kind in kinds if kind.replacer])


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
