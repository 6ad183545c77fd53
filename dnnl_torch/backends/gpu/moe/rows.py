"""Plans for the routing, and for moving between tokens and their rows. Importing this imports Triton."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....core import faults
from ....core.spec import Spec
from ....core.types import S32
from ....problems.products import Moe
from ....triton_kernels.moe import route, rows
from ..device import gpu_for
from ..gemm.tiled import power_of_two
from ..launch import Launch

MOST_COMPARED = 2048
"""Up to this many slots, comparing all pairs is quicker than a second launch."""
_PROBES, _KEYS = 8, 256
_CHUNK, _MOST_BLOCKS = 256, 128


def launch(kernel: Any, blocks: int, p: Moe, **bound: Any) -> Launch:
    """With the arguments that all of moe's small kernels take."""
    groups, tokens, top_k, _, _ = p.sizes
    shared = {"count": tokens * top_k, "groups": groups, "TOP_K": max(top_k, 1), **gpu_for(p.device).overlap_arguments}
    return Launch(kernel, (blocks,), p.device, **shared, **bound)


def plan_routing(p: Moe) -> Callable[[Tensor, Tensor], None]:
    """It takes the routing to fill, and the ids."""
    groups, count = p.sizes[0], p.expert_ids.numel
    strides, mailbox = p.expert_ids.strides, faults.mailbox()
    if count <= MOST_COMPARED:
        blocks = math.ceil((count + groups) / _PROBES)
        return launch(route.by_comparison, blocks, p, strides=strides, mailbox=mailbox, PROBES=_PROBES, KEYS=_KEYS)
    share = math.ceil(count / (_MOST_BLOCKS * _CHUNK)) * _CHUNK
    blocks, bound = math.ceil(count / share), {"strides": strides, "share": share, "CHUNK": _CHUNK, "num_warps": 8}
    count_and_rank = launch(route.count_and_rank, blocks, p, mailbox=mailbox, **bound)
    place = launch(route.place, blocks, p, BLOCKS=_MOST_BLOCKS, **bound)
    new_table = Spec.dense((2 * _MOST_BLOCKS, groups + 1), S32, p.device).allocator()

    def run(routing: Tensor, ids: Tensor) -> None:
        table = new_table()
        count_and_rank(routing, table, ids)
        place(routing, table, ids)

    return run


def _by_token(kernel: Any, p: Moe, **bound: Any) -> Launch:
    _, tokens, top_k, hidden, _ = p.sizes
    width = power_of_two(hidden, 256, 1024)
    blocks = tokens * math.ceil(hidden / width)
    tile = {"CHOICES": power_of_two(top_k, 1, 8), "WIDTH": width, "num_warps": width // 256}
    return launch(kernel, blocks, p, width=hidden, **tile, **bound)


def plan_combine(p: Moe) -> Launch:
    """It takes the tokens to fill, the rows, the routing weights or None, and the routing."""
    return _by_token(rows.combine, p, share_strides=p.expert_weights.strides)


def plan_spread(p: Moe, tokens: Spec) -> Launch:
    """It takes the rows to fill, the tokens, and the routing."""
    return _by_token(rows.spread, p, strides=tokens.strides)
