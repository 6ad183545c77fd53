"""grouped_gemm on Triton."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from torch import Tensor

from ...core.dispatch import Implementation, Run
from ...problems.products import GroupedGemm
from . import device, gemm
from .gemm.product import Kernel, Product, Tensors


def _objections(kernel: Kernel, p: GroupedGemm) -> Iterable[str]:
    return list(device.objections(p.device)) or gemm.objections(kernel, Product(**vars(p)))


def _plan(kernel: Kernel, p: GroupedGemm) -> Run:
    multiply = gemm.plan(Product(**vars(p)), kernel)

    def run(
        dst: Tensor,
        src: Tensor,
        weights: Tensor,
        offsets: Tensor,
        bias: Tensor | None,
        src_scales: Tensor | None,
        weight_scales: Tensor | None,
        src_zero_points: Tensor | None,
        weight_zero_points: Tensor | None,
        operands: Sequence[Tensor] | None,
    ) -> None:
        factors = (src, src_scales, src_zero_points), (weights, weight_scales, weight_zero_points)
        multiply(Tensors(dst, *factors, offsets, bias, None, tuple(operands or ())))

    return run


IMPLEMENTATIONS = tuple(
    Implementation(kernel.name, functools.partial(_objections, kernel), functools.partial(_plan, kernel))
    for kernel in gemm.KERNELS
)
