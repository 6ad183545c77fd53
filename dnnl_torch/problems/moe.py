"""moe's calls and descriptors, forward and backward, and the way from one to the other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import S32
from ..formats.format import Dynamic
from ..formats.stored import Stored
from .activation import Gate, describe_gate
from .checks import given, require_factor, require_floats, require_indices, require_rank, require_shape, require_tensors
from .factor import Factor, activations_of, describe_factor, logical_data
from .lora import Adapter, Lora, describe_lora

MAX_SLOTS = 2**30 - 1
"""Tokens times top k. The routing is int32, and a report of a bad id has 30 bits for its position."""


class MoeCall(NamedTuple, Generic[T]):
    hidden: T
    gate_up: Stored[T]
    down: Stored[T]
    expert_ids: T
    expert_weights: T
    gate_up_bias: T | None = None
    down_bias: T | None = None
    activation: str = "swiglu"  # A preset, or the algorithm of an `Activation` if `gated` is given.
    interleaved: bool = False
    gated: bool | None = None
    alpha: float | None = None
    limit: float | None = None
    up_offset: float = 0.0
    gate_up_lora: Lora[T] = Lora()
    down_lora: Lora[T] = Lora()


class MoeSaved(NamedTuple, Generic[T]):
    """What the forward pass leaves for the backward one. Both tensors are dense.

    A slot is one of a token's choices, numbered t * k + j. Rows are the slots in stable order of expert, those with no
    expert last.
    """

    pre_activation: T  # [T * k, 2I or I] in hidden's type and gate_up's column order, bias added; zero for no expert
    routing: T  # int32 [2 * T * k + G]: each row's slot, then each slot's row, then each expert's end row


class MoeBackwardCall(NamedTuple, Generic[T]):
    grad: T
    saved: MoeSaved[T]
    needs: Sequence[bool]  # A flag for each of `MoeGradients`. Those of the adapters may be left out.
    forward: MoeCall[T]


class MoeSizes(NamedTuple):
    groups: int
    tokens: int
    top_k: int
    hidden: int
    intermediate: int


@dataclass(frozen=True)
class Moe:
    """hidden [T, H], gate_up [G, H, 2I or I], down [G, I, H], expert_ids and expert_weights [T, k], biases [G, N].

    A plan runs as run(dst, call, saved), with a `MoeCall` of which it reads only the tensors. It checks the ids and
    writes all of dst, which is dense. `saved` is None unless `training`, and then a `MoeSaved` that it writes in full.
    """

    hidden: Spec
    gate_up: Factor
    down: Factor
    expert_ids: Spec
    expert_weights: Spec
    gate: Gate
    dst: Spec
    gate_up_bias: Spec | None = None
    down_bias: Spec | None = None
    gate_up_dynamic: Dynamic | None = None  # Each product quantizes its activations as its own weights' scheme says.
    down_dynamic: Dynamic | None = None
    tf32: bool = False
    training: bool = False
    gate_up_lora: Adapter | None = None
    down_lora: Adapter | None = None

    @property
    def sizes(self) -> MoeSizes:
        (groups, intermediate, hidden), (tokens, top_k) = self.down.data.shape, self.expert_ids.shape
        return MoeSizes(groups, tokens, top_k, hidden, intermediate)

    @property
    def saved(self) -> MoeSaved[Spec]:
        slots = self.expert_ids.numel
        return MoeSaved(
            Spec.dense((slots, self.gate_up.data.shape[-1]), self.hidden.type, self.device),
            Spec.dense((2 * slots + self.sizes.groups,), S32, self.device),
        )

    @property
    def device(self) -> torch.device:
        return self.dst.device

    @property
    def work(self) -> int:
        return self.work_of(self.gate_up.data, self.down.data, *self.lora_factors)

    @property
    def lora_factors(self) -> tuple[Spec | None, ...]:
        """A and B for gate_up, and then for down."""
        return tuple(spec for lora in (self.gate_up_lora, self.down_lora) for spec in (lora or Lora())[:2])

    def work_of(self, *weights: Spec | None) -> int:
        """The multiply-adds of a product with each of these weights."""
        return self.expert_ids.numel * sum(spec.shape[1] * spec.shape[2] for spec in weights if spec)

    def info(self) -> verbose.Info:
        gate_up, down = self.gate_up, self.down
        return verbose.Info(
            verbose.tensors(src=self.hidden, gate_up=gate_up.data, down=down.data, dst=self.dst),
            verbose.dims(self.hidden, gate_up.data, down.data, self.expert_ids),
            verbose.attribute("scales", gate_up=gate_up.scales, down=down.scales),
            f"alg:eltwise_{self.gate.alg} alpha:{self.gate.alpha:g} gated:{self.gate.gated:d}",
            "forward_training" if self.training else "forward_inference",
        )


class MoeGradients(NamedTuple, Generic[T]):
    """The gradients to write, with None for one that nobody needs. A weight's is dense in that weight's order.

    So is that of an adapter's factor, with the expert slowest wherever the factor has it.
    """

    hidden: T | None
    gate_up: T | None
    down: T | None
    expert_weights: T | None
    gate_up_bias: T | None
    down_bias: T | None
    gate_up_lora_a: T | None = None
    gate_up_lora_b: T | None = None
    down_lora_a: T | None = None
    down_lora_b: T | None = None


@dataclass(frozen=True)
class MoeBackward:
    """Quantized weights stand for their values, and activations are not quantized on the way back.

    A plan runs as run(gradients, call), with a `MoeBackwardCall`, and writes each of the `MoeGradients` in full.
    On the CPU the routing has been checked; a GPU kernel clamps what it reads from it.
    """

    forward: Moe
    grad_dst: Spec
    gradients: MoeGradients[Spec]

    @property
    def device(self) -> torch.device:
        return self.forward.device

    @property
    def work(self) -> int:
        p, d = self.forward, self.gradients
        gate_up_a, gate_up_b, down_a, down_b = p.lora_factors
        into_gate_up = d.hidden or d.gate_up or d.gate_up_bias or d.gate_up_lora_a or d.gate_up_lora_b
        into_down = into_gate_up or d.expert_weights
        passed = (
            *((p.down.data, down_a) if into_down else ()),
            (into_down or d.down_lora_a) and down_b,
            *((p.gate_up.data, gate_up_a) if d.hidden else ()),
            (d.hidden or d.gate_up_lora_a) and gate_up_b,
        )
        return p.work_of(*passed, d.gate_up, d.down, d.gate_up_lora_a, d.gate_up_lora_b, d.down_lora_a, d.down_lora_b)

    def info(self) -> verbose.Info:
        return self.forward.info()._replace(propagation="backward")


def describe_moe(call: MoeCall[Spec], context: Context) -> Moe:
    gate = describe_gate(call.activation, call.interleaved, call.gated, call.alpha, call.limit, call.up_offset)
    biases = given(gate_up_bias=call.gate_up_bias, down_bias=call.down_bias)
    floats = {"hidden": call.hidden, "expert_weights": call.expert_weights} | biases
    require_tensors(floats | {"gate_up": call.gate_up.data, "down": call.down.data, "expert_ids": call.expert_ids})
    require_indices(call.expert_ids, "expert_ids")
    for name, spec in floats.items():
        require_floats(spec, name)
    gate_up, down = _weights(call.gate_up, "gate_up"), _weights(call.down, "down")
    _check_shapes(call.hidden, gate_up, down, call.expert_ids, call.expert_weights, gate.gated)
    require_factor(call.hidden, "hidden", gate_up.shape[0])
    for name, weights in {"gate_up": gate_up, "down": down}.items():
        require_factor(weights, name, weights.shape[0])
        if bias := biases.get(f"{name}_bias"):
            require_shape(bias, weights.shape[::2], f"{name}_bias", "a row for each expert,")
    return Moe(
        call.hidden,
        describe_factor("gate_up", call.gate_up, gate_up),
        describe_factor("down", call.down, down),
        call.expert_ids,
        call.expert_weights,
        gate,
        Spec.dense(call.hidden.shape, call.hidden.type, call.hidden.device),
        call.gate_up_bias,
        call.down_bias,
        activations_of(call.gate_up),
        activations_of(call.down),
        context.tf32,
        gate_up_lora=describe_lora(call.gate_up_lora, "gate_up_lora", call.hidden, gate_up),
        down_lora=describe_lora(call.down_lora, "down_lora", call.hidden, down),
    )


def describe_moe_training(call: MoeCall[Spec], context: Context) -> Moe:
    return replace(describe_moe(call, context), training=True)


def _weights(stored: Stored[Spec], argument: str) -> Spec:
    if not stored.form:
        require_floats(stored.data, argument, ", or a Packed")
    return logical_data(stored, argument)


def _check_shapes(hidden: Spec, gate_up: Spec, down: Spec, expert_ids: Spec, expert_weights: Spec, gated: bool) -> None:
    letters = "[G, H, 2I]" if gated else "[G, H, I]"
    require_rank(hidden, (2,), "hidden", "[T, H]")
    require_rank(gate_up, (3,), "gate_up", letters)
    require_rank(down, (3,), "down", "[G, I, H]")
    require_rank(expert_ids, (2,), "expert_ids", "[T, k]")
    (tokens, width), (groups, rows, columns) = hidden.shape, gate_up.shape
    require_shape(gate_up, (groups, width, rows if columns == width != rows else columns), "gate_up", letters)
    if gated and columns % 2:
        raise InvalidArguments(f"gate_up has shape {list(gate_up.shape)}; expected {letters}, with an even last size")
    if not gated and columns and 2 * down.shape[1] == columns and down.shape[2] == width:
        raise InvalidArguments(
            f"gate_up has {columns} columns, twice down's rows, and the activation has no gate; "
            "the gated forms of silu, gelu and relu are swiglu, geglu and reglu"
        )
    require_shape(down, (groups, columns // 2 if gated else columns, width), "down", "[G, I, H]")
    require_shape(expert_ids, (tokens, expert_ids.shape[1]), "expert_ids", "[T, k]")
    require_shape(expert_weights, expert_ids.shape, "expert_weights", "[T, k]")
    if isinstance(slots := expert_ids.numel, int) and slots > MAX_SLOTS:  # A symbolic count is checked when it runs.
        raise InvalidArguments(f"expert_ids has {slots} entries; the limit is {MAX_SLOTS}")


def describe_moe_backward(call: MoeBackwardCall[Spec], context: Context) -> MoeBackward:
    p = describe_moe_training(call.forward, context)
    require_tensors({"hidden": p.hidden, "grad": call.grad, **call.saved._asdict()})
    require_shape(call.grad, p.dst.shape, "grad", "[T, H]")
    if call.grad.type is not p.dst.type:
        raise InvalidArguments(f"grad has type {call.grad.type}; expected the result's, {p.dst.type}")
    for name, have, want in zip(MoeSaved._fields, call.saved, p.saved, strict=True):
        if have.shape != want.shape or have.type is not want.type:
            raise InvalidArguments(f"{name} is {have.type} {list(have.shape)}; expected {want.type} {list(want.shape)}")
    base = p.hidden, p.gate_up.data, p.down.data, p.expert_weights, p.gate_up_bias, p.down_bias
    inputs = MoeGradients(*base, *p.lora_factors)
    if len(call.needs) not in (len(base), len(inputs)):
        raise InvalidArguments(f"needs is {list(call.needs)}; expected a flag for each of {', '.join(inputs._fields)}")
    needed = (_gradient(spec) if spec and need else None for spec, need in zip(inputs, call.needs, strict=False))
    gradients = MoeGradients(*needed)
    for name in ("gate_up", "down"):
        if getattr(gradients, name) and getattr(call.forward, name).form:
            raise InvalidArguments(f"needs asks for the gradient of {name}, and a Packed has none")
    return MoeBackward(p, call.grad, gradients)


def _gradient(of: Spec) -> Spec:
    """Dense, and with K fastest for weights that lie so."""
    transposed = of.ndim == 3 and of.strides[1] < of.strides[2]
    return Spec.dense(of.shape, of.type, of.device, (0, 2, 1) if transposed else None)
