"""Unsigned codes in groups along K, as GPTQ, AWQ and compressed-tensors have them once their words are taken apart."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...core.types import S8, U4
from ...ops.reorder import reorder
from .reader import Parts
from .rows import CODES, Layout, Rows

WIDTHS = (4, 8)


def integer_rows(codes: Tensor, bits: int, depth: int | None, scales: Tensor, zero_points: Tensor) -> Rows:
    """From the bytes of each output's codes, and tables [N, groups]. 8-bit codes become signed, for the kernels."""
    if bits == 8:
        codes, zero_points = codes ^ 128, (zero_points ^ 128).view(torch.int8)
    layout = Layout(U4 if bits == 4 else S8, codes.shape[-1] * 8 // bits, depth)
    return Rows(layout, {CODES: codes, "scales": scales, "zero_points": zero_points})


def sorted_by_group(rows: Rows, parts: Parts, name: str) -> Rows:
    """With act-order, the tensor `name` gives each input's group. Sorting the inputs by it makes the groups blocks."""
    inputs, bits = rows.layout.inputs, rows.layout.codes.bits
    groups = parts.read(name, [inputs], (torch.int32, torch.int64))
    in_blocks = _in_blocks(inputs, rows.layout.depth or inputs, groups.dtype, groups.device)
    if torch.equal(groups, in_blocks):
        return rows
    if len(bad := groups[(groups < 0) | (groups > in_blocks[-1])]):
        raise parts.fault(name, f"names group {int(bad[0])}; expected 0 to {int(in_blocks[-1])}")
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order, in_blocks):
        raise parts.fault(name, f"makes groups of unequal sizes; expected {rows.layout.depth} inputs in each")
    tables = {CODES: _reordered(rows.tables[CODES], bits, order), "permutation": order.argsort().int()[None]}
    return rows._replace(tables=rows.tables | tables)


@functools.lru_cache(8)
def _in_blocks(inputs: int, depth: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each input's group when there is no act-order."""
    return torch.arange(inputs, dtype=dtype, device=device) // depth


def _reordered(codes: Tensor, bits: int, order: Tensor) -> Tensor:
    """Transposing twice and moving whole rows is several times as fast as gathering bytes."""
    by_input = reorder(codes.T, "ab")
    if bits == 8:
        return reorder(by_input.index_select(0, order).T, "ab")
    nibbles = torch.stack((by_input & 15, by_input >> 4), 1).flatten(0, 1)
    even, odd = nibbles.index_select(0, order).unflatten(0, (-1, 2)).unbind(1)
    return reorder(even.add(odd, alpha=16).T, "ab")
