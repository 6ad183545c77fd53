"""call -> descriptor -> first implementation without objections -> cached plan."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from . import faults, verbose
from .errors import InvalidArguments, Reason, Unimplemented
from .spec import signature, specify

CACHE_CAPACITY = 1024
LARGE_WORK = 1 << 24

Run = Callable[..., Any]


class Descriptor(Protocol):
    """A valid call, frozen: shapes, strides, types, attributes and device."""

    @property
    def device(self) -> torch.device: ...

    @property
    def work(self) -> int:
        """Elements or multiply-adds, roughly."""

    def info(self) -> verbose.Info: ...


D = TypeVar("D", bound=Descriptor)


@dataclass(frozen=True)
class Implementation(Generic[D]):
    """`plan` sees only descriptors that drew no objection. What its result takes is stated by the descriptor."""

    name: str
    objections: Callable[[D], Iterable[str]]
    plan: Callable[[D], Run]


@dataclass(frozen=True, slots=True)
class Plan(Generic[D]):
    problem: D
    impl: str
    run: Run


@dataclass(frozen=True, repr=False)
class Explanation:
    """Which implementation takes a call, and why each one before it declined."""

    impl: str
    declined: dict[str, list[str]]
    _heading: str
    _details: str

    def __repr__(self) -> str:
        return "\n".join(filter(None, (self._heading, _table(self.declined | {self.impl: ["chosen"]}), self._details)))


def _table(rows: dict[str, list[str]]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(
        f"  {'' if i else name:{width}}  {line}" for name, lines in rows.items() for i, line in enumerate(lines)
    )


class _Request(NamedTuple):
    prefix: str = ""
    explain: bool = False


class _Explained(BaseException):
    """Unwinds a call from its first dispatch, so that nothing runs."""


_request: ContextVar[_Request] = ContextVar("dnnl_torch_request", default=_Request())  # noqa: B039
_plans: dict[tuple[Any, ...], Any] = {}
_plans_lock = threading.Lock()
_warned: set[tuple[Any, ...]] = set()
os.register_at_fork(before=_plans_lock.acquire, after_in_parent=_plans_lock.release, after_in_child=_plans_lock.release)

request = _request.get
"""What `using` and `explain` ask of calls on this thread. It is part of every key."""


def recall(key: tuple[Any, ...]) -> Any:
    return _plans.get(key)


def keep(key: tuple[Any, ...], value: Any) -> None:
    """Put a plan, or something that holds one, in the cache. The oldest entry makes room."""
    with _plans_lock:
        _plans[key] = value
        if len(_plans) > CACHE_CAPACITY:
            del _plans[next(iter(_plans))]


class Primitive(Generic[D]):
    """`describe` takes a call's arguments, with specs for tensors, and is the one place that refuses them."""

    def __init__(self, kind: str, describe: Callable[..., D], implementations: Sequence[Implementation[D]]) -> None:
        self.kind = kind
        self.implementations = implementations
        self._describe = describe
        PRIMITIVES.append(self)
        FAMILIES.update(impl.name.partition(":")[0] for impl in implementations)

    def describe(self, *arguments: Any, has_data: bool = False) -> D:
        """The descriptor alone. Fake kernels use this, so sizes may be symbolic."""
        try:
            return self._describe(*specify(arguments, has_data=has_data))
        except InvalidArguments as error:
            if verbose.wants("check", self.kind):
                verbose.emit("create:check", self.kind, error)
            raise InvalidArguments(f"{self.kind}: {error}") from None

    def plan(self, *arguments: Any) -> Plan[D]:
        faults.raise_pending()
        request = _request.get()
        try:
            key = (self, request, *map(signature, arguments))
            plan: Plan[D] | None = _plans.get(key)
        except (TypeError, RuntimeError):
            self.describe(*arguments)  # An argument without a signature is a malformed one: say which.
            raise
        if plan is None:
            plan = self._create(self.describe(*arguments, has_data=True), request)
            keep(key, plan)
        elif verbose.TOPICS and verbose.wants("profile_create", self.kind):
            verbose.emit("create:cache_hit", self._line(plan.problem, plan.impl), 0)
        return plan

    def _create(self, problem: D, request: _Request) -> Plan[D]:
        start = time.perf_counter()
        chosen, declined = self._choose(problem, request.prefix)
        if request.explain:
            details = getattr(problem, "details", "")
            raise _Explained(Explanation(chosen.name, declined, self._heading(problem), details))
        if chosen.name.startswith("ref") and not request.prefix and problem.work >= LARGE_WORK:
            self._warn_once(problem, declined)
        run = chosen.plan(problem)
        if verbose.wants("profile_create", self.kind):
            verbose.emit("create:cache_miss", self._line(problem, chosen.name), verbose.milliseconds_since(start))
        if verbose.wants("profile_exec", self.kind):
            run = verbose.timed(run, problem.device, self._line(problem, chosen.name))
        return Plan(problem, chosen.name, run)

    def _choose(self, problem: D, prefix: str) -> tuple[Implementation[D], dict[str, list[str]]]:
        declined: dict[str, list[str]] = {}
        outranked: list[Implementation[D]] = []
        for impl in self.implementations:
            allowed = impl.name.startswith(prefix)
            reasons = list(impl.objections(problem)) if allowed else [f"{Reason.SKIPPED}: using({prefix!r})"]
            if not reasons:
                return impl, declined
            if all(reason.startswith(Reason.HEURISTIC) for reason in reasons):
                outranked.append(impl)
            declined[impl.name] = reasons
            if verbose.wants("dispatch", self.kind):
                for reason in reasons:
                    verbose.emit("create:dispatch", self.kind, self._line(problem, impl.name), reason)
        if outranked:  # "Another is faster" counts for nothing once `using` has ruled the others out.
            del declined[outranked[0].name]
            return outranked[0], declined
        raise Unimplemented(f"no implementation takes {self._heading(problem)}\n{_table(declined)}")

    def _warn_once(self, problem: D, declined: dict[str, list[str]]) -> None:
        causes = frozenset(reason.partition(":")[0] for reasons in declined.values() for reason in reasons)
        if (key := (self.kind, problem.device, causes)) not in _warned:
            _warned.add(key)
            message = f"dnnl_torch runs {self._heading(problem)} on its slow reference:\n{_table(declined)}"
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
FAMILIES: set[str] = set()


