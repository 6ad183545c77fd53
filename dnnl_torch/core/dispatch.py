"""call -> descriptor -> first implementation without objections -> cached plan."""

from __future__ import annotations

import itertools
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from . import faults, verbose
from .cache import Cache
from .errors import InvalidArguments, Reason, Unimplemented
from .launches import logged
from .request import FAMILIES, Explained, Explanation, Kernel, Request, current_request, table
from .spec import Spec, fingerprint, specify

LARGE_WORK = 1 << 24

Run = Callable[..., None]
"""Runs a plan's kernels on a call's tensors. Each descriptor's docstring says what it takes."""


class Descriptor(Protocol):
    """A valid call, frozen: shapes, strides, types, attributes and device."""

    @property
    def device(self) -> torch.device: ...

    @property
    def work(self) -> int:
        """Elements, or a product's multiply-adds."""

    def info(self) -> verbose.Info: ...


D = TypeVar("D", bound=Descriptor)


class Context(NamedTuple):
    """What bears on a call besides its arguments."""

    out: Spec | None = None
    tf32: bool = False


class Program(NamedTuple):
    """What an implementation makes of a descriptor."""

    run: Run
    kernels: tuple[Kernel, ...] = ()


@dataclass(frozen=True)
class Implementation(Generic[D]):
    """`plan` sees only descriptors that drew no objection. It launches and compiles nothing."""

    name: str
    objections: Callable[[D], Iterable[str]]
    plan: Callable[[D], Program]
    parts: tuple[str, ...] = ()  # The implementations that it chooses among for its steps. `using` may name those.


class Choice(NamedTuple, Generic[D]):
    chosen: Implementation[D] | None
    declined: dict[str, list[str]]  # The objections of those that come before it.


@dataclass(frozen=True, slots=True)
class Plan(Generic[D]):
    problem: D
    impl: str
    run: Run
    kernels: tuple[Kernel, ...]
    slow_because: dict[str, list[str]]  # The objections that left a large call to the reference, if any did.


def choose(implementations: Sequence[Implementation[D]], problem: D, prefix: str = "") -> Choice[D]:
    """The first that `prefix` allows and that has no objection."""
    declined: dict[str, list[str]] = {}
    for impl in implementations:
        allowed = any(name.startswith(prefix) for name in (impl.name, *impl.parts))
        reasons = list(impl.objections(problem)) if allowed else [f"{Reason.SKIPPED}: using({prefix!r})"]
        if not reasons:
            return Choice(impl, declined)
        declined[impl.name] = reasons
    for impl in implementations:  # "Another is faster" counts for nothing once the others are ruled out.
        if all(reason.startswith(Reason.HEURISTIC) for reason in declined[impl.name]):
            del declined[impl.name]
            return Choice(impl, declined)
    return Choice(None, declined)


_plans: Cache[Plan[Any]] = Cache()
_warned: set[Hashable] = set()


class Primitive(Generic[D]):
    """`describe` takes a call's record with specs for its tensors, and is the one place that refuses arguments."""

    def __init__(
        self, kind: str, describe: Callable[[Any, Context], D], implementations: Sequence[Implementation[D]]
    ) -> None:
        self.kind = kind
        self.implementations = implementations
        self._describe = describe
        PRIMITIVES.append(self)
        FAMILIES.update(impl.name.partition(":")[0] for impl in implementations)

    def describe(self, call: object, out: Tensor | Spec | None = None, tf32: bool = False, has_data: bool = False) -> D:
        """The descriptor alone. Fake kernels use this, so sizes may be symbolic."""
        try:
            return self._describe(specify(call, has_data=has_data), Context(specify(out, has_data=has_data), tf32))
        except InvalidArguments as error:
            if verbose.wants("check", self.kind):
                verbose.emit("create:check", self.kind, error)
            raise InvalidArguments(f"{self.kind}: {error}") from None

    def plan(self, call: object, out: Tensor | Spec | None = None, tf32: bool = False) -> Plan[D]:
        faults.raise_pending()
        request = current_request()
        try:
            key = self, request, fingerprint(call), fingerprint(out), tf32
            plan: Plan[D] | None = _plans.get(key)
        except (TypeError, RuntimeError):
            self.describe(call, out)  # An argument without a fingerprint is a malformed one: say which.
            raise
        if plan is None:
            plan = self._create(self.describe(call, out, tf32, has_data=True), request)
            _plans.put(key, plan)
        elif verbose.TOPICS and verbose.wants("profile_create", self.kind):
            verbose.emit("create:cache_hit", self._line(plan.problem, plan.impl), 0)
        return plan

    def _create(self, problem: D, request: Request) -> Plan[D]:
        start = time.perf_counter()
        chosen, declined = choose(self.implementations, problem, request.prefix)
        if verbose.wants("dispatch", self.kind):
            for other, reasons in declined.items():
                for reason in reasons:
                    verbose.emit("create:dispatch", self.kind, self._line(problem, other), reason)
        if chosen is None:
            raise Unimplemented(f"no implementation takes {self._heading(problem)}\n{table(declined)}")
        name, (run, kernels) = chosen.name, chosen.plan(problem)
        if request.explain:
            details = getattr(problem, "details", "")
            raise Explained(Explanation(name, declined, kernels, self._heading(problem), details))
        if verbose.wants("profile_create", self.kind):
            verbose.emit("create:cache_miss", self._line(problem, name), verbose.milliseconds_since(start))
        if verbose.wants("profile_exec", self.kind):
            run = verbose.timed(run, problem.device, self._line(problem, name))
        is_slow = name.startswith("ref") and not request.prefix and problem.work >= LARGE_WORK
        return Plan(problem, name, logged(run), kernels, declined if is_slow else {})

    def warn_if_slow(self, plan: Plan[D]) -> None:
        """Once for each set of causes, and pointing at the caller's line."""
        if not (declined := plan.slow_because):
            return
        causes = frozenset(reason.partition(":")[0] for reasons in declined.values() for reason in reasons)
        if (key := (self.kind, plan.problem.device, causes)) not in _warned:
            _warned.add(key)
            message = f"dnnl_torch runs {self._heading(plan.problem)} on its slow reference:\n{table(declined)}"
            ours = itertools.takewhile(_is_plumbing, traceback.walk_stack(sys._getframe()))
            warnings.warn(message, RuntimeWarning, stacklevel=1 + len(list(ours)))

    def _heading(self, problem: D) -> str:
        info = problem.info()
        return " ".join(filter(None, (self.kind, info.problem, f"on {problem.device}:", info.tensors, info.attributes)))

    def _line(self, problem: D, impl: str) -> str:
        return problem.info().line(problem.device, self.kind, impl)


def _is_plumbing(call: tuple[FrameType, int]) -> bool:
    return call[0].f_globals.get("__name__", "").startswith(("dnnl_torch.", "torch."))


PRIMITIVES: list[Primitive[Any]] = []
