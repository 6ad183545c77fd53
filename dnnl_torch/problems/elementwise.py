"""The descriptors of eltwise and binary. Each is a walk whose chain starts with the operator's own steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Generic, TypeVar

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.algorithms import COMPARISONS, ELTWISE, binary_algorithm, eltwise_algorithm, number
from ..core.chain import NO_CHAIN, Chain, EncodedChain, Step, describe_chain
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.records import EAGER_ONLY, map_leaves
from ..core.spec import Spec, T
from ..core.types import DataType, data_type
from ..layout.form import Form
from ..layout.tags import Tag
from .walk import Walk

ResultType = Annotated[DataType | torch.dtype | str | None, "ScalarType?"]

Forms = Annotated[tuple[str, ...], EAGER_ONLY]
"""If any tensor is the buffer of a `Packed`: the text of the form, or "", of `out` and then of each input."""

NUMBER, ZERO_DIM, DIMENSIONED = range(3)
"""An operand's rank in PyTorch's type promotion."""


class EltwiseCall(NamedTuple, Generic[T]):
    src: T
    alg: str
    alpha: float | None = None
    beta: float | None = None
    chain: EncodedChain[T] = NO_CHAIN
    out_dtype: ResultType = None
    forms: Forms = ()


class EltwiseBackwardCall(NamedTuple, Generic[T]):
    grad: T
    data: T  # The forward call's input, or its result if `from_dst`.
    alg: str
    alpha: float
    beta: float
    from_dst: bool
    dtype: torch.dtype


class BinaryCall(NamedTuple, Generic[T]):
    src0: T
    src1: Annotated[T | None, "Tensor"]
    alg: str
    cond: T | None = None
    scales: Sequence[float] | None = None
    chain: EncodedChain[T] = NO_CHAIN
    out_dtype: ResultType = None
    number: Annotated[float | None, EAGER_ONLY] = None  # In place of src1. It becomes a constant of the kernel.
    forms: Forms = ()


WalkCall = TypeVar("WalkCall", EltwiseCall[Spec], BinaryCall[Spec])


@dataclass(frozen=True)
class Elementwise(Walk):
    sources: tuple[Spec, ...] = field(default=(), compare=False)  # As given, before broadcasting.
    form: Form | None = None  # Of a new dst that no ordinary tensor can hold.
    head: int = 1  # The steps that come before the post-ops.

    def info(self) -> verbose.Info:
        post_ops, first, last = verbose.post_ops(self.chain[self.head :]), self.chain[0], self.chain[self.head - 1]
        if first.kind == "binary":
            tensors = [*(verbose.tensor("src", source) for source in self.sources), verbose.tensor("dst", self.dst)]
            scaled = [name for name, on in (("src0", self.head > 1), ("src1", last.beta != 1)) if on]
            scales = "attr-scales:" + "+".join(f"{name}:0:f32" for name in scaled) if scaled else ""
            attributes = " ".join(filter(None, (scales, post_ops)))
            return verbose.Info(" ".join(tensors), verbose.dims(*self.sources), attributes, f"alg:binary_{last.alg}")
        forward = first.kind == "eltwise"
        data = verbose.tensors(data=self.src, diff=None if forward else self.dst)
        name = f"{first.alg}_use_dst_for_bwd" if first.kind == "derivative_from_dst" else first.alg
        auxiliary = f"alg:eltwise_{name} alpha:{first.alpha:g} beta:{first.beta:g}"
        propagation = "forward_training" if forward else "backward_data"
        return verbose.Info(data, verbose.dims(self.dst), post_ops, auxiliary, propagation)


def describe_eltwise(call: EltwiseCall[Spec], context: Context) -> Elementwise:
    return _through_forms(_describe_eltwise, call, context.out)


def describe_binary(call: BinaryCall[Spec], context: Context) -> Elementwise:
    return _through_forms(_describe_binary, call, context.out)


def _describe_eltwise(call: EltwiseCall[Spec], out: Spec | None) -> Elementwise:
    src, out_dtype = call.src, call.out_dtype
    _require_tensor(src, "src")
    step = Step("eltwise", *eltwise_algorithm(call.alg, call.alpha, call.beta))
    if not (src.type.is_float or ELTWISE[step.alg].keeps_integers or out or out_dtype):
        raise InvalidArguments(f"src is {src.type}, and {step.alg} does not give integers; name an out_dtype")
    dst = _result([src.broadcast_to(src.shape, "src")], out, out_dtype, src.type)
    return Elementwise(dst, src, (step, *describe_chain(call.chain, dst)))


def describe_eltwise_backward(call: EltwiseBackwardCall[Spec], context: Context) -> Elementwise:
    grad, data, from_dst = call.grad, call.data, call.from_dst
    name, alpha, beta = eltwise_algorithm(call.alg, call.alpha, call.beta)
    if from_dst and not ELTWISE[name].from_dst:
        raise InvalidArguments(f"from_dst is set; the derivative of {name} needs its input")
    grad.require_device(data.device, "grad")
    data, grad = data.broadcast_to(grad.shape, "data"), grad.broadcast_to(grad.shape, "grad")
    derivative = Step("derivative_from_dst" if from_dst else "derivative", name, alpha, beta)
    chain = derivative, Step("binary", "mul", 0.0, 1.0, (grad,))
    return Elementwise(_result([data, grad], context.out, call.dtype, data.type), data, chain, head=2)


def _describe_binary(call: BinaryCall[Spec], out: Spec | None) -> Elementwise:
    src0, src1, cond, out_dtype = (
        call.src0,
        call.src1 if call.number is None else call.number,
        call.cond,
        call.out_dtype,
    )
    alg, (scale0, scale1) = binary_algorithm(call.alg), checked_scales(call.scales)
    if cond is not None and alg != "select":
        raise InvalidArguments(f"cond is given; only select takes one, not {alg}")
    scalar = isinstance(src1, float)
    given = {"src0": src0} | ({} if scalar else {"src1": src1}) | ({"cond": cond} if alg == "select" else {})
    specs = {name: _require_tensor(spec, name) for name, spec in given.items()}
    for name, spec in specs.items():
        spec.require_device(src0.device, name)
    shape = broadcast_shape(specs)
    first, *rest = inputs = [spec.broadcast_to(shape, name) for name, spec in specs.items()]

    default = src0.type
    if not (out or out_dtype):
        second = (torch.float32, NUMBER) if scalar else promotion_rank(specs["src1"])
        default = data_type(result_dtype(alg, *promotion_rank(src0), *second))
    dst = _result(inputs, out, out_dtype, default)

    head: Chain = (Step("binary", "mul", scale0, 1.0, scalar=True),) if scale0 != 1 else ()
    head += (Step("binary", alg, src1 * scale1 if isinstance(src1, float) else 0.0, scale1, tuple(rest), scalar),)
    chain = head + describe_chain(call.chain, dst)
    sources = tuple(spec for name, spec in specs.items() if name != "cond")
    exact = len(chain) == 1 and scale1 == 1 and not scalar and alg != "div" and _needs_integers(sources, dst)
    return Elementwise(dst, first, chain, exact, sources=sources, head=len(head))


def _through_forms(
    describe: Callable[[WalkCall, Spec | None], Elementwise], call: WalkCall, given_out: Spec | None
) -> Elementwise:
    """`describe`, with the logical tensor in place of each buffer."""
    if not call.forms:
        return describe(call, given_out)
    out, *inputs = [Form.parse(form) if form else None for form in call.forms]
    remaining = iter(inputs)
    logical = map_leaves(call, Spec, lambda spec: form.locate(spec, "a buffer") if (form := next(remaining)) else spec)
    walk = describe(logical, out.locate(given_out, "out") if out and given_out else given_out)
    dst, first = walk.dst, inputs[0]
    if given_out is None:
        tag = first.tag if first and len(first.shape) == dst.ndim else Tag(dst.order)
        out = Form.checked(dst.shape, dst.type, str(tag))
        dst = out.locate(out.buffer(dst.device), "out")
    blocks = tuple(form.blocks if form else () for form in (out, *inputs))
    return replace(walk, dst=dst, blocks=blocks, form=out if out and not out.is_plain else None)


def checked_scales(scales: object) -> tuple[float, float]:
    if scales is None:
        return 1.0, 1.0
    if not (isinstance(scales, (tuple, list)) and len(scales) == 2):
        raise InvalidArguments(f"scales is {scales!r:.60}; expected two numbers")
    return number(scales[0], "scales[0]"), number(scales[1], "scales[1]")


def result_dtype(alg: str, first: torch.dtype, first_rank: int, second: torch.dtype, second_rank: int) -> torch.dtype:
    """PyTorch's promotion: an operand of lower rank counts only if it is of a higher kind."""
    if alg in COMPARISONS:
        return torch.bool
    leader, other = (first, second) if first_rank >= second_rank else (second, first)
    if first_rank == second_rank or _kind(other) > _kind(leader):
        try:
            leader = torch.promote_types(leader, other)
        except RuntimeError:
            raise InvalidArguments(f"PyTorch does not promote {first} with {second}; name an out_dtype") from None
    return torch.float32 if alg == "div" and not leader.is_floating_point else leader


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


