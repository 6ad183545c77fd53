"""Plans for the routing, and for moving between tokens and their rows. Importing this imports Triton."""

from __future__ import annotations

import math

from torch import Tensor
from triton import JITFunction

from ....core import faults
from ....core.dispatch import Program
from ....core.request import Kernel
from ....core.spec import Spec
from ....core.types import S32
from ....problems.moe import Moe
from ....triton_kernels.moe import route, rows
from ..device import gpu_for
from ..launch import Launch
from ..rounding import power_of_two

MOST_COMPARED = 2048
"""Up to this many slots, comparing all pairs is quicker than a second launch."""
_PROBES, _KEYS = 8, 256
_CHUNK, _MOST_BLOCKS = 256, 128


def launch(kernel: JITFunction, blocks: int, p: Moe, **bound: object) -> Launch:
    """With the arguments that all of moe's small kernels take."""
    shared = {
        "count": p.expert_ids.numel,
        "groups": p.sizes.groups,
        "TOP_K": max(p.sizes.top_k, 1),
        **gpu_for(p.device).launch_arguments,
    }
    return Launch(kernel, (blocks,), p.device, **shared, **bound)


def plan_routing(p: Moe) -> Program:
    """It takes the routing to fill, and the ids."""
    groups, count = p.sizes.groups, p.expert_ids.numel
    strides, mailbox = p.expert_ids.strides, faults.mailbox()
    if count <= MOST_COMPARED:
        blocks = math.ceil((count + groups) / _PROBES)
        compare = launch(route.by_comparison, blocks, p, strides=strides, mailbox=mailbox, PROBES=_PROBES, KEYS=_KEYS)
        return Program(compare, (Kernel("routing", "by_comparison"),))
    per_block = math.ceil(count / (_MOST_BLOCKS * _CHUNK)) * _CHUNK
    blocks, bound = (
        math.ceil(count / per_block),
        {"strides": strides, "per_block": per_block, "CHUNK": _CHUNK, "num_warps": 8},
    )
    count_and_rank = launch(route.count_and_rank, blocks, p, mailbox=mailbox, **bound)
    place = launch(route.place, blocks, p, BLOCKS=_MOST_BLOCKS, **bound)
    new_table = Spec.dense((2 * _MOST_BLOCKS, groups + 1), S32, p.device).allocator()

    def run(routing: Tensor, ids: Tensor) -> None:
        table = new_table()
        count_and_rank(routing, table, ids)
        place(routing, table, ids)

    return Program(run, (Kernel("routing", "count_and_rank"), Kernel("routing", "place")))


def _by_token(kernel: JITFunction, p: Moe, **bound: object) -> Launch:
    _, tokens, top_k, hidden, _ = p.sizes
    width = power_of_two(hidden, 256, 1024)
    blocks = tokens * math.ceil(hidden / width)
    tile = {"CHOICES": power_of_two(top_k, 1, 8), "WIDTH": width, "num_warps": width // 256}
    return launch(kernel, blocks, p, width=hidden, **tile, **bound)


def plan_combine(p: Moe) -> Launch:
    """It takes the tokens to fill, the rows, the routing weights or None, and the routing."""
    return _by_token(rows.combine, p, weight_strides=p.expert_weights.strides)


def plan_spread(p: Moe, tokens: Spec) -> Launch:
    """It takes the rows to fill, the tokens, and the routing."""
    return _by_token(rows.spread, p, strides=tokens.strides)
