"""The layer's gradients: products over rows in expert order, and one pass through the gate."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from ....core.dispatch import Program, Run
from ....core.request import Kernel
from ....core.spec import Spec
from ....formats.stored import Stored
from ....problems.factor import Factor
from ....problems.moe import MoeBackward, MoeBackwardCall, MoeGradients
from ..gemm import choose
from ..gemm.product import Product, Tensors
from ..rounding import power_of_two
from .adapters import Thin, as_read, plan_factors, thin_product
from .buffers import partial_buffer, routed, row_buffer
from .forward import product_objections, thin_products


def _products(problem: MoeBackward) -> dict[str, Product]:
    """By the gradient that each makes, in the order in which they run."""
    p, wanted = problem.forward, problem.gradients
    hidden, intermediate = p.sizes.hidden, p.sizes.intermediate
    outer, active, pre = (row_buffer(p, width) for width in (hidden, intermediate, p.gate_up.data.shape[-1]))
    # A bias is the weights of one more input: 1, or for the down projection the row's routing weight.
    routing_weights = row_buffer(p, 1).mT
    ones = routing_weights._replace(strides=(0, 0))
    gate_up, down = as_read(p, p.gate_up_lora), as_read(p, p.down_lora)
    gate_up_thin, down_thin = (row_buffer(p, lora.rank if lora else 0) for lora in (gate_up, down))
    low_rank = {"active": down and down.a.mT, "hidden": gate_up and gate_up.a.mT}
    return {
        name: dataclasses.replace(routed(p, src, weights, dst), low_rank=low_rank.get(name))
        for name, src, weights, dst in (
            ("active", outer, p.down.mT, partial_buffer(p, intermediate)),
            ("down", active.mT, Factor(outer), wanted.down),
            ("down_bias", routing_weights, Factor(outer), _with_one_row(wanted.down_bias)),
            ("down_lora_a", active.mT, Factor(down_thin), wanted.down_lora_a),
            ("down_lora_b", down_thin.mT, Factor(outer), wanted.down_lora_b),
            ("gate_up", outer.mT, Factor(pre), wanted.gate_up),
            ("gate_up_bias", ones, Factor(pre), _with_one_row(wanted.gate_up_bias)),
            ("gate_up_lora_a", outer.mT, Factor(gate_up_thin), wanted.gate_up_lora_a),
            ("gate_up_lora_b", gate_up_thin.mT, Factor(pre), wanted.gate_up_lora_b),
            ("hidden", pre, p.gate_up.mT, wanted.hidden and partial_buffer(p, hidden)),
        )
        if dst
    }


def _thin_products(problem: MoeBackward) -> dict[str, Product | None]:
    """The gradients of each adapter's `x @ a`, and its thin rows again where B's gradient needs them."""
    p, wanted = problem.forward, problem.gradients
    gate_up, down = as_read(p, p.gate_up_lora), as_read(p, p.down_lora)
    outer, pre = (row_buffer(p, width) for width in (p.sizes.hidden, p.gate_up.data.shape[-1]))
    gate_up_again, down_again = thin_products(p)
    return {
        "down's thin": down and thin_product(p, outer, down.b.mT, down.scale),
        "down_lora": wanted.down_lora_b and down_again,
        "gate_up's thin": (wanted.hidden or wanted.gate_up_lora_a)
        and gate_up
        and thin_product(p, pre, gate_up.b.mT, gate_up.scale),
        "gate_up_lora": wanted.gate_up_lora_b and gate_up_again,
    }


def _with_one_row(bias: Spec | None) -> Spec | None:
    return bias and Spec.dense((bias.shape[0], 1, bias.shape[1]), bias.type, bias.device)


def objections(problem: MoeBackward) -> Iterator[str]:
    return product_objections(problem.forward, *_products(problem).values())


def _plan_gate(problem: MoeBackward) -> Run:
    from ....triton_kernels.moe.backward import between_products
    from ..gemm.arguments import gate_options
    from ..launch import constants
    from .rows import launch

    p, wanted = problem.forward, problem.gradients
    hidden, intermediate = p.sizes.hidden, p.sizes.intermediate
    width = power_of_two(intermediate & -intermediate, 256, 1024)
    return launch(
        between_products,
        p.expert_ids.numel,
        p,
        weight_strides=p.expert_weights.strides,
        d_weight_strides=wanted.expert_weights and wanted.expert_weights.strides,
        bias_strides=p.down_bias and p.down_bias.strides,
        intermediate=intermediate,
        hidden=hidden,
        GATE=constants(gate_options(p.gate, p.hidden.type)),
        WIDTH=width,
        num_warps=width // 256,
    )


def plan(problem: MoeBackward) -> Program:
    from . import rows

    p = problem.forward
    hidden, intermediate = p.sizes.hidden, p.sizes.intermediate
    steps = {name: choose.plan_step(name, product) for name, product in _products(problem).items()}
    multiply = {name: step.run for name, step in steps.items()}
    thin_steps = [Thin(name, product) for name, product in _thin_products(problem).items()]
    back_through_down_b, thin_down, back_through_gate_up_b, thin_gate_up = thin_steps
    gate_up_factors, down_factors = plan_factors(p, p.gate_up_lora), plan_factors(p, p.down_lora)
    needs_active = any(name in steps for name in ("down", "down_lora_a", "down_lora_b"))
    spread_gradient, spread_hidden = rows.plan_spread(p, problem.grad_dst), rows.plan_spread(p, p.hidden)
    through_gate, combine = _plan_gate(problem), rows.plan_combine(p)
    new_outer, new_active, new_d_pre, new_row_weights = (
        row_buffer(p, size).allocator() for size in (hidden, intermediate, p.gate_up.data.shape[-1], 1)
    )
    new_d_active, new_d_rows = (partial_buffer(p, size).allocator() for size in (intermediate, hidden))
    reuses_buffers = partial_buffer(p, 1) == row_buffer(p, 1)

    def run(d: MoeGradients[Tensor], given: MoeBackwardCall[Tensor]) -> None:
        call, (pre, routing) = given.forward, given.saved
        (gate_up_a, gate_up_b), (down_a, down_b) = gate_up_factors(call.gate_up_lora), down_factors(call.down_lora)

        def sum_over_rows(name: str, inputs: Tensor | None, gradients: Tensor | None) -> None:
            """The gradient of weights, if it is wanted."""
            if name in multiply and inputs is not None and gradients is not None:
                multiply[name](Tensors(getattr(d, name), Stored(inputs), Stored(gradients), routing))

        # `outer` holds the output gradient's rows, then the input's, and then if it can the input gradient's.
        outer, d_active, d_pre = new_outer(), new_d_active(), new_d_pre()
        active = None if not needs_active else d_active if reuses_buffers else new_active()
        row_weights = None if d.down_bias is None else new_row_weights()
        spread_gradient(outer, given.grad, routing)
        d_thin = back_through_down_b(outer, down_b, routing)
        multiply["active"](Tensors(d_active, Stored(outer), call.down, routing, thin=d_thin, factor=down_a))
        bias = None if d.expert_weights is None else call.down_bias
        through_gate(
            d_pre, active, d.expert_weights, row_weights, d_active, pre, call.expert_weights, routing, outer, bias
        )
        sum_over_rows("down", active, outer)
        sum_over_rows("down_bias", row_weights, outer)
        sum_over_rows("down_lora_a", active, d_thin)
        sum_over_rows("down_lora_b", thin_down(active, down_a, routing), outer)

        d_thin = back_through_gate_up_b(d_pre, gate_up_b, routing)
        if d.gate_up is not None or d.gate_up_lora_a is not None:
            spread_hidden(outer, call.hidden, routing)
        sum_over_rows("gate_up", outer, d_pre)
        if d.gate_up_bias is not None:
            sum_over_rows("gate_up_bias", pre.new_ones(1), d_pre)
        sum_over_rows("gate_up_lora_a", outer, d_thin)
        sum_over_rows("gate_up_lora_b", thin_gate_up(call.hidden, gate_up_a, routing), d_pre)
        if d.hidden is not None:
            d_rows = outer if reuses_buffers else new_d_rows()
            multiply["hidden"](Tensors(d_rows, Stored(d_pre), call.gate_up, routing, thin=d_thin, factor=gate_up_a))
            combine(d.hidden, d_rows, None, routing)

    first, *others = (kernel for step in steps.values() for kernel in step.kernels)
    thin_kernels = (kernel for step in thin_steps for kernel in step.kernels)
    return Program(run, (first, Kernel("gate", "between_products"), *others, *thin_kernels))
