"""The one way from a call to its kernel.

    warm        `Operator.__call__` finds a call like this one, and runs what it ran.
    first       `first_call` sends it through PyTorch's dispatcher if anything there has to see it, and else to `serve`.
    dispatched  library.py's kernels bring it back to `run` once everything has seen it.

`serve` applies autocast, plans, checks `out`, adds the autograd node, runs, and remembers all that for the next call.
"""

from __future__ import annotations

import abc
from collections.abc import Collection, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from ..core import torch_internals
from ..core.dispatch import D, Plan, Primitive
from ..core.errors import InvalidArguments
from ..core.records import leaves, map_leaves
from ..core.request import current_request
from ..core.spec import Spec
from ..core.torch_internals import Overload, has_listener, in_autocast, is_lazy, without_autocast
from ..core.types import FLOAT_DTYPES
from .autograd import Gradients, Recording, Runner, define_node
from .overlap import check_overlap
from .signature import Signature
from .warm import WarmCalls

C = TypeVar("C", bound=Iterable[object])

_PLAIN = (Tensor, torch.nn.Parameter)
_WARM: WarmCalls[Runner[Any]] = WarmCalls()


class Overloads(NamedTuple):
    """What `library.register` has defined for an operator."""

    ordinary: Overload
    packed: Overload | None  # It also takes the forms and tables of `Packed` weights.
    writing: Overload | None  # It takes `out` first.


class Operator(abc.ABC, Generic[C]):
    """A subclass names its record and says how to run one. Calling the operator with such a record does the rest."""

    name: ClassVar[str]
    signature: Signature[C]
    results: ClassVar[tuple[str, ...] | None] = ("result",)  # None for a list of tensors.
    out_name: ClassVar[str] = ""  # Of the registered operator that takes `out`, if there is one.
    public_tables: ClassVar[Collection[str]] = ()  # Of a `Stored`, the tables that the ordinary overload takes too.
    lowered: ClassVar[Collection[str]] = ()  # The arguments that autocast lowers.
    multiplies: ClassVar[bool] = False  # Whether tf32 bears on it, and FlopCounterMode counts it.
    gradients: Gradients[C] | None = None
    training: Operator[C] | None = None  # Takes the calls that need a gradient. Its first result is this one's.

    overloads: Overloads

    def __init__(self) -> None:
        self.kind = self.name.lstrip("_")
        self.node = define_node(self.kind, self.results or (), self.gradients)
        self._first = attrgetter(".".join(next(field for field in self.signature.fields if field.holds_tensors).path))
        is_private = self.name.startswith("_")
        self.ordinary_signature = self.signature if is_private else self.signature.without_packed(self.public_tables)

    @abc.abstractmethod
    def prepare(self, call: C, out: Tensor | None) -> Runner[C]:
        """Check a call, and give what runs any call like it. That must hold none of this one's tensors."""

    @abc.abstractmethod
    def fake(self, call: C, out: Tensor | None) -> object:
        """Check a call, and give its results without computing them."""

    def check(self, call: C, out: Tensor | None) -> None:
        """Raise if the call is malformed."""

    def flops(self, call: C) -> int:
        return 0

    def may_overwrite(self, call: C, out: Tensor) -> Collection[str]:
        """The tensors that `out` may be, element for element."""
        return ()

    def __call__(self, call: C, out: Tensor | None = None) -> Any:
        if is_dynamo_compiling() or has_listener():
            return self.first_call(call, out, None)
        key, tensors, runner = self._look_up(call, out, is_grad_enabled())
        return runner(call, tensors, out) if runner else self.first_call(call, out, key)

    def run(self, call: C, out: Tensor | None, records: bool) -> Any:
        """`__call__`, for a call that the dispatcher has passed down. Unless it `records`, autograd has seen it too."""
        key, tensors, runner = self._look_up(call, out, records)
        if runner:
            return runner(call, tensors, out)
        if any(map(is_lazy, leaves(call, Tensor))):  # PyTorch resolves these, but not within an optional list.
            key, call = None, map_leaves(call, Tensor, lambda tensor: tensor.clone() if is_lazy(tensor) else tensor)
        return self.serve(call, out, records, key)

    def _look_up(self, call: C, out: Tensor | None, records: bool) -> tuple[Hashable, list[Tensor], Runner[C] | None]:
        try:
            setting = self, out is None, records, current_request(), self.multiplies and _precision(self._first(call))
            key, tensors = self.signature.identify(call, setting)
        except (AttributeError, IndexError, TypeError, ValueError, RuntimeError):
            return None, [], None  # The call is malformed, and `describe` will say how.
        return key, tensors, _WARM.find(key, tensors, out)

    def first_call(self, call: C, out: Tensor | None, key: Hashable) -> Any:
        """Any call that is not warm. It is remembered under `key`, unless that is None.

        A subclass extends this to put the arguments in the form that the schema takes, or to serve what it cannot.
        """
        tensors = leaves(call, Tensor)
        if out is not None:
            refuse_autograd(self.kind, out, tensors)
            tensors.append(out)
        if can_skip_dispatcher(*tensors):
            return self.serve(call, out, is_grad_enabled(), key)
        return self.dispatch(call, out)

    def serve(self, call: C, out: Tensor | None, records: bool, key: Hashable) -> Any:
        if in_autocast() and out is None and (lowered := self.lower(call)) is not call:
            with without_autocast():
                return self.run(lowered, None, records)
        tensors = leaves(call, Tensor)
        needs_node = records and any(tensor.requires_grad for tensor in tensors)
        runner = self._prepare_recording(call) if needs_node else self.prepare(call, out)
        if in_autocast():
            runner = _outside_autocast(runner)
        in_place = () if out is None else self._claim(call, out)
        result = runner(call, tensors, out)
        if key is not None:
            _WARM.keep(key, tensors, out, runner, in_place)
        return result

    def lower(self, call: C) -> C:
        """The call in autocast's type. That is `call` itself if nothing has to change."""
        values, is_changed = [field.of(call) for field in self.signature.fields], False
        for position, (field, value) in enumerate(zip(self.signature.fields, values, strict=True)):
            is_lowered = field.name in self.lowered and isinstance(value, Tensor) and value.dtype in FLOAT_DTYPES
            if is_lowered and (dtype := _autocast_dtype(value)) not in (None, value.dtype):
                values[position], is_changed = value.to(dtype), True
        return self.signature.build(*values) if is_changed else call

    def recording(self, call: C) -> Recording[C]:
        return Recording(self.signature, self.results or (), self.gradients, call)

    def _prepare_recording(self, call: C) -> Runner[C]:
        if self.training:
            run_training = self.training._prepare_recording(call)
            return lambda call, tensors, out: run_training(call, tensors, out)[0]
        runner, recording, apply = self.prepare(call, None), self.recording(call), self.node.apply
        return lambda call, tensors, out: apply((recording, runner, call), *tensors)

    def _claim(self, call: C, out: Tensor) -> list[int]:
        """Check that `out` can be written, and count it as written. Gives the positions of the inputs it may be."""
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise InvalidArguments(f"{self.kind}: out was made under inference_mode, and can be written only there")
        tensors, in_place = self.signature.tensors(call), self.may_overwrite(call, out)
        check_overlap(self.kind, out, tensors, in_place)
        torch.autograd.graph.increment_version(out)
        return [position for position, name in enumerate(tensors) if name in in_place]

    def dispatch(self, call: C, out: Tensor | None = None) -> Any:
        """Through the registered operator."""
        if is_compiling():
            return self._call_overload(call, out)
        if out is not None and is_lazy(out):
            raise InvalidArguments(f"{self.kind}: out is a negated view or has no memory; expected an ordinary tensor")
        try:
            return self._call_overload(call, out)
        except RuntimeError:
            self.check(call, out)  # If the dispatcher could not parse an argument, this says which.
            raise

    def _call_overload(self, call: C, out: Tensor | None) -> Any:
        ordinary, packed, writing = self.overloads
        if writing is not None and out is not None:
            writing(out, *self.signature.flatten(call))
            return out
        if packed is not None and any([form.of(call) for form in self.signature.forms]):  # noqa: C419
            return packed(*self.signature.flatten(call))
        return ordinary(*self.ordinary_signature.flatten(call))


