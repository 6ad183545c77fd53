"""The layer as routing, two products over rows in expert order, and each token's sum."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from ....core.dispatch import Program
from ....core.errors import Reason, Unimplemented
from ....core.request import Kernel
from ....core.types import E4M3
from ....formats.format import Dynamic
from ....formats.stored import Stored
from ....problems.moe import Moe, MoeCall, MoeSaved
from .. import device
from ..gemm import choose, dynamic
from ..gemm.hopper import GLUON, QUANTIZED_BLOCK
from ..gemm.product import Product, Tensors, ordered_buffer
from ..gemm.quantized import QUANTIZED, needs_only_order
from ..gemm.tiled import TILED
from .adapters import Thin, as_read, plan_factors, thin_product
from .buffers import partial_buffer, routed, row_buffer


def products(p: Moe) -> tuple[Product, Product]:
    active, saved = row_buffer(p, p.sizes.intermediate), p.saved.pre_activation if p.training else None
    first = routed(p, p.hidden, p.gate_up, active)
    second = routed(p, active, p.down, partial_buffer(p, p.sizes.hidden))
    gate_up_lora, down_lora = as_read(p, p.gate_up_lora), as_read(p, p.down_lora)
    first = dataclasses.replace(first, gather=p.sizes.top_k, gate=p.gate, saved=saved)
    return (
        dataclasses.replace(
            first, bias=p.gate_up_bias, dynamic=p.gate_up_dynamic, low_rank=gate_up_lora and gate_up_lora.b
        ),
        dataclasses.replace(second, bias=p.down_bias, dynamic=p.down_dynamic, low_rank=down_lora and down_lora.b),
    )


def thin_products(p: Moe) -> tuple[Product | None, Product | None]:
    """Those that come before each of `products`."""
    gate_up, down = as_read(p, p.gate_up_lora), as_read(p, p.down_lora)
    return (
        gate_up and thin_product(p, p.hidden, gate_up.a, gate_up.scale, gather=p.sizes.top_k),
        down and thin_product(p, row_buffer(p, p.sizes.intermediate), down.a, down.scale),
    )


def product_objections(p: Moe, *parts: Product) -> Iterator[str]:
    """The last kernel has no objections of its own."""
    if absent := list(device.objections(p.device, (p.expert_weights.type,))):
        yield from absent
        return
    yield from dict.fromkeys(reason for part in parts for reason in choose.objections(TILED, part))
    if not p.sizes.top_k:
        yield f"{Reason.SHAPE}: top k is 0"


def objections(p: Moe) -> Iterator[str]:
    return product_objections(p, *products(p))


def _in_order(first: Product, second: Product) -> tuple[Product, Product] | None:
    pair = dataclasses.replace(first, ordered_dst=True), dataclasses.replace(second, ordered_src=True)
    return pair if needs_only_order(second) and all(choose.takes(QUANTIZED, one) for one in pair) else None


def _quantized(first: Product, second: Product) -> tuple[Product, Product] | None:
    rest = dynamic.quantized(second) if second.dynamic == Dynamic(E4M3, QUANTIZED_BLOCK) else None
    if not (rest and rest.src.scales):
        return None
    pair = dataclasses.replace(first, dst=rest.src.data, dst_scales=rest.src.scales.mT), rest
    return pair if all(choose.takes(GLUON, one) for one in (first, second, *pair)) else None


def plan(p: Moe) -> Program:
    """Where it can, the first product writes its rows as the second reads them: in its order, or quantized."""
    first, second = products(p)
    has_one_reader = not (p.training or p.down_lora)
    if not (fitted := has_one_reader and (_in_order(first, second) or _quantized(first, second))):
        return _plan(p, first, second)
    best, kernels = _plan(p, *fitted)

    def run(dst: Tensor, call: MoeCall[Tensor], saved: None) -> None:
        nonlocal best
        try:
            best(dst, call, saved)
        except Unimplemented:  # Gluon has failed to compile, and no other kernel hands rows over so.
            best = _plan(p, first, second).run
            best(dst, call, saved)

    return Program(run, kernels)


def _plan(p: Moe, first: Product, second: Product) -> Program:
    from . import rows

    sort, sorting_kernels = rows.plan_routing(p)
    multiply_gate_up, gate_up_kernels = choose.plan_step("gate_up", first)
    multiply_down, down_kernels = choose.plan_step("down", second)
    thin_gate_up, thin_down = map(Thin, ("gate_up_lora", "down_lora"), thin_products(p))
    gate_up_factors, down_factors = plan_factors(p, p.gate_up_lora), plan_factors(p, p.down_lora)
    combine = rows.plan_combine(p)
    buffers = p.saved.routing, ordered_buffer(first.dst) if first.ordered_dst else first.dst, second.dst
    new_routing, new_active, new_outputs = (spec.allocator() for spec in buffers)
    new_scales = first.dst_scales.allocator() if first.dst_scales else lambda: None

    def run(dst: Tensor, call: MoeCall[Tensor], saved: MoeSaved[Tensor] | None) -> None:
        pre_activation, routing = saved or (None, new_routing())
        (gate_up_a, gate_up_b), (down_a, down_b) = gate_up_factors(call.gate_up_lora), down_factors(call.down_lora)
        sort(routing, call.expert_ids)
        active, scales, thin = new_active(), new_scales(), thin_gate_up(call.hidden, gate_up_a, routing)
        operands = Stored(call.hidden), call.gate_up, routing, call.gate_up_bias, pre_activation
        multiply_gate_up(Tensors(active, *operands, thin=thin, factor=gate_up_b, dst_scales=scales))
        outputs, thin = new_outputs(), thin_down(active, down_a, routing)
        src = Stored(active, scales)
        multiply_down(Tensors(outputs, src, call.down, routing, call.down_bias, thin=thin, factor=down_b))
        combine(dst, outputs, call.expert_weights, routing)

    kernels = *sorting_kernels, *thin_gate_up.kernels, *gate_up_kernels, *thin_down.kernels, *down_kernels
    return Program(run, (*kernels, Kernel("sum", "combine")))
