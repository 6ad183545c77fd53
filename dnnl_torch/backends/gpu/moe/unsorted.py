"""The layer for very few tokens, in two launches: each slot reads its own expert, and nothing is sorted."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ....core.dispatch import Run
from ....core.errors import Reason
from ....problems.products import Moe
from ..gemm import vector
from ..gemm.product import Tensors
from . import forward


def objections(p: Moe) -> Iterator[str]:
    if shared := list(forward.objections(p)):
        yield from shared
        return
    yield from dict.fromkeys(reason for product in forward.products(p) for reason in vector.objections(product))
    if p.training or p.dynamic:
        yield f"{Reason.ATTRIBUTE}: a backward pass will need the routing, or activations are quantized"
    if not (p.dst.numel and p.down.data.numel) or p.sizes[2] > vector.MOST_ROWS:
        yield f"{Reason.SHAPE}: a size is 0, or top k is over {vector.MOST_ROWS}"


def plan(p: Moe) -> Run:
    from ....triton_kernels.gemm.vector import by_slot, by_token

    _, tokens, top_k, _, _ = p.sizes
    first, second = forward.products(p)
    first, second = dataclasses.replace(first, gather=0), dataclasses.replace(second, dst=p.dst)
    shared = {"id_strides": p.expert_ids.strides, "TOP_K": top_k}
    up = vector.bind(by_slot, tokens * top_k, first, vector.tile(first), **shared)
    tile = vector.summing_tile(second, top_k)
    down_and_sum = vector.bind(by_token, tokens, second, tile, share_strides=p.expert_weights.strides, **shared)
    new_active = first.dst.allocator()

    def run(
        dst: Tensor,
        saved: None,
        hidden: Tensor,
        gate_up: Any,
        down: Any,
        expert_ids: Tensor,
        expert_weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
    ) -> None:
        active = new_active()
        up(Tensors(active, (hidden, None, None), gate_up, expert_ids, gate_up_bias))
        down_and_sum(Tensors(dst, (active, None, None), down, expert_ids, down_bias), expert_weights)

    return run
