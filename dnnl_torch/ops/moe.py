"""moe: the public function, its operators and its gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import ordered
from ..core.dispatch import Primitive, Run
from ..core.spec import specify
from ..layout import packed
from ..layout.packed import Packed
from ..problems.activation import Activation
from ..problems.moe import check_routing, describe_moe, describe_moe_backward, saved_specs
from ..problems.products import Moe, MoeBackward
from ..runtime.autograd import define_node
from ..runtime.operator import allows_tf32, define
from ..runtime.shortcut import Shortcut
from . import factors

_FORWARD = Primitive("moe", describe_moe, ordered.MOE)
_BACKWARD = Primitive("moe_backward", describe_moe_backward, ordered.MOE_BACKWARD)


class Call(NamedTuple):
    """The operators' arguments. Where a form is not "", its weights are a `Packed`'s buffer."""

    hidden: Tensor
    gate_up: Tensor
    down: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: str = "swiglu"
    interleaved: bool = False
    gated: bool | None = None
    alpha: float | None = None
    limit: float | None = None
    up_offset: float = 0.0
    gate_up_scales: Tensor | None = None
    gate_up_zero_points: Tensor | None = None
    down_scales: Tensor | None = None
    down_zero_points: Tensor | None = None
    gate_up_form: str = ""
    down_form: str = ""


# Warm calls pass a plain tuple, which is cheaper to make. These are its parts; the public operator has the first two.
_TENSORS, _GATE, _SCALING, _FORMS = slice(0, 7), slice(7, 13), slice(13, 17), slice(17, 19)
_NOT_PACKED = (None, None, None, None, "", "")


def moe(
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | str = "swiglu",
    interleaved: bool = False,
) -> Tensor:
    """A layer of experts: `sum_j expert_weights[t, j] * expert[expert_ids[t, j]](hidden[t])`.

    hidden is [T, H], gate_up [G, H, 2I] and down [G, I, H], in any strides or `Packed`. Ids -1 and G add nothing.
    The gate is gate_up's first half, or its even columns if `interleaved`; with no gate, gate_up is [G, H, I].
    """
    gate: tuple[Any, ...] = activation, interleaved, None, None, None, 0.0
    if isinstance(activation, Activation):
        gate = activation.alg, interleaved, activation.gated, activation.alpha, activation.limit, activation.up_offset
    tensors = hidden, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias
    if type(gate_up) is not Packed and type(down) is not Packed:
        result = _SHORTCUT.call(tensors + gate + _NOT_PACKED, tensors, (gate, type(interleaved)))
        return result[0] if type(result) is tuple else result
    first, second = packed.parts(gate_up), packed.parts(down)
    tensors = hidden, first[0], second[0], expert_ids, expert_weights, gate_up_bias, down_bias
    scaling, forms = first[1:3] + second[1:3], (first[3], second[3])
    result = _SHORTCUT.call(tensors + gate + scaling + forms, tensors + scaling, (gate, type(interleaved), forms))
    return packed.refuse_gradient(result[0] if type(result) is tuple else result, gate_up, down)


def _describe(*given: Any) -> Moe:
    return _FORWARD.describe(False, False, *Call(*given))


def _stored(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A call's tensors as plans take them: each weight is a triple with its scales and zero points."""
    hidden, gate_up, down, ids, shares, gate_up_bias, down_bias = arguments[_TENSORS]
    gate_up_scales, gate_up_zeros, down_scales, down_zeros = arguments[_SCALING]
    gate_up, down = (gate_up, gate_up_scales, gate_up_zeros), (down, down_scales, down_zeros)
    return hidden, gate_up, down, ids, shares, gate_up_bias, down_bias


def _unblocking(run: Run, call: Call, start: int = 0) -> Run:
    """`start` is where the call begins among `run`'s arguments."""
    return factors.unblocking(run, {start + 1: call.gate_up_form, start + 2: call.down_form})


def _prepare(training: bool, *given: Any) -> Run:
    call = Call(*given)
    plan = _FORWARD.plan(training, allows_tf32(call.hidden), *call)
    forward, new_dst = plan.run, plan.problem.dst.allocator()
    new_saved = [spec.allocator() for spec in saved_specs(plan.problem)] if training else None

    def run(*arguments: Any) -> Any:
        dst, saved = new_dst(), new_saved and (new_saved[0](), new_saved[1]())
        forward(dst, saved, *_stored(arguments))
        return (dst, *saved) if saved else dst

    return _unblocking(run, call)


def _kernel(training: bool, *given: Any) -> Any:
    return _prepare(training, *given)(*Call(*given))


def _fake_training(*given: Any) -> tuple[Tensor, ...]:
    problem = _describe(*given)
    return tuple(spec.empty() for spec in (problem.dst, *saved_specs(problem)))


def _describe_backward(grad: Tensor, pre_activation: Tensor, routing: Tensor, needs: Any, *given: Any) -> MoeBackward:
    return _BACKWARD.describe(False, grad, pre_activation, routing, needs, *Call(*given))


