"""Unsigned codes in groups along K, as GPTQ, AWQ and compressed-tensors have them once their words are taken apart."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...core.types import S8, U4
from .reader import Parts
from .rows import CODES, Layout, Rows, in_place, transposed

WIDTHS = (4, 8)


def integer_rows(codes: Tensor, bits: int, depth: int | None, scales: Tensor, zero_points: Tensor) -> Rows:
    """From the bytes of each output's codes, and tables [batch, N, groups]. The kernels need 8-bit codes signed."""
    if bits == 8:
        codes, zero_points = codes ^ 128, (zero_points ^ 128).view(torch.int8)
    layout = Layout(U4 if bits == 4 else S8, codes.shape[-1] * 8 // bits, depth)
    order = in_place((len(codes), 1, layout.inputs))
    return Rows(layout, {CODES: codes, "scales": scales, "zero_points": zero_points, "permutation": order})


def sorted_by_group(rows: Rows, parts: Parts, name: str, unset: int | None = None) -> Rows:
    """With act-order, the tensor `name` gives each input's group. Sorting the inputs by it makes the groups blocks.

    One that is filled with `unset` stands for no act-order.
    """
    inputs, bits = rows.layout.inputs, rows.layout.codes.bits
    groups = parts.read(name, [inputs], (torch.int32, torch.int64))
    in_blocks = _in_blocks(inputs, rows.layout.depth or inputs, groups.dtype, groups.device).expand_as(groups)
    if unset is not None:
        groups = groups.where((groups != unset).any(1, keepdim=True), in_blocks)
    if torch.equal(groups, in_blocks):
        return rows
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order, in_blocks):
        at, last = int((in_order != in_blocks).nonzero()[0, 0]), int(in_blocks[0, -1])
        if len(bad := groups[at][(groups[at] < 0) | (groups[at] > last)]):
            raise parts.fault(name, f"names group {int(bad[0])}; expected 0 to {last}", at)
        raise parts.fault(name, f"makes groups of unequal sizes; expected {rows.layout.depth} inputs in each", at)
    places = in_place(order.shape).to(order.device)
    permutation = places.scatter(1, order, places)[:, None]
    return rows._replace(
        tables=rows.tables | {CODES: _reordered(rows.tables[CODES], bits, order), "permutation": permutation}
    )


@functools.lru_cache(8)
def _in_blocks(inputs: int, depth: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each input's group when there is no act-order."""
    return torch.arange(inputs, dtype=dtype, device=device) // depth


def _reordered(codes: Tensor, bits: int, order: Tensor) -> Tensor:
    """Transposing twice and moving whole rows is several times as fast as gathering bytes."""
    batch, outputs, _ = codes.shape
    by_input = transposed(codes).flatten(0, 1)
    order = (order + torch.arange(0, order.numel(), order.shape[1], device=order.device)[:, None]).flatten()
    if bits == 8:
        return transposed(by_input.index_select(0, order).view(batch, -1, outputs))
    nibbles = by_input.new_empty(2, *by_input.shape)
    torch.bitwise_and(by_input, 15, out=nibbles[0])
    torch.bitwise_right_shift(by_input, 4, out=nibbles[1])
    places = (order >> 1).add_(order & 1, alpha=len(by_input))
    even, odd = (nibbles.flatten(0, 1).index_select(0, places[first::2]) for first in (0, 1))
    return transposed(even.add_(odd, alpha=16).view(batch, -1, outputs))
