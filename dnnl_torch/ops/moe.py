"""moe: the public function, its operators and its gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ..backends import ordered
from ..core.dispatch import Plan, Primitive
from ..core.errors import InvalidArguments
from ..core.records import map_leaves
from ..core.spec import specify
from ..layout.frozen import refuse_gradient
from ..layout.packed import stored
from ..problems.activation import Activation
from ..problems.lora import Lora
from ..problems.moe import (
    Moe,
    MoeBackward,
    MoeBackwardCall,
    MoeCall,
    MoeGradients,
    MoeSaved,
    describe_moe,
    describe_moe_backward,
    describe_moe_training,
)
from ..runtime.autograd import Gradients, Runner, Saved
from ..runtime.library import register
from ..runtime.signature import Signature
from .product import ProductOperator

Call = MoeCall[Tensor]
BackwardCall = MoeBackwardCall[Tensor]

_RELEASED_ORDER = [
    "hidden",
    "gate_up",
    "down",
    "expert_ids",
    "expert_weights",
    "gate_up_bias",
    "down_bias",
    "activation",
    "interleaved",
    "gated",
    "alpha",
    "limit",
    "up_offset",
    "gate_up_scales",
    "gate_up_zero_points",
    "down_scales",
    "down_zero_points",
    "gate_up_form",
    "down_form",
]
_NO_LORA: Lora[Tensor] = Lora()  # torch.compile in 2.6 cannot trace it as the default of a field.
_PREFIXES = {"gate_up_lora": "gate_up_lora", "down_lora": "down_lora"}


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
    gate_up_lora: tuple[Tensor, Tensor, float] | None = None,
    down_lora: tuple[Tensor, Tensor, float] | None = None,
) -> Tensor:
    """A layer of experts: `sum_j expert_weights[t, j] * expert[expert_ids[t, j]](hidden[t])`.

    hidden is [T, H], gate_up [G, H, 2I] and down [G, I, H], in any strides or `Packed`. Ids -1 and G add nothing.
    The gate is gate_up's first half, or its even columns if `interleaved`; with no gate, gate_up is [G, H, I].
    An adapter `(A, B, scale)`, with A [G, K, r] and B [G, r, N], makes its product `x @ W + scale * (x @ A) @ B`.
    """
    operands = hidden, stored(gate_up), stored(down), expert_ids, expert_weights, gate_up_bias, down_bias
    first = _NO_LORA if gate_up_lora is None else _lora(gate_up_lora, "gate_up_lora")
    second = _NO_LORA if down_lora is None else _lora(down_lora, "down_lora")
    if isinstance(activation, Activation):
        settings = activation.gated, activation.alpha, activation.limit, activation.up_offset
        call = MoeCall(*operands, activation.alg, interleaved, *settings, first, second)
    else:
        call = MoeCall(*operands, activation, interleaved, None, None, None, 0.0, first, second)
    result: Tensor = _MOE(call)
    return refuse_gradient(result, gate_up, down) if call.gate_up.form or call.down.form else result


def _lora(given: tuple[Tensor, Tensor, float], argument: str) -> Lora[Tensor]:
    if not isinstance(given, (tuple, list)) or len(given) != 3:
        shown = f"has {len(given)} items" if isinstance(given, (tuple, list)) else f"is a {type(given).__name__}"
        raise InvalidArguments(f"moe: {argument} {shown}; expected (A, B, scale)")
    return Lora(*given)


class _MoeBackward(ProductOperator[BackwardCall, MoeBackward]):
    """Its results are the gradients that `needs` asks for."""

    name = "_moe_backward"
    signature = Signature(
        MoeBackwardCall, order=("grad", *MoeSaved._fields, "needs", *_RELEASED_ORDER), prefixes=_PREFIXES
    )
    primitive = Primitive("moe_backward", describe_moe_backward, ordered.MOE_BACKWARD)
    results = None

    def bind_plan(self, plan: Plan[MoeBackward], call: BackwardCall) -> Runner[BackwardCall]:
        backward, allocators = plan.run, [spec and spec.allocator() for spec in plan.problem.gradients]
        is_as_written = specify(call.saved) == plan.problem.forward.saved  # Hooks and vmap may have moved it.

        def run(call: BackwardCall, tensors: Sequence[Tensor], out: Tensor | None) -> list[Tensor]:
            gradients = MoeGradients(*[allocate() if allocate else None for allocate in allocators])
            backward(gradients, call if is_as_written else call._replace(saved=_dense_copy(call.saved)))
            return [gradient for gradient in gradients if gradient is not None]

        return run

    def run(self, call: BackwardCall, out: Tensor | None, records: bool) -> object:
        """Anyone can call the registered operator, with any routing. A GPU's kernels clamp what they read of it."""
        if call.saved.routing.is_cpu:
            _check_routing(call.saved.routing, self.plan(call).problem.forward.expert_ids.numel)
        return super().run(call, out, records)

    def empty_results(self, problem: MoeBackward) -> list[Tensor]:
        return [spec.empty() for spec in problem.gradients if spec]


