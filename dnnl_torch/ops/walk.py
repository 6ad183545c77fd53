"""How the operators of eltwise, binary and reorder run their plans."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..core.dispatch import Plan
from ..layout.form import Form
from ..runtime.autograd import Runner


def bind_walk(plan: Plan[Any], form: Form | None, has_buffers: bool, order: Sequence[int] = ()) -> Runner[Any]:
    """Runs the plan of a `Walk`.

    form         that of a new dst which no ordinary tensor can hold. The result is then its buffer
    has_buffers  some tensors are bytes, which the plan takes in another type: buffers, and e8m0 scales
    order        the position of each of the walk's inputs among the call's tensors, unless the two agree
    """
    walk, run_walk = plan.problem, plan.run
    allocate = functools.partial(form.empty, walk.device) if form else walk.dst.allocator()
    dtypes = [operand.type.storage for operand in walk.operands]

    def run(call: object, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
        run_walk(dst := allocate() if out is None else out, *tensors)
        return dst

    def run_rearranged(call: object, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
        dst = allocate() if out is None else out
        operands = dst, *([tensors[position] for position in order] or tensors)
        if walk.dst.numel:
            run_walk(*[each if each.dtype is dtype else each.view(dtype) for each, dtype in zip(operands, dtypes)])  # noqa: B905
        return dst

    return run_rearranged if has_buffers or list(order) != sorted(order) else run
