"""Ways to make an experts module compute only the slots whose expert is on this rank.

In `ids`, the other slots hold `count`, which is one past the rank's last expert. Few modules skip such an id: some
clamp it to a real expert, and some fail.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]
Masking = Callable[[Forward, int, Tensor, Tensor, Tensor], Tensor]


def by_id(forward: Forward, count: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """For a module that takes `count` to mean "no expert"."""
    return forward(hidden, ids, weights)


def by_weight(forward: Forward, count: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The other slots repeat one of the token's own experts, with a routing weight of zero. Shapes stay as they are."""
    local = ids < count
    return forward(hidden, ids.where(local, ids.amin(1, keepdim=True)), weights.where(local, 0))


def by_row(forward: Forward, count: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Each of this rank's slots goes in as a token with one expert, so the module never sees the others."""
    slots = (ids < count).nonzero(as_tuple=True)
    # Indexing a slot rather than a token keeps both passes free of repeated indices, and so repeatable.
    rows = forward(hidden[:, None].expand(-1, ids.shape[1], -1)[slots], ids[slots][:, None], weights[slots][:, None])
    return rows.new_zeros(*ids.shape, rows.shape[1]).index_put(slots, rows).sum(1, dtype=rows.dtype)


def run(masking: Masking, forward: Forward, count: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The partial sums for the tokens that this rank received.

    Given none, a module may fail, or return zeros with no autograd graph, and the rank would then miss the backward
    collectives. So it gets one token whose result is dropped, which also gives its parameters gradients of zero.
    """
    if len(hidden):
        return masking(forward, count, hidden, ids, weights)
    hidden, weights = (torch.cat((empty, empty.new_ones(1, empty.shape[1]))) for empty in (hidden, weights))
    return masking(forward, count, hidden, ids.new_zeros(weights.shape), weights)[:0]
