"""The layer's gradients: up to six products over rows in expert order, and one pass through the gate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ....core.dispatch import Run
from ....core.spec import Spec
from ....problems.products import Factor, MoeBackward
from .. import gemm
from ..gemm.product import Product, Tensors
from ..gemm.tiled import power_of_two
from .forward import product_objections, routed, row_buffer


def _products(problem: MoeBackward) -> dict[str, Product]:
    """By the gradient that each makes."""
    p, wanted = problem.forward, problem.gradients
    _, _, _, hidden, intermediate = p.sizes
    outer, active, pre = (row_buffer(p, width) for width in (hidden, intermediate, p.gate_up.data.shape[-1]))
    # A bias is the weights of one more input: 1, or for the down projection the row's routing weight.
    shares = row_buffer(p, 1).mT
    ones = shares._replace(strides=(0, 0))
    return {
        name: routed(p, src, weights, dst)
        for name, src, weights, dst in (
            ("active", outer, p.down.mT, active),
            ("hidden", pre, p.gate_up.mT, wanted.hidden and outer),
            ("gate_up", outer.mT, Factor(pre), wanted.gate_up),
            ("down", active.mT, Factor(outer), wanted.down),
            ("gate_up_bias", ones, Factor(pre), _with_one_row(wanted.gate_up_bias)),
            ("down_bias", shares, Factor(outer), _with_one_row(wanted.down_bias)),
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
    _, _, _, hidden, intermediate = p.sizes
    width = power_of_two(intermediate & -intermediate, 256, 1024)
    return launch(
        between_products,
        p.expert_ids.numel,
        p,
        share_strides=p.expert_weights.strides,
        d_share_strides=wanted.expert_weights and wanted.expert_weights.strides,
        bias_strides=p.down_bias and p.down_bias.strides,
        intermediate=intermediate,
        hidden=hidden,
        GATE=constants(gate_options(p.gate, p.hidden.type)),
        WEIGHTED=wanted.down is not None,
        WIDTH=width,
        num_warps=width // 256,
    )


def plan(problem: MoeBackward) -> Run:
    from . import rows

    p = problem.forward
    _, _, _, width, intermediate = p.sizes
    plans = {name: gemm.plan(product) for name, product in _products(problem).items()}
    spread_gradient, spread_hidden = rows.plan_spread(p, problem.grad_dst), rows.plan_spread(p, p.hidden)
    through_gate, combine = _plan_gate(problem), rows.plan_combine(p)
    new_outer, new_active, new_pre, new_shares = (
        row_buffer(p, size).allocator() for size in (width, intermediate, p.gate_up.data.shape[-1], 1)
    )

    def run(
        gradients: Sequence[Tensor | None],
        grad_dst: Tensor,
        saved: tuple[Tensor, Tensor],
        hidden: Tensor,
        gate_up: Any,
        down: Any,
        expert_weights: Tensor,
        down_bias: Tensor | None,
    ) -> None:
        d_hidden, d_gate_up, d_down, d_shares, d_gate_up_bias, d_down_bias = gradients
        pre, routing = saved

        def multiply(name: str, dst: Tensor, src: Tensor, weights: Any) -> None:
            plans[name](Tensors(dst, (src, None, None), weights, routing))

        # One buffer holds the output gradient's rows, then the input's, then the input gradient's.
        outer, active, d_pre = new_outer(), new_active(), new_pre()
        shares = None if d_down_bias is None else new_shares()
        spread_gradient(outer, grad_dst, routing)
        multiply("active", active, outer, down)
        bias = None if d_shares is None else down_bias
        through_gate(d_pre, active, d_shares, shares, pre, expert_weights, routing, outer, bias)
        if d_down is not None:
            multiply("down", d_down, active, (outer, None, None))
        if d_down_bias is not None and shares is not None:
            multiply("down_bias", d_down_bias, shares, (outer, None, None))
        if d_gate_up is not None:
            spread_hidden(outer, hidden, routing)
            multiply("gate_up", d_gate_up, outer, (d_pre, None, None))
        if d_gate_up_bias is not None:
            multiply(
                "gate_up_bias", d_gate_up_bias, torch.ones(1, dtype=pre.dtype, device=pre.device), (d_pre, None, None)
            )
        if d_hidden is not None:
            multiply("hidden", outer, d_pre, gate_up)
            combine(d_hidden, outer, None, routing)

    return run
