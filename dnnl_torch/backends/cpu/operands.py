"""The operands of matrix products, as csrc/gemm/operand.h sees them: lines of elements."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from ...core import faults
from ...core.errors import Reason
from ...core.request import Kernel
from ...core.spec import Spec
from ...core.types import E4M3, F64, FLOATS, S8, S32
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
    second_scales: Array | None = None
    float_offsets: Array | None = None
    offset_scales: Array | None = None
    permutation: Array | None = None


class Quantization(NamedTuple):
    """How rows of floats become bytes on their way to the weights."""

    type: int
    block: int  # 0 is the whole row.


def quantization(dynamic: Dynamic | None) -> Quantization | None:
    return dynamic and Quantization(dynamic.type.code, dynamic.block or 0)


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
    tables = {name: rows(table, lined.block(name)) for name, table in lined.tables.items()}
    return Operand(rows(lined.data), tables.pop("scales", None), tables.pop("zero_points", None), along_k, **tables)


def _lies_by_rows(spec: Spec) -> bool:
    down, across = spec.strides[-2:]
    if down == across:
        return spec.shape[-1] >= spec.shape[-2]
    return across == 1 or (down != 1 and across < down)


def objections(name: str, factor: Factor) -> Iterator[str]:
    data = factor.data
    if data.type.bits > 8 and data.type not in FLOATS:
        yield f"{Reason.DATATYPE}: {name} is {data.type}"
    if data.type.bits == 4 and data.shape[-1 if _lies_by_rows(data) else -2] % 2:
        yield f"{Reason.TAG}: the lines of 4-bit {name} have an odd length, and so share bytes"
    for table in factor.tables.values():
        if table.type.bits < 8 or table.type is F64:
            yield f"{Reason.DATATYPE}: {name} has {table.type} scales or zero points"


def src_objections(src: Factor) -> Iterator[str]:
    yield from objections("src", src)
    yield from (f"{Reason.SCALES}: src has {further}, and no reader takes that" for further in src.further_tables)


def weights_objections(name: str, weights: Factor, *, may_permute: Collection[str]) -> Iterator[str]:
    """`weights` is [G, K, N]. `may_permute` has those of "K" and "N" that the product takes in one piece."""
    yield from objections(name, weights)
    lined = operand(weights.mT)
    if (further := [each for each in weights.further_tables if each != "permutation"]) and not _fuses(weights, lined):
        yield f"{Reason.SCALES}: {name} has {' and '.join(further)}, whose blocks must nest, in eights along the codes"
    if order := weights.permutation:
        permuted = "".join(dim for dim, stride in zip("KN", order.strides[-2:], strict=True) if stride)
        if order.type is not S32 or permuted not in may_permute:
            yield f"{Reason.SCALES}: {name} has a permutation, which must be s32, and of one dimension that is not cut"


def _fuses(weights: Factor, lined: Operand) -> bool:
    """Whether csrc/gemm/pack.cpp can multiply out the tables, to one entry for each block of a line."""

    def block(table: Array | None) -> int | None:
        return table.block if table and table.step else None

    blocks = {block(table) for table in (lined.scales, lined.zero_points, lined.float_offsets)} - {None}
    first, seconds = min(filter(None, blocks), default=None), (block(lined.second_scales), block(lined.offset_scales))
    are_nested = all(second is None or (first and second % first == 0) for second in seconds)
    return (
        weights.data.type.bits <= 8 and bool(lined.scales) and len(blocks) < 2 and not (first or 0) % 8 and are_nested
    )


def dynamic_objections(dynamic: Dynamic | None) -> Iterator[str]:
    if dynamic and dynamic.type not in (S8, E4M3):
        yield f"{Reason.DATATYPE}: activations are quantized on the fly only to s8 or e4m3"
