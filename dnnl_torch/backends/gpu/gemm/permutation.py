"""Stages for weights that are stored in another order, as GPTQ's act-order leaves them. Kernels see only that order.

Permuted along K, src is rearranged first. Permuted along N, as in the gradient's product, dst is rearranged last.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ....core.spec import Spec
from ....core.types import S32
from ....formats.stored import Stored
from ....problems.factor import Factor
from ..rounding import power_of_two
from . import arithmetic
from .product import Multiply, Product, Stage, Tensors, Tile, ordered_buffer

MOST_SCATTERED = 1 << 21
"""Elements of src. More are gathered, which needs the inverse first, but writes whole lines."""
LONGEST_GATHERED = 1 << 14  # A block holds such a row, and gathers in its registers.
_PIECE = 512


def _is_permuted(p: Product, dim: int) -> bool:
    order = p.weights.permutation
    return bool(order and not p.ragged_k and order.strides[dim] and not order.strides[-3 - dim] and not p.src.scales)


def _plan_moves(
    p: Product, dst: Spec, src: Spec, table_strides: tuple[int, int], scatters: bool, orders: bool = False
) -> Callable[..., None]:
    """It takes the call's `Tensors`, dst, src and the table."""
    from ....triton_kernels.gemm.permute import permute_rows
    from .arguments import bind, options, sizes

    if not dst.numel:
        return lambda *tensors: None
    rows, width = dst.shape
    holds_row = not scatters and width <= LONGEST_GATHERED
    depth = power_of_two(width, _PIECE, LONGEST_GATHERED) if holds_row else _PIECE
    tile = Tile(1, 1, depth, power_of_two(depth / 1024, 4, 16), 1)
    return bind(
        permute_rows, rows * math.ceil(width / depth), p, sizes(p, tile), options(p, tile, arithmetic.arithmetic(p)),
        dst_strides=dst.strides, src_strides=src.strides, table_strides=table_strides, width=width, SCATTERS=scatters,
        HOLDS_ROW=holds_row, ORDERED=orders, id_strides=p.ids and (*p.ids.strides, p.ids.shape[1]),
    )  # fmt: skip


def with_permuted_src(p: Product) -> Product | None:
    if not _is_permuted(p, -2) or p.dynamic:
        return None
    rows = Spec.dense((p.rows, p.sizes.k), p.src.data.type, p.device)
    return dataclasses.replace(p, src=Factor(rows), weights=p.weights._replace(permutation=None), gather=0)


def is_scattered(rows: Spec) -> bool:
    return rows.numel <= MOST_SCATTERED or rows.shape[1] > LONGEST_GATHERED


def permuting_src(p: Product, rest: Product, multiply: Multiply) -> Multiply:
    from ....triton_kernels.gemm.permute import invert
    from ..launch import Launch

    assert p.weights.permutation
    (groups, k, _), strides = p.weights.data.shape, p.weights.permutation.strides[:2]
    rows, scatters = rest.src.data, is_scattered(rest.src.data)
    table_strides = (strides[0], strides[1]) if scatters else (k, 1)
    move = _plan_moves(p, rows, p.src.data, table_strides, scatters, rest.ordered_src)
    bound = {"strides": strides, "width": k, "WIDTH": _PIECE, **p.gpu.launch_arguments}
    fill_inverse = Launch(invert, (groups * math.ceil(k / _PIECE),), p.device, **bound)
    new_rows = (ordered_buffer(rows) if rest.ordered_src else rows).allocator()
    new_inverse = Spec.dense((groups, k), S32, p.device).allocator()

    def run(t: Tensors) -> None:
        rows, table = new_rows(), t.weights.permutation if scatters else new_inverse()
        if not scatters:
            fill_inverse(table, t.weights.permutation)
        move(t, rows, t.src.data, table)
        multiply(t._replace(src=Stored(rows)))

    return run


def _with_permuted_dst(p: Product) -> Product | None:
    if not _is_permuted(p, -1) or p.bias or p.chain or p.gate or p.gather:
        return None
    rows = Spec.dense(p.dst.shape, p.dst.type, p.device)
    low_rank = p.low_rank and Spec.dense(p.low_rank.shape, p.low_rank.type, p.device)
    return dataclasses.replace(p, dst=rows, weights=p.weights._replace(permutation=None), low_rank=low_rank)


def _permuting_dst(p: Product, rest: Product, multiply: Multiply) -> Multiply:
    order = p.weights.permutation
    assert order
    move = _plan_moves(p, p.dst, rest.dst, (order.strides[0], order.strides[2]), scatters=False)
    new_rows = rest.dst.allocator()

    def stored_order(factor: Tensor, table: Tensor) -> Tensor:
        assert p.low_rank
        given = p.low_rank.view(factor)
        places = order.view(table)[:, :1].clamp(0, p.sizes.n - 1).long().expand_as(given)
        return torch.zeros_like(given, memory_format=torch.contiguous_format).scatter_(2, places, given)

    def run(t: Tensors) -> None:
        table = t.weights.permutation
        assert table is not None
        rows, factor = new_rows(), None if t.factor is None else stored_order(t.factor, table)
        multiply(t._replace(dst=rows, factor=factor))
        move(t, t.dst, rows, table)

    return run


STAGES = (
    Stage("permute_rows", with_permuted_src, permuting_src),
    Stage("permute_rows", _with_permuted_dst, _permuting_dst),
)
