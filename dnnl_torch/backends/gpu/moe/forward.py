"""The layer as routing, two products over rows in expert order, and each token's sum."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from ....core.dispatch import Program
from ....core.errors import Reason
from ....core.request import Kernel
from ....core.spec import Spec
from ....core.types import F16, F32, S32
from ....formats.stored import Stored
from ....problems.factor import Factor
from ....problems.moe import Moe, MoeCall, MoeSaved
from .. import device
from ..gemm import choose
from ..gemm.product import Product, Tensors
from ..gemm.tiled import TILED


def row_buffer(p: Moe, width: int) -> Spec:
    return Spec.dense((p.expert_ids.numel, width), p.hidden.type, p.device)


def partial_buffer(p: Moe, width: int) -> Spec:
    """For rows that have yet to be weighted or summed. f16 could overflow there, though the result would not."""
    rows = row_buffer(p, width)
    return rows._replace(type=F32) if rows.type is F16 else rows


def routed(p: Moe, src: Spec, weights: Factor, dst: Spec) -> Product:
    ends = Spec.dense((p.sizes.groups,), S32, p.device)
    return Product(Factor(src), weights, ends, dst, tf32=p.tf32, routed=True, rounded_to=p.hidden.type)


def products(p: Moe) -> tuple[Product, Product]:
    active, saved = row_buffer(p, p.sizes.intermediate), p.saved.pre_activation if p.training else None
    first = routed(p, p.hidden, p.gate_up, active)
    second = routed(p, active, p.down, partial_buffer(p, p.sizes.hidden))
    return (
        dataclasses.replace(
            first, bias=p.gate_up_bias, dynamic=p.gate_up_dynamic, gather=p.sizes.top_k, gate=p.gate, saved=saved
        ),
        dataclasses.replace(second, bias=p.down_bias, dynamic=p.down_dynamic),
    )


def product_objections(p: Moe, *parts: Product) -> Iterator[str]:
    """The last kernel has no objections of its own, so some kernel serves a product if that one would."""
    if absent := list(device.objections(p.device, (p.expert_weights.type,))):
        yield from absent
        return
    yield from dict.fromkeys(reason for part in parts for reason in choose.objections(TILED, part))
    if p.gate_up_lora or p.down_lora:
        yield f"{Reason.ATTRIBUTE}: the weights have adapters"
    if not p.sizes.top_k:
        yield f"{Reason.SHAPE}: top k is 0"


def objections(p: Moe) -> Iterator[str]:
    return product_objections(p, *products(p))


def plan(p: Moe) -> Program:
    from . import rows

    first, second = products(p)
    sort, sorting_kernels = rows.plan_routing(p)
    multiply_gate_up, gate_up_kernels = choose.plan_step("gate_up", first)
    multiply_down, down_kernels = choose.plan_step("down", second)
    combine = rows.plan_combine(p)
    new_routing, new_active, new_outputs = (spec.allocator() for spec in (p.saved.routing, first.dst, second.dst))

    def run(dst: Tensor, call: MoeCall[Tensor], saved: MoeSaved[Tensor] | None) -> None:
        pre_activation, routing = saved or (None, new_routing())
        sort(routing, call.expert_ids)
        active = new_active()
        multiply_gate_up(Tensors(active, Stored(call.hidden), call.gate_up, routing, call.gate_up_bias, pre_activation))
        outputs = new_outputs()
        multiply_down(Tensors(outputs, Stored(active), call.down, routing, call.down_bias))
        combine(dst, outputs, call.expert_weights, routing)

    return Program(run, (*sorting_kernels, *gate_up_kernels, *down_kernels, Kernel("sum", "combine")))
