"""The layer as routing, two products over rows in expert order, and each token's sum."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ....core.dispatch import Run
from ....core.errors import Reason
from ....core.spec import Spec
from ....core.types import S32
from ....problems.moe import saved_specs
from ....problems.products import Factor, Moe
from .. import device, gemm
from ..gemm.product import Product, Tensors


def row_buffer(p: Moe, width: int) -> Spec:
    return Spec.dense((p.expert_ids.numel, width), p.hidden.type, p.device)


def routed(p: Moe, src: Spec, weights: Factor, dst: Spec, **options: Any) -> Product:
    ends = Spec.dense((p.sizes[0],), S32, p.device)
    return Product(Factor(src), weights, ends, dst, tf32=p.tf32, routed=True, **options)


def products(p: Moe) -> tuple[Product, Product]:
    _, _, top_k, hidden, intermediate = p.sizes
    active, saved = row_buffer(p, intermediate), saved_specs(p)[0] if p.training else None
    fused = {"gather": top_k, "gate": p.gate, "saved": saved}
    return (
        routed(p, p.hidden, p.gate_up, active, bias=p.gate_up_bias, dynamic=p.dynamic, **fused),
        routed(p, active, p.down, row_buffer(p, hidden), bias=p.down_bias, dynamic=p.dynamic),
    )


def product_objections(p: Moe, *parts: Product) -> Iterator[str]:
    if absent := list(device.objections(p.device, (p.expert_weights.type,))):
        yield from absent
        return
    yield from dict.fromkeys(reason for part in parts for reason in gemm.objections(gemm.TILED, part))
    if not p.sizes[2]:
        yield f"{Reason.SHAPE}: top k is 0"


def objections(p: Moe) -> Iterator[str]:
    return product_objections(p, *products(p))


def plan(p: Moe) -> Run:
    from . import rows

    first, second = products(p)
    route, combine = rows.plan_routing(p), rows.plan_combine(p)
    up, down_product = gemm.plan(first), gemm.plan(second)
    new_routing, new_active, new_outputs = (spec.allocator() for spec in (saved_specs(p)[1], first.dst, second.dst))

    def run(
        dst: Tensor,
        saved: tuple[Tensor, Tensor] | None,
        hidden: Tensor,
        gate_up: Any,
        down: Any,
        expert_ids: Tensor,
        expert_weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
    ) -> None:
        pre_activation, routing = saved or (None, new_routing())
        route(routing, expert_ids)
        active = new_active()
        up(Tensors(active, (hidden, None, None), gate_up, routing, gate_up_bias, pre_activation))
        outputs = new_outputs()
        down_product(Tensors(outputs, (active, None, None), down, routing, down_bias))
        combine(dst, outputs, expert_weights, routing)

    return run
