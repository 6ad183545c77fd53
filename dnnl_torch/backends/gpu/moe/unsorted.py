"""The layer for very few tokens, in two launches: each slot reads its own expert, and nothing is sorted."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from ....core.dispatch import Program
from ....core.errors import Reason
from ....core.request import Kernel
from ....formats.stored import Stored
from ....problems.moe import Moe, MoeCall
from ..gemm import vector
from ..gemm.arithmetic import variant
from ..gemm.product import Tensors
from . import forward


def objections(p: Moe) -> Iterator[str]:
    if shared := list(forward.objections(p)):
        yield from shared
        return
    yield from dict.fromkeys(reason for product in forward.products(p) for reason in vector.objections(product))
    if p.training or p.gate_up_dynamic or p.down_dynamic:
        yield f"{Reason.ATTRIBUTE}: a backward pass will need the routing, or activations are quantized"
    if not (p.dst.numel and p.down.data.numel) or p.sizes.top_k > vector.MOST_ROWS:
        yield f"{Reason.SHAPE}: a size is 0, or top k is over {vector.MOST_ROWS}"


def plan(p: Moe) -> Program:
    from ....triton_kernels.gemm.vector import by_slot, by_token

    tokens, top_k = p.expert_ids.shape
    first, second = forward.products(p)
    first, second = dataclasses.replace(first, gather=0), dataclasses.replace(second, dst=p.dst)
    shared = {"id_strides": p.expert_ids.strides, "TOP_K": top_k}
    first_tile, second_tile = vector.tile(first), vector.summing_tile(second, top_k)
    up = vector.bind(by_slot, tokens * top_k, first, first_tile, **shared)
    down_and_sum = vector.bind(by_token, tokens, second, second_tile, weight_strides=p.expert_weights.strides, **shared)
    new_active = first.dst.allocator()

    def run(dst: Tensor, call: MoeCall[Tensor], saved: None) -> None:
        active = new_active()
        up(Tensors(active, Stored(call.hidden), call.gate_up, call.expert_ids, call.gate_up_bias))
        down_and_sum(Tensors(dst, Stored(active), call.down, call.expert_ids, call.down_bias), call.expert_weights)

    steps = {"gate_up": (first, first_tile), "down and sum": (second, second_tile)}
    return Program(run, tuple(Kernel(step, vector.VECTOR.name, variant(*each, False)) for step, each in steps.items()))
