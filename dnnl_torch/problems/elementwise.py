"""The descriptors of eltwise and binary. Each is a walk whose chain starts with the operator's own steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..core import verbose
from ..core.algorithms import COMPARISONS, ELTWISE, binary_algorithm, eltwise_algorithm, number
from ..core.chain import Chain, Step, describe_chain
from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..core.types import DataType, data_type
from ..layout.form import Form
from ..layout.tags import Tag
from .walk import Walk

NUMBER, ZERO_DIM, DIMENSIONED = range(3)
"""How much say an operand has in PyTorch's type promotion."""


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
        name = first.alg + "_use_dst_for_bwd" * (first.kind == "derivative_from_dst")
        auxiliary = f"alg:eltwise_{name} alpha:{first.alpha:g} beta:{first.beta:g}"
        propagation = "forward_training" if forward else "backward_data"
        return verbose.Info(data, verbose.dims(self.dst), post_ops, auxiliary, propagation)


def describe_eltwise(
    out: Spec | None,
    src: Spec,
    alg: str,
    alpha: float | None = None,
    beta: float | None = None,
    post_ops: str = "",
    post_operands: Sequence[Spec] | None = None,
    post_params: Sequence[float] | None = None,
    out_dtype: DataType | torch.dtype | None = None,
) -> Elementwise:
    _require_tensor(src, "src")
    step = Step("eltwise", *eltwise_algorithm(alg, alpha, beta))
    if not (src.type.is_float or ELTWISE[step.alg].keeps_integers or out or out_dtype):
        raise InvalidArguments(f"src is {src.type}, and {step.alg} does not give integers; name an out_dtype")
    dst = _result([src.broadcast_to(src.shape, "src")], out, out_dtype, src.type)
    return Elementwise(dst, src, (step, *describe_chain(post_ops, post_operands, post_params, dst)))


def describe_eltwise_backward(
    grad: Spec, data: Spec, alg: str, alpha: float, beta: float, from_dst: bool, dtype: torch.dtype
) -> Elementwise:
    name, alpha, beta = eltwise_algorithm(alg, alpha, beta)
    if from_dst and not ELTWISE[name].from_dst:
        raise InvalidArguments(f"from_dst is set; the derivative of {name} needs its input")
    grad.require_device(data.device, "grad")
    data, grad = data.broadcast_to(grad.shape, "data"), grad.broadcast_to(grad.shape, "grad")
    derivative = Step("derivative_from_dst" if from_dst else "derivative", name, alpha, beta)
    chain = derivative, Step("binary", "mul", 0.0, 1.0, (grad,))
    return Elementwise(_result([data, grad], None, dtype, data.type), data, chain, head=2)


def describe_binary(
    out: Spec | None,
    src0: Spec,
    src1: Spec | float,
    alg: str,
    cond: Spec | None = None,
    scales: Sequence[float] | None = None,
    post_ops: str = "",
    post_operands: Sequence[Spec] | None = None,
    post_params: Sequence[float] | None = None,
    out_dtype: DataType | torch.dtype | None = None,
) -> Elementwise:
    """`src1` may be a float, which becomes a constant of the kernel."""
    alg, (scale0, scale1) = binary_algorithm(alg), checked_scales(scales)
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
        second = (torch.float32, NUMBER) if scalar else _standing(specs["src1"])
        default = data_type(result_dtype(alg, *_standing(src0), *second))
    dst = _result(inputs, out, out_dtype, default)

    head: Chain = (Step("binary", "mul", scale0, 1.0, scalar=True),) if scale0 != 1 else ()
    head += (Step("binary", alg, src1 * scale1 if isinstance(src1, float) else 0.0, scale1, tuple(rest), scalar),)
    chain = head + describe_chain(post_ops, post_operands, post_params, dst)
    sources = tuple(spec for name, spec in specs.items() if name != "cond")
    exact = len(chain) == 1 and scale1 == 1 and not scalar and alg != "div" and _needs_integers(sources, dst)
    return Elementwise(dst, first, chain, exact, sources=sources, head=len(head))


def describe_packed(describe: Callable[..., Elementwise], forms: Sequence[str], *arguments: Any) -> Elementwise:
    """A call in which some tensors are the buffers of a `Packed`. `forms` has an entry for `out` and for each input."""
    out, *inputs = parsed = [Form.parse(form) if form else None for form in forms]
    remaining = iter(parsed if arguments[0] else inputs)

    def logical(value: Any) -> Any:
        if isinstance(value, Spec):
            return form.locate(value, "a buffer") if (form := next(remaining)) else value
        return tuple(map(logical, value)) if type(value) is tuple else value

    walk = describe(*logical(arguments))
    dst, first = walk.dst, inputs[0]
    if arguments[0] is None:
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


def result_dtype(alg: str, first: torch.dtype, first_say: int, second: torch.dtype, second_say: int) -> torch.dtype:
    """PyTorch's promotion: an operand with less say counts only if it is of a higher kind."""
    if alg in COMPARISONS:
        return torch.bool
    leader, other = (first, second) if first_say >= second_say else (second, first)
    if first_say == second_say or _kind(other) > _kind(leader):
        try:
            leader = torch.promote_types(leader, other)
        except RuntimeError:
            raise InvalidArguments(f"PyTorch does not promote {first} with {second}; name an out_dtype") from None
    return torch.float32 if alg == "div" and not leader.is_floating_point else leader


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


def holding_dtype(type: DataType) -> torch.dtype:
    """The dtype that stands for `type` in promotion, and holds each of its values."""
    return type.dtype or (torch.float32 if type.is_float else torch.int8)


def _standing(spec: Spec) -> tuple[torch.dtype, int]:
    return holding_dtype(spec.type), DIMENSIONED if spec.ndim else ZERO_DIM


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


def _result(
    inputs: Sequence[Spec], out: Spec | None, out_dtype: DataType | torch.dtype | None, default: DataType
) -> Spec:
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
