"""The kernel that stands in for one of PyTorch's: it serves a call, or passes it on."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ..core import faults, torch_internals, verbose
from ..core.dispatch import D, Run
from ..core.errors import InvalidArguments, Unimplemented
from ..core.request import current_request, restriction
from ..core.spec import Spec, fingerprint
from ..runtime.operator import C, PrimitiveOperator, allows_tf32
from ..runtime.warm import WarmCalls
from . import originals

R = TypeVar("R")

Serve = Callable[..., Tensor | None]
"""Takes the positional arguments of an aten operator, and gives its result, or None to pass the call on."""

Rule = Callable[..., Serve]
"""Plans for calls like this one of an aten operator, or raises `Unimplemented` or `InvalidArguments` to pass them on.

PyTorch thus words every error.
"""

_WARM: WarmCalls[Serve] = WarmCalls()


class Tally(Protocol):
    served: Counter[str]
    passed: Counter[str]


TALLIES: list[Tally] = []


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unimplemented(f"it needs {what}")


def planned(operator: PrimitiveOperator[C, D], call: C, dst: Tensor | Spec) -> Run:
    """The plan of one of our own kernels. The call may have specs for tensors that do not exist yet."""
    plan = operator.plan(call, dst)
    require(not plan.impl.startswith(("aten", "ref")), "a problem on which one of our own kernels is the fastest")
    return plan.run


class Interception:
    """Registered while it lives. `gains` tells cheaply, from the arguments, whether a call is worth planning."""

    def __init__(self, name: str, device_type: str, rule: Rule, gains: Callable[..., bool] | None) -> None:
        original = originals.kernel(name, device_type)

        def kernel(keys: object, *args: object, **kwargs: object) -> object:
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


def _serve(name: str, rule: Rule, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor | None:
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    if not tensors or originals.any_is_named(tensors):
        return None
    others = [argument.shape if isinstance(argument, Tensor) else fingerprint(argument) for argument in args]
    key = rule, current_request(), allows_tf32(tensors[0]), *others, *map(fingerprint, kwargs.items())
    if (serve := _WARM.find(key, tensors, None)) is None:
        faults.raise_pending()
        serve = _unless_refused(name, rule, args, kwargs) or _pass_on
        _WARM.keep(key, tensors, None, serve)
    return _unless_refused(name, serve, args, {})  # Bad offsets and overlaps show only now.


def _pass_on(*args: object) -> None:
    return None


def _unless_refused(
    name: str, function: Callable[..., R], args: Sequence[object], kwargs: Mapping[str, object]
) -> R | None:
    try:
        return function(*args, **kwargs)
    except (InvalidArguments, Unimplemented) as reason:
        if verbose.wants("dispatch", "override"):
            verbose.emit("create:dispatch", "override", f"aten::{name}", " ".join(str(reason).split()))
        return None
