"""grouped_gemm on Triton."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from torch import Tensor

from ...core.dispatch import Implementation, Program
from ...problems.grouped_gemm import GroupedGemm, GroupedGemmCall
from . import device
from .gemm import choose
from .gemm.product import Product, Tensors


def _objections(kernel: Implementation[Product], p: GroupedGemm) -> Iterable[str]:
    return list(device.objections(p.device)) or kernel.objections(Product(**vars(p)))


def _plan(kernel: Implementation[Product], p: GroupedGemm) -> Program:
    multiply, kernels = kernel.plan(Product(**vars(p)))

    def run(dst: Tensor, call: GroupedGemmCall[Tensor]) -> None:
        operands = tuple(call.chain.post_operands or ())
        multiply(Tensors(dst, call.src, call.weights, call.offsets, call.bias, None, operands))

    return Program(run, kernels)


IMPLEMENTATIONS = tuple(
    Implementation(kernel.name, functools.partial(_objections, kernel), functools.partial(_plan, kernel))
    for kernel in choose.IMPLEMENTATIONS
)
