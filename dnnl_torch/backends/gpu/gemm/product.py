"""A grouped GEMM with the options that moe adds, and what a kernel for it consists of."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ....core.spec import Spec
from ....core.types import DataType
from ....formats.stored import Stored
from ....problems.activation import Gate
from ....problems.grouped_gemm import GemmSizes, GroupedGemm
from ..device import Gpu, gpu_for

NARROW = 32
ROUND = 128
"""Ordered rows are as long as a multiple of this."""
LINE_BITS = 1024
"""They lie in lines of this size."""


@dataclass(frozen=True)
class Product(GroupedGemm):
    gate: Gate | None = None  # Applied to the sums. If it is gated, dst has half the weights' columns.
    saved: Spec | None = None  # Where the sums go before the gate.
    routed: bool = False  # The offsets are the end of moe's routing, and rows of no group may stay unwritten.
    gather: int = 0  # Top k, if src (with a ragged K, the weights) is moe's tokens, to be read through the routing.
    rounded_to: DataType | None = None  # If dst is an f32 intermediate: the type of the result that it goes into.
    low_rank: Spec | None = None  # [G, r, N]. Dense thin rows of its type, times this, are added before the gate.
    ids: Spec | None = None  # If the offsets are moe's expert ids instead. Rows are then its slots, unsorted.
    ordered_src: bool = False  # It lies as triton_kernels/gemm/ordered.py describes, whatever its spec says.
    ordered_dst: bool = False
    dst_scales: Spec | None = None  # [blocks, rows], if dst is quantized by blocks for the next product.
    rounds_weights: bool = False  # To s8, as triton_kernels/gemm/rounding.py describes.

    @property
    def sizes(self) -> GemmSizes:
        """M and N are dst's."""
        return GemmSizes(super().sizes.groups, self.dst.shape[-2], self.src.data.shape[1], self.dst.shape[-1])

    @property
    def rows(self) -> int:
        """Of sums. moe's last product may add up each token's as it stores them."""
        return self.ids.numel if self.ids else self.sizes.m

    @property
    def strips(self) -> int:
        """A strip is a run of the weights' columns. With a gate, two of them make one of dst's."""
        return 2 if self.gate and self.gate.gated else 1

    @property
    def is_ordered(self) -> bool:
        return self.ordered_src or self.ordered_dst

    @property
    def has_one_kernel(self) -> bool:
        """Whether it hands rows to or from a neighbour in a way that only one kernel knows."""
        return self.is_ordered or bool(self.dst_scales)

    @property
    def is_narrow(self) -> bool:
        """Whether dst would fill little of a usual tile, as with an adapter's products."""
        _, m, _, n = self.sizes
        return n <= NARROW or (self.ragged_k and m <= NARROW)

    @property
    def mean_rows(self) -> float:
        """Rows of dst for a group."""
        groups, m, _, _ = self.sizes
        return m if self.ragged_k else m / groups

    def most_row_tiles(self, rows: int) -> int:
        """Whatever the offsets, those past the last included."""
        groups, m, _, _ = self.sizes
        return groups * math.ceil(m / rows) if self.ragged_k or self.offsets is None else min(m // rows + groups + 1, m)

    @property
    def gpu(self) -> Gpu:
        return gpu_for(self.device)


def ordered_buffer(rows: Spec) -> Spec:
    """Room for `rows` as ordered ones, and for a tile of 256 to read past their end."""
    count, depth = rows.shape
    size = count * math.ceil(depth / ROUND) * ROUND + 256 * LINE_BITS // rows.type.bits
    return Spec.dense((size,), rows.type, rows.device)


class Tensors(NamedTuple):
    """A call's tensors, as kernels take them."""

    dst: Tensor
    src: Stored[Tensor]
    weights: Stored[Tensor]
    offsets: Tensor | None
    bias: Tensor | None = None
    saved: Tensor | None = None
    operands: tuple[Tensor, ...] = ()
    thin: Tensor | None = None
    factor: Tensor | None = None  # The product's `low_rank`.
    routing_weights: Tensor | None = None  # For a kernel that sums over each token's experts.
    dst_scales: Tensor | None = None


class Tile(NamedTuple):
    rows: int
    columns: int  # Of dst.
    depth: int
    warps: int
    stages: int
    swap: bool = False  # The weights take the tensor cores' wide side.


Multiply = Callable[[Tensors], None]


class Stage(NamedTuple):
    """Work around a product's kernel, which leaves a simpler product."""

    kernel: str  # The name of its own, if it launches one.
    rest: Callable[[Product], Product | None]  # None where it does not apply.
    around: Callable[[Product, Product, Multiply], Multiply] = lambda p, rest, multiply: multiply


class GemmKernel(NamedTuple):
    """Its functions are given the product that its stages leave."""

    name: str
    objections: Callable[[Product], Iterable[str]]
    tile: Callable[[Product], Tile]
    plan: Callable[[Product, Tile], Multiply]
    variant: Callable[[Product, Tile], str]
    stages: tuple[Stage, ...] | None = None  # If they are not the usual ones.
    is_gluon: bool = False
