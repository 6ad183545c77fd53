"""Buffers with a row for each slot, in expert order, and products over them."""

from __future__ import annotations

from ....core.spec import Spec
from ....core.types import F16, F32, S32
from ....problems.factor import Factor
from ....problems.moe import Moe
from ..gemm.product import Product


def row_buffer(p: Moe, width: int) -> Spec:
    return Spec.dense((p.expert_ids.numel, width), p.hidden.type, p.device)


def partial_buffer(p: Moe, width: int) -> Spec:
    """For rows that have yet to be weighted or summed. f16 could overflow there, though the result would not."""
    rows = row_buffer(p, width)
    return rows._replace(type=F32) if rows.type is F16 else rows


def routed(p: Moe, src: Spec, weights: Factor, dst: Spec) -> Product:
    ends = Spec.dense((p.sizes.groups,), S32, p.device)
    return Product(Factor(src), weights, ends, dst, tf32=p.tf32, routed=True, rounded_to=p.hidden.type)
