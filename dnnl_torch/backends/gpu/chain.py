"""A chain as the arguments of triton_kernels/common/chain.py."""

from __future__ import annotations

import ctypes
import itertools
from typing import NamedTuple

from ...core.chain import Chain
from ...core.types import BOOL, E8M0, DataType

# Steps that jump, or that magnify a small error in what they are given.
_SENSITIVE = frozenset({"ge", "gt", "le", "lt", "eq", "ne", "round", "exp", "log", "pow"})


class Arguments(NamedTuple):
    """All but `operands`, which is the tuple of the chain's tensors in their own order."""

    steps: tuple[str | int, ...]  # STEPS, flat because Triton cannot index a nested tuple of strings.
    numbers: tuple[float, ...]
    fast: bool  # FAST


def _quantizes(rest: Chain, dst: DataType) -> bool:
    """Whether these steps divide, and perhaps add a zero point, for a type that shows no tiny or huge quotient."""
    is_narrow = dst.bits <= 8 and dst not in (BOOL, E8M0)
    return is_narrow and [step.alg for step in rest] in (["div"], ["div", "add"])


def arguments(chain: Chain, dst: DataType) -> Arguments:
    """Only `steps` and `fast` are compiled in, and no alpha, beta or number affects them."""
    positions = itertools.count()
    steps: list[str | int] = []
    for i, step in enumerate(chain):
        has_cond = step.alg == "select"
        other = next(positions) if len(step.operands) > has_cond else -1
        alg = "quantize" if _quantizes(chain[i:], dst) else step.alg
        steps += (step.kind, alg, other, next(positions) if has_cond else -1)
    numbers = tuple(ctypes.c_float(number).value for step in chain for number in (step.alpha, step.beta))
    fast = dst.is_float and dst.bits <= 16 and not any(step.alg in _SENSITIVE for step in chain[1:])
    return Arguments(tuple(steps), numbers, fast)


def tile_strides(chain: Chain) -> tuple[int | None, ...]:
    """`apply_to_tile`'s strides, for a chain over a matrix."""
    strides: list[int] = []
    for step in chain:
        for i, operand in enumerate(step.operands):
            down, across = operand.strides
            strides += (down, 0, across) if step.per_group and i == 0 else (0, down, across)
    return tuple(stride or None for stride in strides)
