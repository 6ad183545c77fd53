"""Operands of one shape [..., N] as rows, for the kernels that take a row at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..core.dispatch import Program
from ..core.request import Kernel
from ..core.spec import Spec

LEVELS = 3
"""Enough for any view of [batch, tokens, heads, N]."""


class Rows(NamedTuple):
    """Row r has the indices (r // inner // middle, r // inner % middle, r % inner), and its elements are adjacent."""

    total: int
    middle: int
    inner: int
    strides: tuple[tuple[int, ...], ...]  # For each operand, one for each index. An absent operand has zeros.
    needs_copies: bool  # The operands do not lie so, and the strides are those of dense copies.

    def feeding(self, program: Program) -> Program:
        """`program`, which takes tensors and Nones and writes only dense ones, behind the copies that it needs."""
        if not self.needs_copies:
            return program

        def run(*tensors: Tensor | None) -> None:
            program.run(*[None if tensor is None else tensor.contiguous() for tensor in tensors])

        return Program(run, (Kernel("operands", "contiguous"), *program.kernels))


def as_rows(operands: Sequence[Spec | None], vector: Spec | None) -> Rows:
    """`vector` is the [N] that goes with every row, if there is one."""
    given = [spec for spec in operands if spec]
    *leading, width = given[0].shape
    levels: list[tuple[int, list[int]]] = []  # A size and each operand's stride, fastest first.
    for dim, size in reversed(list(enumerate(leading))):
        strides = [spec.strides[dim] if spec else 0 for spec in operands]
        if levels and strides == [levels[-1][0] * stride for stride in levels[-1][1]]:
            levels[-1] = levels[-1][0] * size, levels[-1][1]
        elif size > 1:
            levels.append((size, strides))
    has_gaps = width > 1 and any(spec.strides[-1] != 1 for spec in (*given, vector) if spec)
    total, needs_copies = math.prod(leading), has_gaps or len(levels) > LEVELS
    if needs_copies:
        levels = [(total, [width if spec else 0 for spec in operands])]
    levels += [(1, [0] * len(operands))] * (LEVELS - len(levels))
    (inner, fast), (middle, between), (_, slow) = levels
    return Rows(total, middle, inner, tuple(zip(slow, between, fast, strict=True)), needs_copies)
