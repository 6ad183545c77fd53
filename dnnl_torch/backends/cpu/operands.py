"""The operands of matrix products, as csrc/gemm/operand.h sees them: lines of elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import torch

from ...core import faults
from ...core.errors import Reason
from ...core.request import Kernel
from ...core.spec import Spec
from ...core.types import F64, FLOATS, S8
from ...formats.format import Dynamic
from ...problems.factor import Factor


class Array(NamedTuple):
    type: int
    group_stride: int
    line_stride: int
    step: int
    line_block: int = 1
    block: int = 1


class Operand(NamedTuple):
    values: Array
    scales: Array | None
    zero_points: Array | None
    along_k: bool


class Quantization(IntEnum):
    """How rows of floats become s8 on their way to the weights."""

    NONE = 0
    BY_ROW = 1
    BY_BLOCK = 2


QUANTIZATIONS = {None: Quantization.NONE, Dynamic(S8): Quantization.BY_ROW, Dynamic(S8, 32): Quantization.BY_BLOCK}


class KernelUse(NamedTuple):
    """What csrc/gemm/choose.cpp will pick for one of a plan's products, when a thread's task has so many rows."""

    step: str
    method: str
    reader: str
    fewest_rows: int
    most_rows: int


def kernels(report: Iterable[tuple[str, str, str, int, int]]) -> tuple[Kernel, ...]:
    def kernel(use: KernelUse) -> Kernel:
        return Kernel(use.step, use.method, f"{use.reader}, rows {use.fewest_rows} to {use.most_rows}")

    return tuple(map(kernel, map(KernelUse._make, report)))


class Host(NamedTuple):
    """What a native call needs of Python."""

    count_threads: Callable[[], int]
    bad_index: Callable[[int, int], Exception]


def host(fault: int) -> Host:
    return Host(torch.get_num_threads, partial(faults.error, fault))


def rows(spec: Spec, block: tuple[int, int] = (1, 1)) -> Array:
    """With a line for each row."""
    across_groups, down, across = (0, 0, *spec.strides)[-3:]
    return Array(spec.type.code, across_groups, down, across, *block)


def operand(factor: Factor, *, by_rows: bool = False) -> Operand:
    """`factor` has K last. Its lines follow memory, unless they have to be its rows."""
    along_k = by_rows or _lies_by_rows(factor.data)
    lined = factor if along_k else factor.mT
    scales = lined.scales and rows(lined.scales, lined.scales_block)
    zero_points = lined.zero_points and rows(lined.zero_points, lined.zero_points_block)
    return Operand(rows(lined.data), scales, zero_points, along_k)


def _lies_by_rows(spec: Spec) -> bool:
    down, across = spec.strides[-2:]
    if down == across:
        return spec.shape[-1] >= spec.shape[-2]
    return across == 1 or (down != 1 and across < down)


def objections(name: str, factor: Factor) -> Iterator[str]:
    data = factor.data
    for further in factor.further_tables:
        yield f"{Reason.SCALES}: {name} has {further}, and no reader takes that"
    if data.type.bits > 8 and data.type not in FLOATS:
        yield f"{Reason.DATATYPE}: {name} is {data.type}"
    if data.type.bits == 4 and data.shape[-1 if _lies_by_rows(data) else -2] % 2:
        yield f"{Reason.TAG}: the lines of 4-bit {name} have an odd length, and so share bytes"
    for table in filter(None, (factor.scales, factor.zero_points)):
        if table.type.bits < 8 or table.type is F64:
            yield f"{Reason.DATATYPE}: {name} has {table.type} scales or zero points"


def dynamic_objections(dynamic: Dynamic | None) -> Iterator[str]:
    if dynamic not in QUANTIZATIONS:
        yield f"{Reason.DATATYPE}: activations are quantized on the fly only to s8, by row or in blocks of 32"