def _prepare_backward(grad: Tensor, pre_activation: Tensor, routing: Tensor, needs: Any, *given: Any) -> Run:
    call = Call(*given)
    plan = _BACKWARD.plan(allows_tf32(grad), grad, pre_activation, routing, needs, *call)
    backward, new_gradients = plan.run, [spec and spec.allocator() for spec in plan.problem.gradients]
    # Hooks and vmap may have moved what the forward call saved.
    as_written = specify((pre_activation, routing)) == saved_specs(plan.problem.forward)

    def run(grad: Tensor, pre_activation: Tensor, routing: Tensor, needs: Any, *arguments: Any) -> list[Tensor]:
        gradients = [new() if new else None for new in new_gradients]
        saved = (pre_activation, routing) if as_written else (_dense_copy(pre_activation), _dense_copy(routing))
        hidden, gate_up, down, _, expert_weights, _, down_bias = _stored(arguments)
        backward(gradients, grad, saved, hidden, gate_up, down, expert_weights, down_bias)
        return [gradient for gradient in gradients if gradient is not None]

    return _unblocking(run, call, start=4)


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _backward_kernel(grad: Tensor, pre_activation: Tensor, routing: Tensor, needs: Any, *given: Any) -> list[Tensor]:
    arguments = grad, pre_activation, routing, needs, *Call(*given)
    run = _prepare_backward(*arguments)
    if routing.is_cpu:  # A GPU's kernels clamp what they read.
        check_routing(routing, len(pre_activation))
    return run(*arguments)


def _remember(ctx: Any, arguments: Sequence[Any], output: tuple[Tensor, ...]) -> None:
    _, pre_activation, routing = output
    ctx.mark_non_differentiable(pre_activation, routing)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*arguments[_TENSORS], *arguments[_SCALING], pre_activation, routing)
    ctx.attributes = arguments[_GATE], arguments[_FORMS]


def _gradients(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return ()
    (*inputs, pre_activation, routing), (gate, forms) = ctx.saved_tensors, ctx.attributes
    tensors, scaling, needs = inputs[_TENSORS], inputs[_TENSORS.stop :], ctx.needs_input_grad[_TENSORS]
    leading, flags = (grad.contiguous(), pre_activation, routing), needs[:3] + needs[4:]  # The ids have no flag.
    arguments = *leading, flags, *tensors, *gate, *scaling, *forms
    gradients = iter(_BACKWARD_SHORTCUT.call(arguments, (*leading, *inputs), (flags, gate, forms)))
    return tuple([next(gradients) if need else None for need in needs])


def _products(*shapes: Any) -> tuple[int, int]:
    """The floating-point operations of the two."""
    _, gate_up, down, (tokens, top_k), *_ = shapes
    first, second = map(factors.shape_of, (gate_up, down), Call(*shapes)[_FORMS])  # type: ignore[arg-type]
    return 2 * tokens * top_k * first[1] * first[2], 2 * tokens * top_k * second[1] * second[2]


def _flops(*shapes: Any) -> int:
    return sum(_products(*shapes))


def _backward_flops(grad: Any, pre_activation: Any, routing: Any, needs: Sequence[bool], *shapes: Any) -> int:
    (hidden, gate_up, down, expert_weights, gate_up_bias, _), (first, second) = needs, _products(*shapes)
    return first * (hidden + gate_up) + second * (down + (hidden or gate_up or expert_weights or gate_up_bias))


def _define_inference(name: str, arguments: str) -> Run:
    return define(
        f"{name}({arguments}) -> Tensor",
        functools.partial(_kernel, False),
        lambda *given: _describe(*given).dst.empty(),
        training=lambda *given: _TRAINING(*given)[0],
        autocast=("hidden", "gate_up", "down", "gate_up_bias", "down_bias"),
        flops=_flops,
    )


def _operator(*given: Any) -> Tensor:
    arguments = [factors.ordinary(value) for value in given]
    return _WITH_FORMS(*arguments) if any(arguments[_FORMS]) else _OPERATOR(*arguments[: _GATE.stop])


_PUBLIC = (
    "Tensor hidden, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor expert_weights, Tensor? gate_up_bias=None, "
    'Tensor? down_bias=None, str activation="swiglu", bool interleaved=False, bool? gated=None, float? alpha=None, '
    "float? limit=None, float up_offset=0.0"
)
_PRIVATE = (
    f"{_PUBLIC}, Tensor? gate_up_scales=None, Tensor? gate_up_zero_points=None, Tensor? down_scales=None, "
    'Tensor? down_zero_points=None, str gate_up_form="", str down_form=""'
)
_OPERATOR, _WITH_FORMS = _define_inference("moe", _PUBLIC), _define_inference("_moe", _PRIVATE)
_TRAINING = define(
    f"_moe_training({_PRIVATE}) -> (Tensor, Tensor, Tensor)",
    functools.partial(_kernel, True),
    _fake_training,
    _remember,
    _gradients,
    flops=_flops,
)
_BACKWARD_OPERATOR = define(
    f"_moe_backward(Tensor grad, Tensor pre_activation, Tensor routing, bool[] needs, {_PRIVATE}) -> Tensor[]",
    _backward_kernel,
    lambda *given: [spec.empty() for spec in _describe_backward(*given).gradients if spec],
    flops=_backward_flops,
)
_SHORTCUT = Shortcut(
    _operator,
    _describe,
    functools.partial(_prepare, False),
    define_node("moe", _remember, _gradients),
    functools.partial(_prepare, True),
)
_BACKWARD_SHORTCUT = Shortcut(_BACKWARD_OPERATOR, _describe_backward, _prepare_backward)