def _dense_copy(saved: MoeSaved[Tensor]) -> MoeSaved[Tensor]:
    return MoeSaved._make(tensor.clone(memory_format=torch.contiguous_format) for tensor in saved)


def _check_routing(routing: Tensor, slots: int) -> None:
    """Refuse a routing that no forward call could have saved."""
    row_slots, slot_rows, ends = routing.long().tensor_split((slots, 2 * slots))
    steps = ends.diff(prepend=ends.new_zeros(1), append=ends.new_full((1,), slots))
    ordered_slots, rows = row_slots.sort()
    is_inverse = torch.equal(ordered_slots, torch.arange(slots, device="cpu")) and torch.equal(rows, slot_rows)
    if steps.min() < 0 or not is_inverse:
        raise InvalidArguments("moe_backward: routing is damaged; expected what the forward call saved")


class _Gradients(Gradients[Call]):
    constant_results = MoeSaved._fields

    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        return *_MoeTraining.signature.tensors(call), *MoeSaved._fields

    def backward(self, saved: Saved[Call], grads: tuple[Tensor | None, ...]) -> Mapping[str, Tensor]:
        if (grad := grads[0]) is None:
            return {}
        needed = [name for name in MoeGradients._fields if name in saved.needs]
        flags = [name in needed for name in MoeGradients._fields]
        gradients = _BACKWARD(MoeBackwardCall(grad.contiguous(), MoeSaved(**saved.results), flags, saved.call))
        return dict(zip(needed, gradients, strict=True))


class _MoeTraining(ProductOperator[Call, Moe]):
    name = "_moe_training"
    signature = Signature(MoeCall, order=_RELEASED_ORDER, prefixes=_PREFIXES)
    primitive = Primitive("moe", describe_moe_training, ordered.MOE)
    results = ("result", *MoeSaved._fields)
    gradients = _Gradients()

    def bind_plan(self, plan: Plan[Moe], call: Call) -> Runner[Call]:
        forward, new_dst = plan.run, plan.problem.dst.allocator()
        new_pre_activation, new_routing = (spec.allocator() for spec in plan.problem.saved)

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> tuple[Tensor, ...]:
            forward(dst := new_dst(), call, saved := MoeSaved(new_pre_activation(), new_routing()))
            return dst, *saved

        return run

    def empty_results(self, problem: Moe) -> tuple[Tensor, ...]:
        return tuple(spec.empty() for spec in (problem.dst, *problem.saved))


class _Moe(ProductOperator[Call, Moe]):
    name = "moe"
    signature = _MoeTraining.signature
    primitive = Primitive("moe", describe_moe, ordered.MOE)
    lowered = ("hidden", "gate_up", "down", "gate_up_bias", "down_bias")
    training = register(_MoeTraining())

    def lower(self, call: Call) -> Call:
        """An adapter's factors follow hidden, unless they are in f32, which the kernels round as they read it."""
        if (lowered := super().lower(call)) is call or lowered.hidden is call.hidden:
            return lowered

        def follow(factor: Tensor) -> Tensor:
            return factor.to(lowered.hidden.dtype) if factor.dtype is call.hidden.dtype != torch.float32 else factor

        gate_up_lora, down_lora = map_leaves((call.gate_up_lora, call.down_lora), Tensor, follow)
        return lowered._replace(gate_up_lora=gate_up_lora, down_lora=down_lora)

    def bind_plan(self, plan: Plan[Moe], call: Call) -> Runner[Call]:
        forward, new_dst = plan.run, plan.problem.dst.allocator()

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
            forward(dst := new_dst(), call, None)
            return dst

        return run


_MOE, _BACKWARD = register(_Moe()), register(_MoeBackward())
