"""The kernel that stands in for one of PyTorch's: it serves a call, or passes it on."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..core import dispatch, faults, torch_internals, verbose
from ..core.dispatch import Implementation, Primitive, Run
from ..core.errors import InvalidArguments, Unimplemented
from ..core.spec import signature
from ..runtime.operator import allows_tf32
from . import originals

Rule = Callable[..., Run]
"""Plans a call from an aten operator's arguments, or raises `Unimplemented` or `InvalidArguments` to pass it on.

PyTorch thus words every error. The result takes the positional arguments of any call with the same signature.
"""


class Tally(Protocol):
    served: Counter[str]
    passed: Counter[str]


TALLIES: list[Tally] = []


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unimplemented(f"it needs {what}")


def planner(kind: str, describe: Callable[..., Any], implementations: Sequence[Implementation[Any]]) -> Rule:
    """From `describe`'s arguments to the `run` of one of our own kernels."""
    primitive = Primitive(kind, describe, [impl for impl in implementations if not impl.name.startswith("ref")])

    def plan(*arguments: Any) -> Run:
        chosen = primitive.plan(*arguments)
        require(not chosen.impl.startswith("aten"), "a problem on which PyTorch's kernel is not the faster")
        return chosen.run

    return plan


class Interception:
    """Registered while it lives. `gains` tells cheaply, from the arguments, whether a call is worth planning."""

    def __init__(self, name: str, device_type: str, rule: Rule, gains: Callable[..., bool] | None) -> None:
        original, restriction = originals.kernel(name, device_type), dispatch.restriction

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if ((gains and gains(*args)) or restriction()) and (result := _serve(name, rule, args, kwargs)) is not None:
                for tally in TALLIES:
                    tally.served[name] += 1
                return result
            for tally in TALLIES:
                tally.passed[name] += 1
            return original(keys, *args, **kwargs)

        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(name, torch_internals.hidden_from_dynamo(kernel), device_type.upper(), with_keyset=True)

    def remove(self) -> None:
        originals.restore(self._library)


def _serve(name: str, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    faults.raise_pending()
    if originals.any_is_named(args):
        return None
    key = rule, dispatch.request(), allows_tf32(args[0]), *map(signature, args), *map(signature, kwargs.items())
    if (run := dispatch.recall(key)) is None:
        dispatch.keep(key, run := _unless_refused(name, rule, args, kwargs) or False)
    return _unless_refused(name, run, args, {}) if run else None  # Bad offsets and overlaps show only now.


def _unless_refused(name: str, function: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except (InvalidArguments, Unimplemented) as reason:
        if verbose.wants("dispatch", "override"):
            verbose.emit("create:dispatch", "override", f"aten::{name}", " ".join(str(reason).split()))
        return None
