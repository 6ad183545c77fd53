"""grouped_gemm on Triton."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from ...core.dispatch import Implementation, Run
from ...core.errors import Reason
from ...core.products import GroupedGemm
from . import device, gemm
from .gemm.product import Kernel, Product, Tensors

LONGEST_CHAIN = 8
"""Each step is compiled into every tile's epilogue, beside sums that fill the registers."""


def _objections(kernel: Kernel, p: GroupedGemm) -> Iterator[str]:
    if absent := list(device.objections(p.device)):
        yield from absent
        return
    yield from gemm.objections(kernel, Product(**vars(p)))
    if len(p.chain) > LONGEST_CHAIN:
        yield f"{Reason.POST_OPS}: there are {len(p.chain)}, and {LONGEST_CHAIN} is the most that are fused"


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
