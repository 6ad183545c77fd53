"""What is done to a product around its kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ....core.request import Kernel
from . import dynamic, permutation
from .product import Multiply, Product, Stage, Tensors


def _transposed(p: Product) -> Product | None:
    """Kernels store along dst's columns. A weight gradient that lies the other way is made as its transpose."""
    if p.ragged_k and not p.gather and p.dst.strides[1] < p.dst.strides[2]:
        return dataclasses.replace(p, src=p.weights.mT, weights=p.src.mT, dst=p.dst.mT)
    return None


def _transposing(p: Product, rest: Product, multiply: Multiply) -> Multiply:
    return lambda t: multiply(Tensors(t.dst, t.weights, t.src, t.offsets))


USUAL = (
    Stage("", _transposed, _transposing),
    dynamic.UNQUANTIZED,
    *permutation.STAGES,
    dynamic.QUANTIZE,
)


class Staged(NamedTuple):
    stages: tuple[Stage, ...]  # Those that apply, outermost first.
    products: tuple[Product, ...]  # What each is given, and then what is left for the kernel.

    @property
    def launched(self) -> Product:
        return self.products[-1]

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(Kernel("src", stage.kernel) for stage in self.stages if stage.kernel)

    def around(self, multiply: Multiply) -> Multiply:
        """A plan for `launched` as one for the whole product."""
        for stage, p, rest in reversed(list(zip(self.stages, self.products, self.products[1:], strict=False))):
            multiply = stage.around(p, rest, multiply)
        return multiply


def staged(p: Product, stages: Sequence[Stage] | None = None) -> Staged:
    used, products = [], [p]
    for stage in stages or USUAL:
        if rest := stage.rest(products[-1]):
            used.append(stage)
            products.append(rest)
    return Staged(tuple(used), tuple(products))
