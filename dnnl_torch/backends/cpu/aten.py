"""Grouped GEMM on PyTorch's own products, which use AMX for bf16 where our kernels have only vectors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...core.dispatch import Implementation
from ...core.errors import Reason
from ...core.products import GroupedGemm
from ...core.types import BF16, FLOATS
from ..reference.grouped_gemm import spans_of
from . import isa

AMX_ROWS = 32
"""From so many rows for each group on, AMX repays PyTorch's copy of the weights."""


def objections(p: GroupedGemm) -> Iterator[str]:
    if p.device.type != "cpu":
        yield f"{Reason.ENGINE}: the operands are on {p.device}"
    types = {spec.type for spec in (p.src.data, p.weights.data, p.dst, p.bias) if spec}
    if len(types) > 1 or not types <= set(FLOATS):
        yield f"{Reason.DATATYPE}: the operands are not all f32, all bf16 or all f16"
    if p.src.scales or p.weights.scales or p.chain:
        yield f"{Reason.ATTRIBUTE}: scales and post-ops would follow a rounding"
    groups, m, k, _ = p.sizes
    if "amx_bf16" not in isa.FEATURES or types != {BF16} or (k if p.cuts_k else m) < AMX_ROWS * groups:
        yield f"{Reason.HEURISTIC}: PyTorch is faster only in bf16 on AMX, with {AMX_ROWS} rows for each group"


def run(p: GroupedGemm, dst: Tensor, src: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor | None, *_: object) -> None:
    spans = spans_of(offsets.tolist(), p.sizes[2 if p.cuts_k else 1])
    dst, src, weights = p.dst.view(dst), p.src.data.view(src), p.weights.data.view(weights)
    with torch.no_grad():
        for group, span in enumerate(spans):
            if p.cuts_k:
                torch.mm(src[:, span], weights[span], out=dst[group])
            elif span.start < span.stop and bias is None:
                torch.mm(src[span], weights[group], out=dst[span])
            elif span.start < span.stop and bias is not None:
                torch.addmm(bias[group], src[span], weights[group], out=dst[span])
        if not p.cuts_k:
            dst[spans[-1].stop :] = 0


IMPLEMENTATIONS = (Implementation[GroupedGemm]("aten:mm", objections, lambda p: partial(run, p)),)
