"""route on Triton. One warp takes a token, so that its many reductions need no barrier."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.dispatch import Implementation, Program
from ...core.errors import Reason
from ...core.request import Kernel
from ...core.types import FLOATS
from ...problems.checks import MAX_SIZE
from ...problems.route import Route
from ..rows import as_rows
from . import device
from .rounding import power_of_two

MOST_EXPERTS, MOST_GROUPS = 4096, 64

_WARP = 32
_SLOTS_PER_WARP = 512


def objections(p: Route) -> Iterator[str]:
    types = [spec.type for spec in (p.logits, p.bias) if spec]
    yield from device.objections(p.device, types)
    if others := [type for type in types if type not in FLOATS]:
        yield f"{Reason.DATATYPE}: an operand is {others[0]}"
    if p.experts > MOST_EXPERTS or p.rule.groups > MOST_GROUPS or p.work // p.experts > MAX_SIZE:
        yield f"{Reason.SHAPE}: it takes up to {MAX_SIZE} tokens, and {MOST_EXPERTS} experts in {MOST_GROUPS} groups"


def plan(p: Route) -> Program:
    from ...triton_kernels.moe.choose import choose_experts
    from .launch import Launch

    rule, rows = p.rule, as_rows((p.logits,), p.bias)
    size, groups = p.experts // rule.groups, power_of_two(rule.groups, 1, MOST_GROUPS)
    padded = power_of_two(size, max(_WARP // groups, 1), MOST_EXPERTS)
    slots = groups * padded
    launch = Launch(
        choose_experts,
        (rows.total,),
        p.device,
        **dict(zip(("slow", "between", "fast"), rows.strides[0], strict=True)),
        middle=rows.middle,
        inner=rows.inner,
        scale=rule.scale,
        TOP_K=rule.top_k,
        SOFTMAX=rule.scoring == "softmax",
        NORMALIZE=rule.normalize,
        GROUPS=rule.groups,
        TOP_GROUPS=rule.top_groups,
        SIZE=size,
        PADDED=padded,
        SLOTS=slots,
        num_warps=max(slots // _SLOTS_PER_WARP, 1),
        **device.gpu_for(p.device).launch_arguments,
    )
    return rows.feeding(Program(launch, (Kernel("routing", "choose_experts", f"{slots} slots"),)))


IMPLEMENTATIONS = (Implementation("triton:rows", objections, plan),)
