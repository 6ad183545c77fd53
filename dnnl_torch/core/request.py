"""What `using` and `explain` ask of the calls on a thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, ParamSpec

from .errors import InvalidArguments

P = ParamSpec("P")

FAMILIES: set[str] = set()
"""Of every implementation that has been defined."""


class Request(NamedTuple):
    prefix: str = ""
    explain: bool = False
    logs: bool = False  # See launches.py.


_request: ContextVar[Request] = ContextVar("dnnl_torch_request", default=Request())  # noqa: B039
current_request = _request.get
"""It is part of every cache's key."""


class Kernel(NamedTuple):
    """One of the kernels that a plan runs."""

    step: str  # What it computes, such as "gate_up" or "routing".
    name: str
    variant: str = ""  # What else was chosen for it, such as its tile and its reader of quantized weights.


@dataclass(frozen=True, repr=False)
class Explanation:
    """Which implementation takes a call, why each one before it declined, and which kernels it runs, in order."""

    impl: str
    declined: dict[str, list[str]]
    kernels: tuple[Kernel, ...]
    _heading: str
    _details: str

    def __repr__(self) -> str:
        kernels = [f"{kernel.step}: {kernel.name} {kernel.variant}".rstrip() for kernel in self.kernels]
        rows = self.declined | {self.impl: ["chosen", *kernels]}
        return "\n".join(filter(None, (self._heading, table(rows), self._details)))


class Explained(BaseException):
    """Unwinds a call from its first dispatch, so that nothing runs."""

    def __init__(self, explanation: Explanation) -> None:
        self.explanation = explanation


def table(rows: Mapping[str, Sequence[str]]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(
        f"  {'' if i else name:{width}}  {line}" for name, lines in rows.items() for i, line in enumerate(lines)
    )


@contextlib.contextmanager
def requesting(request: Request) -> Iterator[None]:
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
    return requesting(Request(name))


def restriction() -> str:
    """The prefix of the innermost `using`, or ""."""
    return _request.get().prefix


def explain(function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
    """Say which implementation and kernels `function(*args, **kwargs)` would run, without running them."""
    if not callable(function):
        raise InvalidArguments(
            f"explain: the function is a {type(function).__name__}; expected one of dnnl_torch's primitives, uncalled, "
            'as in explain(dt.binary, a, b, "add")'
        )
    try:
        with requesting(Request(restriction(), explain=True)):
            function(*args, **kwargs)
    except Explained as explained:
        return explained.explanation
    raise InvalidArguments(f"explain: the function is {function!r:.80}; expected one of dnnl_torch's primitives")
