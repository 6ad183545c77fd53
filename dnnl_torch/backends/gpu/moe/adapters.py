"""The narrow products of low-rank adapters. The wide one, `thin @ b`, is a stage of the weights' own product."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import Tensor

from ....core.chain import Step
from ....core.spec import Spec
from ....formats.stored import Stored
from ....problems.factor import Factor
from ....problems.lora import Adapter, Lora
from ....problems.moe import Moe
from ..gemm import choose
from ..gemm.product import Product, Tensors
from .buffers import routed, row_buffer

Factors = tuple[Tensor, Tensor] | tuple[None, None]


def _as_read(p: Moe, factor: Spec, order: tuple[int, ...]) -> Spec:
    """Tensor cores want hidden's type, and loads want a dense dimension. PEFT's B has the experts fastest."""
    is_fit = factor.type is p.hidden.type and 1 in factor.strides[1:]
    return factor if is_fit else Spec.dense(factor.shape, p.hidden.type, p.device, order)


def as_read(p: Moe, adapter: Adapter | None) -> Adapter | None:
    """With its factors as `plan_factors` gives them. A copy has the rank fastest."""
    return adapter and Adapter(_as_read(p, adapter.a, (0, 1, 2)), _as_read(p, adapter.b, (0, 2, 1)), adapter.scale)


def plan_factors(p: Moe, adapter: Adapter | None) -> Callable[[Lora[Tensor]], Factors]:
    if adapter is None or (read := as_read(p, adapter)) is None:
        return lambda lora: (None, None)
    new_a, new_b = (new.allocator() if new is not old else None for new, old in zip(read[:2], adapter, strict=False))

    def factors(lora: Lora[Tensor]) -> Factors:
        a, b, _ = lora
        assert a is not None and b is not None
        return new_a().copy_(a) if new_a else a, new_b().copy_(b) if new_b else b

    return factors


def thin_product(p: Moe, src: Spec, factor: Spec, scale: float, gather: int = 0) -> Product:
    """`scale * (src @ factor)`, for each row."""
    product = routed(p, src, Factor(factor), row_buffer(p, factor.shape[2]))
    return dataclasses.replace(product, chain=(Step("eltwise", "linear", scale),), gather=gather)


class Thin:
    """Makes the rows of a `thin_product`. Without a product it gives None."""

    def __init__(self, step: str, product: Product | None) -> None:
        self._multiply, self.kernels = choose.plan_step(step, product) if product else (None, ())
        self._allocate = product.dst.allocator() if product else None

    def __call__(self, src: Tensor | None, factor: Tensor | None, routing: Tensor) -> Tensor | None:
        if self._multiply is None or self._allocate is None or src is None or factor is None:
            return None
        self._multiply(Tensors(thin := self._allocate(), Stored(src), Stored(factor), routing))
        return thin
