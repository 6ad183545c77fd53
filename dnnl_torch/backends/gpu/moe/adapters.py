"""The narrow products of low-rank adapters. The wide one, `thin @ b`, is a stage of the weights' own product."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import Tensor

from ....core import dispatch
from ....core.chain import Step
from ....core.errors import Unimplemented
from ....core.request import table
from ....core.spec import Spec
from ....formats.stored import Stored
from ....problems.factor import Factor
from ....problems.lora import Adapter, Lora
from ....problems.moe import Moe
from ....problems.walk import Walk
from ..gemm import choose
from ..gemm.product import Product, Tensors
from ..walk import plan as walks
from .buffers import routed, row_buffer

Factors = tuple[Tensor, Tensor] | tuple[None, None]


def _as_read(p: Moe, factor: Spec, order: tuple[int, ...]) -> Spec:
    """Tensor cores want hidden's type, and loads want a dense dimension. PEFT's B has the experts fastest."""
    is_fit = factor.type is p.hidden.type and 1 in factor.strides[1:]
    return factor if is_fit else Spec.dense(factor.shape, p.hidden.type, p.device, order)


def as_read(p: Moe, adapter: Adapter | None) -> Adapter | None:
    """With its factors as `plan_factors` gives them. A copy has the rank fastest."""
    return adapter and Adapter(_as_read(p, adapter.a, (0, 1, 2)), _as_read(p, adapter.b, (0, 2, 1)), adapter.scale)


def _plan_copy(new: Spec, old: Spec) -> Callable[[Tensor], Tensor]:
    if new is old:
        return lambda factor: factor
    chosen, declined = dispatch.choose(walks.IMPLEMENTATIONS, walk := Walk(new, old))
    if chosen is None:
        raise Unimplemented(f"no kernel copies an adapter's factor\n{table(declined)}")
    copy, allocate = chosen.plan(walk).run, new.allocator()

    def run(factor: Tensor) -> Tensor:
        copy(result := allocate(), factor)
        return result

    return run


def plan_factors(p: Moe, adapter: Adapter | None) -> Callable[[Lora[Tensor]], Factors]:
    if adapter is None or (read := as_read(p, adapter)) is None:
        return lambda lora: (None, None)
    copy_a, copy_b = _plan_copy(read.a, adapter.a), _plan_copy(read.b, adapter.b)
    return lambda lora: (None, None) if lora.a is None or lora.b is None else (copy_a(lora.a), copy_b(lora.b))


def thin_product(p: Moe, src: Spec, factor: Spec, scale: float, gather: int = 0) -> Product:
    """`scale * (src @ factor)`, for each row."""
    product = routed(p, src, Factor(factor), row_buffer(p, factor.shape[2]))
    return dataclasses.replace(product, chain=(Step("eltwise", "linear", scale),), gather=gather)


class Thin:
    """Makes the rows of a `thin_product`. Without a product it gives None."""

    def __init__(self, step: str, product: Product | None) -> None:
        program = choose.plan_step(step, product) if product else None
        self._multiply, self.kernels = program.run if program else None, program.kernels if program else ()
        self._allocate = product.dst.allocator() if product else None

    def __call__(self, src: Tensor | None, factor: Tensor | None, routing: Tensor) -> Tensor | None:
        if self._multiply is None or self._allocate is None or src is None or factor is None:
            return None
        self._multiply(Tensors(thin := self._allocate(), Stored(src), Stored(factor), routing))
        return thin
