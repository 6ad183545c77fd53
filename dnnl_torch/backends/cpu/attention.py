"""The rotary embedding, and attention over a cache or a prompt, on the C++ kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from ...core.dispatch import Implementation, Program
from ...core.errors import Reason
from ...core.request import Kernel
from ...core.spec import Spec
from ...core.types import FLOATS
from ...problems.attend import Attend, bad_position
from ...problems.attend_prompt import AttendPrompt
from ...problems.rotate import Rotate
from . import isa
from .operands import Host


def _objections(family: str, p: Rotate | Attend | AttendPrompt, floats: Iterable[Spec]) -> Iterator[str]:
    yield from isa.objections(family, p.device)
    yield from isa.alignment_objections(family, p)
    if any(spec.type not in FLOATS for spec in floats):
        yield f"{Reason.DATATYPE}: an operand is f64"


def rotate_objections(family: str, p: Rotate) -> Iterator[str]:
    return _objections(family, p, (p.q, p.k, p.rotation.cos, p.rotation.sin))


def attend_objections(family: str, p: Attend) -> Iterator[str]:
    yield from _objections(family, p, p.floats.values())
    if p.strided:
        yield f"{Reason.STRIDES}: the last dimension of {p.strided[0]} is not dense"


def attend_prompt_objections(family: str, p: AttendPrompt) -> Iterator[str]:
    yield from _objections(family, p, p.floats.values())
    if p.mask and p.mask.numel and p.sizes.length > 1 and p.mask.strides[-1] != 1:
        yield f"{Reason.STRIDES}: the last dimension of mask is not dense"


def plan_rotate(family: str, p: Rotate) -> Program:
    host = Host(torch.get_num_threads, IndexError)  # It reads no index.
    return Program(isa.native.plan_rotate(isa.index(family), p, host), (Kernel("q and k", "rotate"),))


def plan_attend(family: str, p: Attend) -> Program:
    host = Host(torch.get_num_threads, lambda _, position: bad_position(position, p.sizes.capacity))
    kernels = (
        Kernel("new token", "rotate"),
        Kernel("parts of the softmax", "part", f"{p.keys.type} cache"),
        Kernel("sum of the parts", "join"),
    )
    return Program(isa.native.plan_attend(isa.index(family), p, host), kernels)


def plan_attend_prompt(family: str, p: AttendPrompt) -> Program:
    host = Host(torch.get_num_threads, IndexError)  # It reads no index.
    run, in_pairs = isa.native.plan_attend_prompt(isa.index(family), p, host)
    variant = f"{p.q.type} as f32" + (", scores from pairs" if in_pairs else "")
    return Program(run, (Kernel("online softmax", "query_panels", variant),))


ROTATE = tuple(
    Implementation(f"{family}:rotate", partial(rotate_objections, family), partial(plan_rotate, family))
    for family in isa.FAMILIES
)
ATTEND = tuple(
    Implementation(f"{family}:attend", partial(attend_objections, family), partial(plan_attend, family))
    for family in isa.FAMILIES
)
ATTEND_PROMPT = tuple(
    Implementation(
        f"{family}:attend_prompt", partial(attend_prompt_objections, family), partial(plan_attend_prompt, family)
    )
    for family in isa.FAMILIES
)
