"""Any walk in plain PyTorch, but for its tables."""

from __future__ import annotations

from torch import Tensor

from ...core.dispatch import Implementation, Run
from ...core.types import S64
from ...problems.walk import Walk
from .chain import apply_chain
from .conversion import convert, widen
from .integers import exact_binary
from .layout import load, store


def _evaluate(walk: Walk, stored: list[Tensor]) -> Tensor:
    if walk.arithmetic is None:
        return stored[0]
    src, *operands = (
        each if walk.arithmetic is S64 and spec.type.dtype else widen(each, spec.type, walk.arithmetic.storage)
        for each, spec in zip(stored, walk.operands[1:], strict=True)
    )
    if walk.exact:
        return exact_binary(walk.chain[0].alg, src, operands, walk.dst.type)
    return convert(apply_chain(src, walk.chain, operands), walk.dst.type)


def plan(walk: Walk) -> Run:
    specs, blocks = walk.operands, walk.operand_blocks

    def run(dst: Tensor, *inputs: Tensor) -> None:
        if walk.dst.numel:
            store(dst, walk.dst, blocks[0], _evaluate(walk, list(map(load, inputs, specs[1:], blocks[1:]))))

    return run


IMPLEMENTATIONS = (Implementation("ref:any", lambda walk: (), plan),)
