"""Eltwise, binary and reorder on the C++ kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....core.chain import Step
from ....core.dispatch import Implementation, Program, Run
from ....core.errors import Reason
from ....core.types import F64, S32, S64
from ....problems.walk import Walk
from .. import chain, isa
from . import nibbles, tiling

TEAM_WORK = 1 << 19
"""What repays waking the team of threads, counted as bytes moved. It takes about 10 us on 16 cores."""

THREAD_WORK = 1 << 16
"""The least share of a thread that is awake."""

LIGHT_STEP_WORK, HEAVY_STEP_WORK = 2, 24
"""What a step of the chain adds to an element: one of a few instructions, and one with a polynomial."""

_LIGHT = frozenset({"abs", "clip", "clip_v2", "hardsigmoid", "hardswish", "linear", "relu", "round", "square"})

BRIEF_WORK = 1 << 15
"""A call with less keeps the GIL."""

CACHED_BYTES = 32 << 20
"""A call that moves more fetches its inputs ahead, and writes past the caches."""


def objections(family: str, walk: Walk) -> Iterator[str]:
    yield from isa.objections(family, walk.device)
    yield from isa.alignment_objections(family, walk)
    yield from walk.objections()
    for each in nibbles.among(walk.operands):
        if any(nibbles.splits_a_byte(nest, each) for nest in walk.nests):
            yield f"{Reason.TAG}: a row of {walk.operands[each].type} starts or ends in the middle of a byte"
    for type in dict.fromkeys(operand.type for operand in walk.operands):
        if walk.arithmetic is S64 and (type.is_float or type.max > S32.max):
            yield f"{Reason.DATATYPE}: exact integers are computed in s32, which does not hold {type}"
    if walk.arithmetic is F64:
        yield f"{Reason.DATATYPE}: f64 is copied, but not computed on"


def tilings(walk: Walk) -> list[tiling.Tiling]:
    """They write dst, and clear its tables."""
    of_nest = partial(tiling.of_nest, copies=walk.arithmetic is None, uncached=_moved(walk) > CACHED_BYTES)
    found = [each for nest in walk.nests for each in of_nest(nest, walk.operands)]
    return found + [each for table in walk.tables for each in tiling.clearing(table)]


def plan(family: str, walk: Walk) -> Program:
    steps = walk.arithmetic and chain.native_chain(family, walk.chain, exact=walk.arithmetic is S64)
    computed = walk.work * sum(map(_step_work, walk.chain))
    write = _native(family, steps, tilings(walk), _moved(walk) + computed, _filled(walk))
    if not walk.tables:
        return Program(write)
    add_up = _native(family, None, [each for table in walk.tables for each in tiling.of_table(table)], walk.work)

    def run(*tensors: Tensor) -> None:
        write(*tensors)
        add_up(*tensors)

    return Program(run)


def _moved(walk: Walk) -> int:
    return sum(min(operand.span, walk.work) * operand.type.bits // 8 for operand in walk.operands)


def _step_work(step: Step) -> int:
    return LIGHT_STEP_WORK if step.operands or step.scalar or step.alg in _LIGHT else HEAVY_STEP_WORK


def _filled(walk: Walk) -> int:
    """dst's bytes, unless it has gaps."""
    written = sum(nest.size for nest in walk.nests)
    return written * walk.dst.type.bits // 8 if walk.dst.span <= written else 0


def _native(family: str, steps: Any, tilings: Sequence[tiling.Tiling], work: int, filled: int = 0) -> Run:
    scratch = max((each.scratch for each in tilings), default=0)
    threads = work // THREAD_WORK if work >= TEAM_WORK else 1
    return isa.native.Walk(
        isa.index(family), steps, tilings, scratch, threads, work < BRIEF_WORK, filled, torch.get_num_threads
    ).run


IMPLEMENTATIONS = tuple(
    Implementation(f"{family}:tiles", partial(objections, family), partial(plan, family)) for family in isa.FAMILIES
)