@contextlib.contextmanager
def _requesting(request: _Request) -> Iterator[None]:
    token = _request.set(request)
    try:
        yield
    finally:
        _request.reset(token)


def using(prefix: str) -> contextlib.AbstractContextManager[None]:
    """Within a `with`, on this thread, offer calls only to implementations whose names start with `prefix`."""
    name = prefix.strip().lower() if isinstance(prefix, str) else None
    if name is None or not any(family.startswith(name) or name.startswith(f"{family}:") for family in FAMILIES):
        raise InvalidArguments(f"using: the prefix is {prefix!r}; the families are {', '.join(sorted(FAMILIES))}")
    return _requesting(_Request(name))


def restriction() -> str:
    """The prefix of the innermost `using`, or ""."""
    return _request.get().prefix


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which implementation `function(*args, **kwargs)` would run, without running it."""
    if not callable(function):
        raise InvalidArguments(
            f"explain: the function is a {type(function).__name__}; expected one of dnnl_torch's primitives, uncalled, "
            'as in explain(dt.binary, a, b, "add")'
        )
    try:
        with _requesting(_Request(restriction(), explain=True)):
            function(*args, **kwargs)
    except _Explained as explained:
        explanation: Explanation = explained.args[0]
        return explanation
    raise InvalidArguments(f"explain: the function is {function!r:.80}; expected one of dnnl_torch's primitives")
