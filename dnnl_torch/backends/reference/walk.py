"""Eltwise, binary and reorder in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.dispatch import Implementation, Program
from ...core.types import S64
from ...layout.compensation import Table
from ...problems.walk import Walk
from .chain import apply_chain
from .conversion import convert, widen
from .integers import exact_binary
from .layout import load, store


def _evaluate(walk: Walk, stored: list[Tensor]) -> Tensor:
    if walk.arithmetic is None:
        return stored[0]
    src, *operands = (  # Exact integers keep their own type, as int64 would not hold every u64.
        each if walk.arithmetic is S64 and spec.type.dtype else widen(each, spec.type, walk.arithmetic.storage)
        for each, spec in zip(stored, walk.operands[1:], strict=True)
    )
    if walk.exact:
        return exact_binary(walk.chain[0].alg, src, operands, walk.dst.type)
    return convert(apply_chain(src, walk.chain, operands), walk.dst.type)


def _fill(table: Table, dst: Tensor) -> None:
    loops = (*table.summed, *table.kept)[::-1]
    data = dst.as_strided([loop.count for loop in loops], [loop.strides[0] for loop in loops])
    sums = table.factor * data.flatten(len(table.kept)).sum(-1).flatten()
    entries = sums.to(torch.int32).view(torch.int8)
    dst[table.offset : table.offset + len(entries)] = entries


def _plan(walk: Walk) -> Program:
    specs, blocks = walk.operands, walk.operand_blocks

    def run(dst: Tensor, *inputs: Tensor) -> None:
        if walk.dst.numel:
            store(dst, walk.dst, blocks[0], _evaluate(walk, list(map(load, inputs, specs[1:], blocks[1:]))))
            for table in walk.tables:
                _fill(table, dst)

    return Program(run)


IMPLEMENTATIONS = (Implementation("ref:any", lambda walk: (), _plan),)
