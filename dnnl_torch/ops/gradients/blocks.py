"""The gradient of a table that has one entry for a block of its data."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ...formats.stored import blocked_dims
from ..reduction import sum_to


def sum_over_blocks(terms: Tensor, table: Tensor, block: Sequence[int] | None) -> Tensor:
    """For each entry of `table`, which is 0-D or has their rank, the sum of the terms that share it."""
    counts = list(table.shape) or [1] * terms.ndim
    for dim, size in reversed(blocked_dims(counts, terms.shape, block)):
        padding = (0, 0) * (terms.ndim - 1 - dim) + (0, counts[dim] * size - terms.shape[dim])
        terms = F.pad(terms, padding).unflatten(dim, (counts[dim], size))
        counts.insert(dim + 1, 1)
    return sum_to(terms, counts, table.dtype).reshape(table.shape)
