"""Products on PyTorch's own kernels, which use AMX for bf16 even where the `avx512` family may not run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from ...core.dispatch import Implementation, Program
from ...core.errors import Reason
from ...core.spec import Spec
from ...core.types import BF16, FLOATS
from ...problems.grouped_gemm import GroupedGemm, GroupedGemmCall
from ...problems.moe import Moe, MoeBackward
from ..reference import moe
from ..reference.grouped_gemm import spans_of
from . import isa

AMX_ROWS = 32
"""From about so many rows for each group on, AMX repays PyTorch's copy of the weights: timed on a Xeon, at 1024²."""


def _objections(device: torch.device, specs: Iterable[Spec | None], rows: int, groups: int) -> Iterator[str]:
    types = {spec.type for spec in specs if spec}
    if device.type != "cpu":
        yield f"{Reason.ENGINE}: the operands are on {device}"
    if len(types) > 1 or not types <= set(FLOATS):
        yield f"{Reason.DATATYPE}: the operands are not all f32, all bf16 or all f16"
    if "amx_bf16" not in isa.FEATURES or types != {BF16} or rows < AMX_ROWS * groups:
        yield f"{Reason.HEURISTIC}: PyTorch is faster only in bf16 on AMX, from {AMX_ROWS} rows for each group"
    elif not isa.why_not("avx512"):
        yield f"{Reason.HEURISTIC}: the avx512 kernels use AMX too, and do not copy the weights"


def gemm_objections(p: GroupedGemm) -> Iterator[str]:
    groups, m, k, _ = p.sizes
    yield from _objections(p.device, (p.src.data, p.weights.data, p.dst, p.bias), k if p.ragged_k else m, groups)
    if p.src.tables or p.weights.tables or p.chain:
        yield f"{Reason.ATTRIBUTE}: scales and post-ops would follow a rounding"


def moe_objections(p: Moe) -> Iterator[str]:
    return _objections(p.device, (p.hidden, p.gate_up.data, p.down.data), p.expert_ids.numel, p.sizes.groups)


@torch.no_grad()
def grouped_gemm(p: GroupedGemm, dst: Tensor, call: GroupedGemmCall[Tensor]) -> None:
    spans = spans_of(call.offsets, p.sizes.k if p.ragged_k else p.sizes.m)
    bias = p.bias.view(call.bias) if p.bias and call.bias is not None else None
    dst, src, weights = p.dst.view(dst), p.src.data.view(call.src.data), p.weights.data.view(call.weights.data)
    for group, span in enumerate(spans):
        if p.ragged_k:
            torch.mm(src[:, span], weights[span], out=dst[group])
        elif bias is None:
            torch.mm(src[span], weights[group], out=dst[span])
        else:
            torch.addmm(bias[group], src[span], weights[group], out=dst[span])
    if not p.ragged_k:
        dst[spans[-1].stop :] = 0


GROUPED_GEMM = (Implementation[GroupedGemm]("aten:mm", gemm_objections, lambda p: Program(partial(grouped_gemm, p))),)

# The reference, in hidden's own type. Like a model written in PyTorch, it rounds after every operation.
MOE = (
    Implementation[Moe](
        "aten:mm", moe_objections, lambda p: Program(partial(moe.forward, p, narrowest=p.hidden.type.storage))
    ),
)
MOE_BACKWARD = (
    Implementation[MoeBackward](
        "aten:mm",
        lambda p: moe_objections(p.forward),
        lambda p: Program(partial(moe.backward, p, narrowest=p.forward.hidden.type.storage)),
    ),
)
