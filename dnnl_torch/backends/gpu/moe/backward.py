"""The layer's gradients: up to six products over rows in expert order, and one pass through the gate."""

from __future__ import annotations

from collections.abc import Iterator

import torch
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
from .forward import partial_buffer, product_objections, routed, row_buffer


def _products(problem: MoeBackward) -> dict[str, Product]:
    """By the gradient that each makes, in the order in which they run."""
    p, wanted = problem.forward, problem.gradients
    hidden, intermediate = p.sizes.hidden, p.sizes.intermediate
    outer, active, pre = (row_buffer(p, width) for width in (hidden, intermediate, p.gate_up.data.shape[-1]))
    # A bias is the weights of one more input: 1, or for the down projection the row's routing weight.
    routing_weights = row_buffer(p, 1).mT
    ones = routing_weights._replace(strides=(0, 0))
    return {
        name: routed(p, src, weights, dst)
        for name, src, weights, dst in (
            ("active", outer, p.down.mT, partial_buffer(p, intermediate)),
            ("down", active.mT, Factor(outer), wanted.down),
            ("down_bias", routing_weights, Factor(outer), _with_one_row(wanted.down_bias)),
            ("gate_up", outer.mT, Factor(pre), wanted.gate_up),
            ("gate_up_bias", ones, Factor(pre), _with_one_row(wanted.gate_up_bias)),
            ("hidden", pre, p.gate_up.mT, wanted.hidden and partial_buffer(p, hidden)),
        )
        if dst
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
    spread_gradient, spread_hidden = rows.plan_spread(p, problem.grad_dst), rows.plan_spread(p, p.hidden)
    through_gate, combine = _plan_gate(problem), rows.plan_combine(p)
    new_outer, new_active, new_d_pre, new_row_weights = (
        row_buffer(p, size).allocator() for size in (hidden, intermediate, p.gate_up.data.shape[-1], 1)
    )
    new_d_active, new_d_rows = (partial_buffer(p, size).allocator() for size in (intermediate, hidden))
    reuses_buffers = partial_buffer(p, 1) == row_buffer(p, 1)

    def run(d: MoeGradients[Tensor], given: MoeBackwardCall[Tensor]) -> None:
        call, (pre, routing) = given.forward, given.saved
        # `outer` holds the output gradient's rows, then the input's, and then if it can the input gradient's.
        outer, d_active, d_pre = new_outer(), new_d_active(), new_d_pre()
        outer_rows, d_pre_rows = Stored(outer), Stored(d_pre)
        active = None if d.down is None else d_active if reuses_buffers else new_active()
        row_weights = None if d.down_bias is None else new_row_weights()
        spread_gradient(outer, given.grad, routing)
        multiply["active"](Tensors(d_active, outer_rows, call.down, routing))
        bias = None if d.expert_weights is None else call.down_bias
        through_gate(
            d_pre, active, d.expert_weights, row_weights, d_active, pre, call.expert_weights, routing, outer, bias
        )
        if d.down is not None and active is not None:
            multiply["down"](Tensors(d.down, Stored(active), outer_rows, routing))
        if d.down_bias is not None and row_weights is not None:
            multiply["down_bias"](Tensors(d.down_bias, Stored(row_weights), outer_rows, routing))
        if d.gate_up is not None:
            spread_hidden(outer, call.hidden, routing)
            multiply["gate_up"](Tensors(d.gate_up, outer_rows, d_pre_rows, routing))
        if d.gate_up_bias is not None:
            one = torch.ones(1, dtype=pre.dtype, device=pre.device)
            multiply["gate_up_bias"](Tensors(d.gate_up_bias, Stored(one), d_pre_rows, routing))
        if d.hidden is not None:
            d_rows = outer if reuses_buffers else new_d_rows()
            multiply["hidden"](Tensors(d_rows, d_pre_rows, call.gate_up, routing))
            combine(d.hidden, d_rows, None, routing)

    first, *others = (kernel for step in steps.values() for kernel in step.kernels)
    return Program(run, (first, Kernel("gate", "between_products"), *others))
