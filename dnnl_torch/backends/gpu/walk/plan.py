"""Eltwise, binary and reorder on a GPU: a launch for each loop nest, and one for each compensation table."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ....core.dispatch import Implementation, Program, Run
from ....core.errors import Reason
from ....core.types import BF16, E8M0, F64, S64, U32, U64
from ....layout.compensation import Table
from ....layout.nest import Nest
from ....problems.walk import Walk
from .. import chain, device
from . import tiling


def _objections(walk: Walk, transposed: bool) -> Iterator[str]:
    types, arithmetic = [operand.type for operand in walk.operands], walk.arithmetic
    # The kernel only converts bf16, which the tests' interpreter gets right.
    if unusable := list(device.objections(walk.device, set(types) - {BF16})):
        yield from unusable
        return
    yield from walk.objections()
    if arithmetic and F64 in types:
        yield f"{Reason.DATATYPE}: f64 is only copied"
    if arithmetic is S64 and U64 in types:
        yield f"{Reason.DATATYPE}: exact u64 does not fit in 64 signed bits"
    if arithmetic is S64 and (walk.dst.type is E8M0 or (walk.dst.type.is_float and {S64, U32} & set(types))):
        yield f"{Reason.DATATYPE}: an exact result of these integers may be too large to round to {walk.dst.type}"
    if walk.dst.type.bits == 4 and not all(map(_writes_whole_bytes, walk.nests)):
        yield f"{Reason.TAG}: the halves of a 4-bit dst's bytes are not neighbours in its innermost loop"
    if any(nest.transposed for nest in walk.nests) != transposed:
        yield f"{Reason.STRIDES}: the operands' fastest dimensions {'agree' if transposed else 'differ'}"


def _writes_whole_bytes(nest: Nest) -> bool:
    first, *rest = nest.loops
    steps = first.count + nest.padding, nest.offsets[0], *(loop.strides[0] for loop in rest)
    return first.strides[0] == 1 and not any(step % 2 for step in steps)


def _index_type(*reaches: int) -> object:
    import triton.language as tl

    return tl.uint64 if max(reaches) >= 1 << 31 else tl.uint32


def _reach(nest: Nest, operand: int) -> int:
    steps = sum((loop.count - 1) * loop.strides[operand] for loop in nest.loops)
    return nest.offsets[operand] + steps + nest.padding * nest.loops[0].strides[operand]


def _launch_nest(walk: Walk, nest: Nest) -> Run:
    from ....triton_kernels.walk.kernel import walk_nest
    from ..launch import Launch
    from . import geometry

    specs, gpu = walk.operands, device.gpu_for(walk.device)
    tiles, ways = tiling.for_nest(nest, [spec.type.bits for spec in specs], bool(walk.chain), gpu)
    counter = geometry.operand(tiles, len(specs), 0, tiling.Way())
    steps, numbers, fast = chain.arguments(walk.chain, walk.dst.type)
    return Launch(
        walk_nest,
        (tiles.programs,),
        walk.device,
        **geometry.programs(tiles),
        operands=tuple(geometry.operand(tiles, i, nest.offsets[i], way) for i, way in enumerate(ways)),
        padding=(geometry.number(nest.loops[0].count), counter) if nest.padding else None,
        numbers=numbers,
        ARITHMETIC=walk.arithmetic.name if walk.arithmetic else "",
        STEPS=steps,
        FAST=fast,
        CODES=tuple("" if spec.type.triton else spec.type.name for spec in specs),
        RAGGED=tiles.ragged,
        INDEX=_index_type(nest.size, *(_reach(nest, i) for i in range(len(specs)))),
        num_warps=tiles.warps,
        enable_fp_fusion=False,  # Each step rounds to f32, as on every other back end.
    )


def _launch_table(walk: Walk, table: Table) -> Run:
    from ....triton_kernels.walk.kernel import fill_table
    from ..launch import Launch
    from . import geometry

    tiles, way = tiling.for_table(table)
    return Launch(
        fill_table,
        (tiles.rows.tiles,),
        walk.device,
        axes=tuple(map(geometry.axis, tiles.axes, (-1, 0, 1))),
        operand=geometry.operand(tiles, 0, 0, way),
        steps=geometry.number(tiles.columns.tiles),
        start=geometry.number(table.offset),
        FACTOR=table.factor,
        INDEX=_index_type(table.offset),
    )


def _plan(walk: Walk) -> Program:
    nests = [_launch_nest(walk, nest) for nest in walk.nests]
    tables = [_launch_table(walk, table) for table in walk.tables]
    has_e8m0 = any(operand.type is E8M0 for operand in walk.operands)

    def run(*tensors: Tensor) -> None:
        if has_e8m0:  # Triton does not know the dtype.
            tensors = tuple(tensor.view(torch.uint8) if tensor.dtype is E8M0.dtype else tensor for tensor in tensors)
        for launch in nests:
            launch(tensors)
        for launch in tables:
            launch(tensors[0])

    return Program(run)


IMPLEMENTATIONS = (
    Implementation("triton:stream", functools.partial(_objections, transposed=False), _plan),
    Implementation("triton:transpose", functools.partial(_objections, transposed=True), _plan),
)
