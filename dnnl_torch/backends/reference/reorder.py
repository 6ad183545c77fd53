"""Reorder in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.dispatch import Implementation, Run
from ...core.types import S64
from ...layout.compensation import Table
from ...problems.walk import Walk
from .chain import apply_chain
from .conversion import convert, widen
from .layout import load, store


def _plan(walk: Walk) -> Run:
    specs, blocks, arithmetic = walk.operands, walk.operand_blocks, walk.arithmetic

    def run(dst: Tensor, *inputs: Tensor) -> None:
        if not walk.dst.numel:
            return
        stored = list(map(load, inputs, specs[1:], blocks[1:]))
        values = stored[0]
        if arithmetic is S64:  # int64 would not hold every u64.
            values = convert(widen(values, walk.src.type, walk.src.type.dtype or torch.int8), walk.dst.type)
        elif arithmetic:
            src, *operands = (
                widen(each, spec.type, arithmetic.storage) for each, spec in zip(stored, specs[1:], strict=True)
            )
            values = convert(apply_chain(src, walk.chain, operands), walk.dst.type)
        store(dst, walk.dst, blocks[0], values)
        for table in walk.tables:
            _fill(table, dst)

    return run


def _fill(table: Table, dst: Tensor) -> None:
    loops = (*table.summed, *table.kept)[::-1]
    data = dst.as_strided([loop.count for loop in loops], [loop.strides[0] for loop in loops])
    sums = table.factor * data.flatten(len(table.kept)).sum(-1).flatten()
    entries = sums.to(torch.int32).view(torch.int8)
    dst[table.offset : table.offset + len(entries)] = entries


IMPLEMENTATIONS = (Implementation("ref:any", lambda walk: (), _plan),)
