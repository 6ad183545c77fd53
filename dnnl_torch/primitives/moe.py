"""moe: the public function, its operators and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..backends import ordered
from ..core.activation import Activation
from ..core.describe_moe import describe_moe, describe_moe_backward, saved_specs
from ..core.dispatch import Primitive
from .grouped_gemm import allows_tf32
from .operator import can_skip_dispatcher, define

MOE = Primitive("moe", describe_moe, ordered.MOE)
MOE_BACKWARD = Primitive("moe_backward", describe_moe_backward, ordered.MOE_BACKWARD)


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
    """A layer of experts: `sum_j expert_weights[t, j] * expert[expert_ids[t, j]](hidden[t])`."""
    tensors = (hidden, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias)
    gate: tuple[Any, ...] = (activation, interleaved, None, None, None, 0.0)
    if isinstance(activation, Activation):
        gate = (activation.alg, interleaved, activation.gated, activation.alpha, activation.limit, activation.up_offset)
    if can_skip_dispatcher(*tensors):
        return _infer(*tensors, *gate)
    try:
        return _OPERATOR(*tensors, *gate)
    except RuntimeError:
        MOE.describe(*tensors, gate)  # If the dispatcher could not parse an argument, this says which.
        raise


_DEFAULTS = (None,) * 7 + ("swiglu", False, None, None, None, 0.0)


def _split(given: tuple[Any, ...]) -> tuple[Any, ...]:
    arguments = given + _DEFAULTS[len(given) :]
    return *arguments[:7], arguments[7:]


def _forward(training: bool, *arguments: Any) -> tuple[Tensor, ...]:
    hidden, gate_up, down, *others, _ = arguments
    plan = MOE.plan(*arguments, training, allows_tf32(hidden))
    dst = plan.problem.dst.empty()
    saved = tuple(spec.empty() for spec in saved_specs(plan.problem)) if training else None
    plan.run(dst, saved, hidden, (gate_up, None, None), (down, None, None), *others)
    return dst, *(saved or ())


def _infer(*given: Any) -> Tensor:
    return _forward(False, *_split(given))[0]


def _fake_training(*given: Any) -> tuple[Tensor, ...]:
    problem = MOE.describe(*_split(given), True)
    return tuple(spec.empty() for spec in (problem.dst, *saved_specs(problem)))


def _backward(
    grad: Tensor, pre_activation: Tensor, routing: Tensor, needs: Sequence[bool], *given: Any
) -> list[Tensor]:
    hidden, gate_up, down, _, expert_weights, _, down_bias, _ = arguments = _split(given)
    plan = MOE_BACKWARD.plan(grad, pre_activation, routing, needs, *arguments, True, allows_tf32(hidden))
    gradients = tuple(spec and spec.empty() for spec in plan.problem.gradients)
    saved = (pre_activation.contiguous(), routing.contiguous())
    plan.run(gradients, grad, saved, hidden, (gate_up, None, None), (down, None, None), expert_weights, down_bias)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(*given: Any) -> list[Tensor]:
    return [spec.empty() for spec in MOE_BACKWARD.describe(*given[:4], *_split(given[4:]), True).gradients if spec]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *inputs[:7])
    ctx.gate = inputs[7:]


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return ()
    pre_activation, routing, *tensors = ctx.saved_tensors
    needs = ctx.needs_input_grad[:7]
    gradients = iter(_BACKWARD(grad, pre_activation, routing, needs[:3] + needs[4:], *tensors, *ctx.gate))
    return tuple(next(gradients) if need else None for need in needs)


def _flops(hidden: Any, gate_up: Any, down: Any, expert_ids: Any, *_: Any) -> int:
    return 2 * expert_ids[0] * expert_ids[1] * hidden[1] * (gate_up[2] + down[1])


_ARGUMENTS = (
    "Tensor hidden, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor expert_weights, Tensor? gate_up_bias=None, "
    'Tensor? down_bias=None, str activation="swiglu", bool interleaved=False, bool? gated=None, float? alpha=None, '
    "float? limit=None, float up_offset=0.0"
)
_BACKWARD = define(
    f"_moe_backward(Tensor grad, Tensor pre_activation, Tensor routing, bool[] needs, {_ARGUMENTS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
_TRAINING = define(
    f"_moe_training({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    lambda *given: _forward(True, *_split(given)),
    _fake_training,
    _setup_context,
    _differentiate,
    flops=_flops,
)
_OPERATOR = define(
    f"moe({_ARGUMENTS}) -> Tensor",
    _infer,
    lambda *given: _fake_training(*given)[0],
    training=lambda *inputs: _TRAINING(*inputs)[0],
    autocast=("hidden", "gate_up", "down", "gate_up_bias", "down_bias"),
    flops=_flops,
)