class PrimitiveOperator(Operator[C], Generic[C, D]):
    """An operator that a primitive's implementations serve."""

    primitive: Primitive[D]

    def __init__(self) -> None:
        super().__init__()
        self.kind = self.primitive.kind

    @abc.abstractmethod
    def bind(self, plan: Plan[D], call: C) -> Runner[C]:
        """What allocates the results and runs the plan, for calls like this one."""

    def empty_results(self, problem: D) -> object:
        return problem.dst.empty()  # type: ignore[attr-defined]

    def plan(self, call: C, out: Tensor | Spec | None = None) -> Plan[D]:
        tf32 = self.multiplies and any(map(allows_tf32, leaves(call, Tensor)[:1]))
        return self.primitive.plan(call, out, tf32)

    def prepare(self, call: C, out: Tensor | None) -> Runner[C]:
        plan = self.plan(call, out)
        self.primitive.warn_if_slow(plan)
        return self.bind(plan, call)

    def check(self, call: C, out: Tensor | None) -> None:
        self.primitive.describe(call, out)

    def fake(self, call: C, out: Tensor | None) -> object:
        problem = self.primitive.describe(call, out)
        return self.empty_results(problem) if out is None else None

    def flops(self, call: C) -> int:
        return 2 * self.primitive.describe(call).work


def can_skip_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether serving a call on these at once does all that the registered operator would."""
    if is_compiling() or has_listener() or torch_internals.has_interceptor():
        return False
    return all(tensor is None or _is_plain(tensor) for tensor in tensors)


def _is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can read its values from its memory."""
    return type(tensor) in _PLAIN and not (tensor.is_meta or is_lazy(tensor))


def needs_gradient(*tensors: Tensor | None) -> bool:
    return is_grad_enabled() and any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


def refuse_autograd(kind: str, out: Tensor, inputs: Sequence[Tensor]) -> None:
    if not isinstance(out, Tensor):
        raise InvalidArguments(f"{kind}: out is {out!r:.60}; expected a tensor")
    if needs_gradient(out, *inputs):
        which = "out" if out.requires_grad else "an input"
        raise InvalidArguments(f"{kind}: {which} requires grad, and out= records none; omit out, or use no_grad()")


def allows_tf32(tensor: Tensor) -> bool:
    """PyTorch's own switch, which 2.9 renamed."""
    if tensor.dtype is not torch.float32 or not tensor.is_cuda:
        return False
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def _precision(first: Tensor) -> Hashable:
    """PyTorch's switches that bear on a product of this tensor."""
    if in_autocast():
        return allows_tf32(first), _autocast_dtype(first)
    return first.dtype is torch.float32 and allows_tf32(first)


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device_type = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    return torch.get_autocast_dtype(device_type) if device_type and torch.is_autocast_enabled(device_type) else None


def _outside_autocast(runner: Runner[C]) -> Runner[C]:
    """A plan may call on PyTorch, and has chosen its types."""

    def run(call: C, tensors: Sequence[Tensor], out: Tensor | None) -> object:
        with without_autocast():
            return runner(call, tensors, out)

    return run
