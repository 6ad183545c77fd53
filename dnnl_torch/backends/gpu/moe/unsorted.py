"""The layer for very few tokens, in two launches and one for each adapter. Each slot reads its own expert."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from torch import Tensor

from ....core.dispatch import Program
from ....core.errors import Reason
from ....core.request import Kernel
from ....core.spec import Spec
from ....formats.stored import Stored
from ....problems.lora import Adapter
from ....problems.moe import Moe, MoeCall
from ..gemm import vector
from ..gemm.product import Tensors
from ..gemm.stages import Staged, staged
from . import forward
from .adapters import thin_product


def _products(p: Moe) -> tuple[Staged, Staged]:
    first, second = (dataclasses.replace(product, ids=p.expert_ids) for product in forward.products(p))
    return (
        staged(dataclasses.replace(first, low_rank=p.gate_up_lora and p.gate_up_lora.b)),
        staged(dataclasses.replace(second, low_rank=p.down_lora and p.down_lora.b)),
    )


def objections(p: Moe) -> Iterator[str]:
    if shared := list(forward.objections(p)):
        yield from shared
        return
    yield from dict.fromkeys(reason for product in _products(p) for reason in vector.objections(product.launched))
    if p.training:
        yield f"{Reason.ATTRIBUTE}: a backward pass will need the routing"
    if not (p.dst.numel and p.down.data.numel) or p.sizes.top_k > vector.MOST_ROWS:
        yield f"{Reason.SHAPE}: a size is 0, or top k is over {vector.MOST_ROWS}"


def _plan_thin(p: Moe, adapter: Adapter | None, src: Spec, slots_of_a_row: int) -> Callable[..., Tensor | None]:
    """It takes src, A and the ids. So few experts are read that their factors are taken as they lie."""
    from ....triton_kernels.gemm.vector import by_slot

    if adapter is None:
        return lambda src, a, ids: None
    product = thin_product(p, src, adapter.a, adapter.scale)
    shared = {"id_strides": p.expert_ids.strides, "TOP_K": p.sizes.top_k, "SLOTS_OF_A_ROW": slots_of_a_row}
    multiply = vector.bind(by_slot, p.expert_ids.numel, product, vector.thin_tile(product), **shared)
    new_thin = product.dst.allocator()

    def run(src: Tensor, a: Tensor, ids: Tensor) -> Tensor:
        multiply(Tensors(thin := new_thin(), Stored(src), Stored(a), ids))
        return thin

    return run


def plan(p: Moe) -> Program:
    from ....triton_kernels.gemm.vector import by_slot, by_token

    (tokens, top_k), (gate_up, down) = p.expert_ids.shape, _products(p)
    first, second = dataclasses.replace(gate_up.launched, gather=0), dataclasses.replace(down.launched, dst=p.dst)
    shared = {"id_strides": p.expert_ids.strides, "TOP_K": top_k}
    first_tile, second_tile = vector.tile(first), vector.summing_tile(second, top_k)
    sharing = gate_up.launched.gather or 1
    up = gate_up.around(vector.bind(by_slot, tokens * top_k, first, first_tile, SLOTS_OF_A_ROW=sharing, **shared))
    down_and_sum = down.around(
        vector.bind(by_token, tokens, second, second_tile, weight_strides=p.expert_weights.strides, **shared)
    )
    thin_up, thin_down = _plan_thin(p, p.gate_up_lora, p.hidden, top_k), _plan_thin(p, p.down_lora, first.dst, 1)
    new_active = first.dst.allocator()

    def run(dst: Tensor, call: MoeCall[Tensor], saved: None) -> None:
        active, ids, (a, b, _) = new_active(), call.expert_ids, call.gate_up_lora
        thin = thin_up(call.hidden, a, ids)
        up(Tensors(active, Stored(call.hidden), call.gate_up, ids, call.gate_up_bias, None, (), thin, b))
        a, b, _ = call.down_lora
        thin = thin_down(active, a, ids)
        down_and_sum(
            Tensors(dst, Stored(active), call.down, ids, call.down_bias, None, (), thin, b, call.expert_weights)
        )

    adapted = (Kernel(name, vector.VECTOR.name) for name in ("gate_up_lora", "down_lora") if getattr(p, name))
    return Program(
        run,
        (
            *adapted,
            *(kernel._replace(step="gate_up's src") for kernel in gate_up.kernels),
            Kernel("gate_up", vector.VECTOR.name, vector.variant(first, first_tile)),
            *(kernel._replace(step="down's src") for kernel in down.kernels),
            Kernel("down and sum", vector.VECTOR.name, vector.variant(second, second_tile)),
        ),
    )
