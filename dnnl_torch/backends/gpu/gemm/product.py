"""A grouped GEMM with the options that moe adds, and what a kernel for it consists of."""

from __future__ import annotations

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


@dataclass(frozen=True)
class Product(GroupedGemm):
    gate: Gate | None = None  # Applied to the sums. If it is gated, dst has half the weights' columns.
    saved: Spec | None = None  # Where the sums go before the gate.
    routed: bool = False  # The offsets are the end of moe's routing, and rows of no group may stay unwritten.
    gather: int = 0  # Top k, if src is moe's tokens and the routing says which one each row is.
    rounded_to: DataType | None = None  # If dst is an f32 intermediate: the type of the result that it goes into.
    low_rank: Spec | None = None  # [G, r, N]. Dense thin rows of its type, times this, are added before the gate.

    @property
    def sizes(self) -> GemmSizes:
        """M and N are dst's."""
        return GemmSizes(super().sizes.groups, self.dst.shape[-2], self.src.data.shape[1], self.dst.shape[-1])

    @property
    def strips(self) -> int:
        """A strip is a run of the weights' columns. With a gate, two of them make one of dst's."""
        return 2 if self.gate and self.gate.gated else 1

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

    @property
    def gpu(self) -> Gpu:
        return gpu_for(self.device)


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


class Tile(NamedTuple):
    rows: int
    columns: int  # Of dst.
    depth: int
    warps: int
    stages: int
    swap: bool = False  # The weights take the tensor cores' wide side.


Multiply = Callable[[Tensors], None]


class GemmKernel(NamedTuple):
    name: str
    objections: Callable[[Product], Iterable[str]]
    tile: Callable[[Product], Tile]
    plan: Callable[[Product, Tile], Multiply]