def promotion_rank(spec: Spec) -> tuple[torch.dtype, int]:
    return spec.type.holding_dtype, DIMENSIONED if spec.ndim else ZERO_DIM


def _needs_integers(sources: Sequence[Spec], dst: Spec) -> bool:
    """Narrow integers lose nothing in f32 on their way to a float."""
    if any(source.type.is_float for source in sources):
        return False
    return not dst.type.is_float or any(source.type.bits > 8 for source in sources)


def _require_tensor(value: object, argument: str) -> Spec:
    if not isinstance(value, Spec):
        raise InvalidArguments(f"{argument} is {value!r:.60}; expected a tensor")
    return value


def broadcast_shape(specs: dict[str, Spec]) -> tuple[int, ...]:
    shape = [1] * max(spec.ndim for spec in specs.values())
    for spec in specs.values():
        for dim, size in enumerate(spec.shape, len(shape) - spec.ndim):
            if size != 1 and shape[dim] != 1 and size != shape[dim]:
                shapes = " and ".join(f"{name} has shape {list(each.shape)}" for name, each in specs.items())
                raise InvalidArguments(f"{shapes}, which do not broadcast")
            if size != 1:
                shape[dim] = size
    return tuple(shape)


def _result(inputs: Sequence[Spec], out: Spec | None, out_dtype: ResultType, default: DataType) -> Spec:
    """`out`, checked, or else a new tensor. The inputs come broadcast to its shape."""
    shape, device = inputs[0].shape, inputs[0].device
    named = None if out_dtype is None else data_type(out_dtype, "out_dtype")
    if out is None:
        return Spec.dense(shape, named or default, device, memory_order(inputs))
    _require_tensor(out, "out").require_device(device, "out")
    if out.shape != shape:
        raise InvalidArguments(f"out has shape {list(out.shape)}; expected the result's, {list(shape)}")
    if named and named is not out.type:
        raise InvalidArguments(f"out_dtype is {named}; expected out's type, {out.type}, or None")
    return out


def memory_order(inputs: Sequence[Spec]) -> list[int]:
    """The dimensions of a result, slowest first, as PyTorch lays them: the first input that orders two decides."""

    def slower(a: int, b: int) -> bool | None:
        for spec in inputs:
            if spec.strides[a] != 0 and spec.strides[b] != 0:
                if spec.strides[a] != spec.strides[b]:
                    return bool(spec.strides[a] > spec.strides[b])
                if spec.shape[a] > spec.shape[b]:
                    return True
        return None

    order = list(reversed(range(inputs[0].ndim)))
    for i in range(1, len(order)):
        for j in reversed(range(i)):
            if (swap := slower(order[j], order[i])) is False:
                break
            if swap:
                order[i], order[j], i = order[j], order[i], j
    return order[::-1]
