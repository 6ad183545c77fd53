"""The descriptor of eltwise, binary and reorder: the contract between those three and their back ends."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..core import verbose
from ..core.chain import Chain
from ..core.errors import Reason
from ..core.spec import Spec
from ..core.types import F32, F64, S64, DataType
from ..layout import nest
from ..layout.blocks import Blocks
from ..layout.compensation import Table
from ..layout.nest import MAX_NESTS, Nest


@dataclass(frozen=True)
class Walk:
    """For each element: load src, widen it to `arithmetic`, run the chain, convert once, and store in dst.

    Scales, zero points and a binary's second operand are all steps of the chain. Every spec has dst's shape.

    A plan runs as run(*tensors), with a tensor for each of `operands`: dst, src, then each step's in turn. A tensor has
    its type's storage dtype, and only its data pointer counts. The plan runs all of `nests`, in any order, and then
    fills `tables`. An input may be dst itself, element for element; none overlaps it otherwise.
    """

    dst: Spec
    src: Spec
    chain: Chain = ()
    exact: bool = False  # The operands are integers, and the chain is one step that must not pass through floats.
    blocks: tuple[Blocks, ...] = ()  # Of the leading operands. The others have none.
    tables: tuple[Table, ...] = ()

    @property
    def operands(self) -> tuple[Spec, ...]:
        return (self.dst, self.src, *(operand for step in self.chain for operand in step.operands))

    @property
    def operand_blocks(self) -> tuple[Blocks, ...]:
        return self.blocks + ((),) * (len(self.operands) - len(self.blocks))

    @property
    def arithmetic(self) -> DataType | None:
        """F32, F64, S64 for exact integers that saturate at dst's limits, or None for a copy that keeps every bit."""
        if not self.chain and self.src.type is self.dst.type:
            return None
        if self.exact or not (self.chain or self.src.type.is_float or self.dst.type.is_float):
            return S64
        return F64 if any(operand.type is F64 for operand in self.operands) else F32

    @functools.cached_property
    def nests(self) -> tuple[Nest, ...]:
        """Usually one, and empty for an empty dst. Complete only if there are no `objections`."""
        return nest.plan(self.operands, self.operand_blocks)

    def objections(self) -> Iterator[str]:
        """Those of every implementation that runs `nests`."""
        if len(self.nests) > MAX_NESTS:
            yield f"{Reason.TAG}: the blocks and their tails make more than {MAX_NESTS} loop nests"

    @property
    def device(self) -> torch.device:
        return self.dst.device

    @property
    def work(self) -> int:
        return self.dst.numel

    def info(self) -> verbose.Info:
        tensors = verbose.tensors(src=self.src, dst=self.dst)
        return verbose.Info(tensors, verbose.dims(self.dst), verbose.post_ops(self.chain))

    @property
    def details(self) -> str:
        """The loops, outermost first, as `explain` prints them."""
        if any(self.objections()):
            return ""
        names = ["dst", "src", *(step.alg for step in self.chain for _ in step.operands)]
        lines = []
        for each in self.nests:
            lines.append(_row("transpose" if each.transposed else "stream", *names))
            lines += [_row(f"for {loop.count}", *loop.strides) for loop in reversed(each.loops) if loop.count > 1]
            lines += [_row(f"{each.padding} zeros", each.loops[0].strides[0])] if each.padding else []
            lines += [_row("from", *each.offsets)] if any(each.offsets) else []
        for table in self.tables:
            lines.append(f"  table of {table.factor} * sum, at byte {table.offset}")
            lines += [_row(f"for {loop.count}", *loop.strides) for loop in reversed(table.kept)]
            lines += [_row(f"sum {loop.count}", *loop.strides) for loop in reversed(table.summed)]
        return "\n".join(lines)


def _row(label: str, *cells: object) -> str:
    return f"  {label:16}" + "".join(f"{cell:>11}" for cell in cells)
