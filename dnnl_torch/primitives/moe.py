"""moe: the public function, its operators and its gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import ordered
from ..core import packed
from ..core.activation import Activation
from ..core.describe_moe import check_routing, describe_moe, describe_moe_backward, saved_specs
from ..core.dispatch import Primitive, Run
from ..core.packed import Packed
from ..core.products import Moe, MoeBackward
from ..core.spec import specify
from . import factors
from .autograd import define_node
from .operator import allows_tf32, define
from .shortcut import Shortcut

_FORWARD = Primitive("moe", describe_moe, ordered.MOE)
_BACKWARD = Primitive("moe_backward", describe_moe_backward, ordered.MOE_BACKWARD)

# Private operators take the public one's 7 tensors and 6 attributes, then what the two weights bring if Packed.
_NOT_PACKED = (None, None, None, None, "", "")
_DEFAULTS = (*[None] * 7, "swiglu", False, None, None, None, 0.0, *_NOT_PACKED)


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
    if type(gate_up) is not Packed and type(down) is not Packed:
        tensors = hidden, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias
        result = _SHORTCUT.call(tensors + gate + _NOT_PACKED, tensors, gate)
        return result[0] if type(result) is tuple else result
    first, second = packed.parts(gate_up), packed.parts(down)
    tensors = hidden, first[0], second[0], expert_ids, expert_weights, gate_up_bias, down_bias
    scaling, forms = first[1:3] + second[1:3], (first[3], second[3])
    result = _SHORTCUT.call(tensors + gate + scaling + forms, tensors + scaling, gate + forms)
    return packed.refuse_gradient(result[0] if type(result) is tuple else result, gate_up, down)


def _complete(given: tuple[Any, ...]) -> tuple[Any, ...]:
    return given + _DEFAULTS[len(given) :]


def _describe(*given: Any) -> Moe:
    return _FORWARD.describe(False, False, *_complete(given))


def _prepare(training: bool, *arguments: Any) -> Run:
    plan = _FORWARD.plan(training, allows_tf32(arguments[0]), *arguments)
    forward, new_dst = plan.run, plan.problem.dst.allocator()
    new_saved = [spec.allocator() for spec in saved_specs(plan.problem)] if training else None

    def run(hidden: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> Any:
        dst, saved = new_dst(), new_saved and (new_saved[0](), new_saved[1]())
        forward(dst, saved, hidden, (gate_up, rest[10], rest[11]), (down, rest[12], rest[13]), *rest[:4])
        return (dst, *saved) if saved else dst

    return factors.unblocking(run, {1: arguments[-2], 2: arguments[-1]})


def _kernel(training: bool, *given: Any) -> Any:
    arguments = _complete(given)
    return _prepare(training, *arguments)(*arguments)


def _fake_training(*given: Any) -> tuple[Tensor, ...]:
    problem = _describe(*given)
    return tuple(spec.empty() for spec in (problem.dst, *saved_specs(problem)))


def _describe_backward(*given: Any) -> MoeBackward:
    return _BACKWARD.describe(False, *given[:4], *_complete(given[4:]))


def _prepare_backward(*arguments: Any) -> Run:
    plan = _BACKWARD.plan(allows_tf32(arguments[0]), *arguments)
    backward, new_gradients = plan.run, [spec and spec.allocator() for spec in plan.problem.gradients]
    as_written = specify(arguments[1:3]) == saved_specs(plan.problem.forward)  # Hooks and vmap may have moved them.

    def run(grad: Tensor, pre_activation: Tensor, routing: Tensor, _: Any, hidden: Tensor, *rest: Any) -> list[Tensor]:
        gradients = [new() if new else None for new in new_gradients]
        saved = (pre_activation, routing) if as_written else (_dense_copy(pre_activation), _dense_copy(routing))
        gate_up, down = (rest[0], rest[12], rest[13]), (rest[1], rest[14], rest[15])
        backward(gradients, grad, saved, hidden, gate_up, down, rest[3], rest[5])
        return [gradient for gradient in gradients if gradient is not None]

    return factors.unblocking(run, {5: arguments[-2], 6: arguments[-1]})


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _backward_kernel(*given: Any) -> list[Tensor]:
    arguments = given[:4] + _complete(given[4:])
    run, (_, pre_activation, routing) = _prepare_backward(*arguments), given[:3]
    if routing.is_cpu:  # A GPU's kernels clamp what they read.
        check_routing(routing, len(pre_activation))
    return run(*arguments)


def _remember(ctx: Any, arguments: Sequence[Any], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *arguments[:7], *arguments[13:17])
    ctx.attributes = arguments[7:13], arguments[17:]


def _gradients(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return ()
    saved, (gate, forms), needs = ctx.saved_tensors, ctx.attributes, ctx.needs_input_grad[:7]
    grad, flags = grad.contiguous(), needs[:3] + needs[4:]
    arguments = grad, *saved[:2], flags, *saved[2:9], *gate, *saved[9:], *forms
    gradients = iter(_BACKWARD_SHORTCUT.call(arguments, (grad, *saved), (flags, gate, forms)))
    return tuple([next(gradients) if need else None for need in needs])


def _products(*shapes: Any) -> tuple[int, int]:
    """The floating-point operations of the two."""
    _, gate_up, down, (tokens, top_k), *_, gate_up_form, down_form = _complete(shapes)
    first, second = factors.shape_of(gate_up, gate_up_form), factors.shape_of(down, down_form)
    return 2 * tokens * top_k * first[1] * first[2], 2 * tokens * top_k * second[1] * second[2]


def _flops(*shapes: Any) -> int:
    return sum(_products(*shapes))


def _backward_flops(*shapes: Any) -> int:
    (hidden, gate_up, down, expert_weights, gate_up_bias, _), (first, second) = shapes[3], _products(*shapes[4:])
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


def _operator(*arguments: Any) -> Tensor:
    return _WITH_FORMS(*arguments) if arguments[-2] or arguments[-1] else _OPERATOR(*arguments[:13])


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
