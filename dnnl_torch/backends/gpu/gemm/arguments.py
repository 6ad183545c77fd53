"""A product and a tile as the arguments that all GEMM kernels share. Importing this imports Triton."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core import faults
from ....core.spec import Spec
from ....core.types import E8M0, F32, S8, DataType
from ....formats.stored import Stored
from ....problems.activation import Gate
from ....problems.factor import Factor
from .. import chain
from ..device import gpu_for
from ..launch import Launch, constants, triton_type
from .arithmetic import FP8, Arithmetic, Side, is_exact
from .product import Product, Tensors, Tile

PROMOTION_DEPTH = 128
"""Hopper adds fp8 products with fewer bits than f32 has, so its sums move to f32 this often."""

FEWEST_LANES = 128
"""Models with up to this many experts share their compiled kernels."""


class Strides(NamedTuple):
    """Rows of src and dst, and columns of the weights, are `outer`."""

    group: int
    outer: int
    inner: int


class FactorStrides(NamedTuple):
    data: Strides
    scales: Strides
    zero_points: Strides
    further: tuple[Strides, Strides, Strides, None] | None  # Of second scales, float offsets and their scales.
    end: None = None


class Sizes(NamedTuple):
    """The kernels' `s`.

    A tuple of tuples ends in None: without that, Triton 3.6 forgets the constants within them (any 1) at a branch.
    """

    groups: int
    dense_size: int  # Of M and K, the one that the offsets do not cut.
    columns: int
    column_tiles: int
    offsets: int  # Their stride.
    dst: Strides
    saved: Strides
    bias: Strides
    src: FactorStrides
    weights: FactorStrides
    weights_across: FactorStrides  # With K as the outer index.
    factor: Strides | None
    operands: tuple[int | None, ...]
    numbers: tuple[float, ...]
    mailbox: Tensor
    end: None = None


@dataclass(frozen=True)
class GateOptions:
    """A `Gate` as device code takes it."""

    alg: str
    alpha: float
    beta: float
    gated: bool
    interleaved: bool
    limit: float
    up_offset: float
    squared: bool
    limited: bool
    fast: bool  # The result has too few bits to show an approximate exponential.


@dataclass(frozen=True)
class Options:
    """The kernels' `C`: all that they are compiled for."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swap: bool
    strips: int
    group_lanes: int
    ragged_k: bool
    even_k: bool
    routed: bool
    has_offsets: bool
    gather: int
    rank: int  # Of the low-rank term, or 0.
    src: Side
    weights: Side
    weights_across: Side
    operand: tl.dtype
    accumulator: tl.dtype
    precision: str
    imprecise_depth: int | None
    stepwise: bool  # Each step's product is added to the sums in f32, by the kernel itself.
    prefetches_weights: bool
    exact: bool
    gate: GateOptions | None
    steps: tuple[str | int, ...]
    fast: bool
    dependent_launch: bool

    @property
    def gated(self) -> bool:
        return bool(self.strips == 2)

    @property
    def width(self) -> int:
        """The weights' columns in a tile."""
        return self.columns * self.strips

    @property
    def chunk(self) -> int:
        """The depth that the quantized kernel decodes and multiplies at once: four registers of each column."""
        return int(512 // self.operand.primitive_bitwidth)

    @property
    def copies(self) -> bool:
        """Whether Hopper's producer has more to fetch than TMA can."""
        return bool(self.gather or self.src.scaled == "step" or self.weights.scaled == "step")

    @property
    def chained(self) -> bool:
        return bool(self.steps)

    @property
    def clears_tail(self) -> bool:
        return self.has_offsets and not self.routed and not self.ragged_k


def gate_options(gate: Gate, result: DataType) -> GateOptions:
    return GateOptions(**gate._asdict(), limited=math.isfinite(gate.limit), fast=result.bits <= 16)


def _strides(spec: Spec | None) -> Strides:
    """4-bit codes are addressed by the byte."""
    if spec is None:
        return Strides(0, 0, 0)
    by_group, outer, inner = (0, *spec.strides)[-3:]
    if spec.type.bits == 4:
        return Strides(by_group // 2, (outer + 1) // 2, (inner + 1) // 2)
    return Strides(by_group, outer, inner)


def _factor_strides(factor: Factor) -> FactorStrides:
    further = _strides(factor.second_scales), _strides(factor.float_offsets), _strides(factor.offset_scales), None
    usual = _strides(factor.data), _strides(factor.scales), _strides(factor.zero_points)
    return FactorStrides(*usual, further if factor.further_tables else None)


def sizes(p: Product, tile: Tile) -> Sizes:
    groups, m, k, n = p.sizes
    numbers = chain.arguments(p.chain, p.dst.type).numbers
    return Sizes(
        groups,
        m if p.ragged_k else k,
        n,
        max(triton.cdiv(n, tile.columns), 1),
        p.offsets.strides[0] if p.offsets else 0,
        _strides(p.dst),
        _strides(p.saved),
        _strides(p.bias),
        _factor_strides(p.src),
        _factor_strides(p.weights.mT),
        _factor_strides(p.weights),
        p.low_rank and _strides(p.low_rank.mT),
        chain.tile_strides(p.chain),
        tuple(1 if number == 1 else number for number in numbers),  # Triton compiles the integer in.
        faults.mailbox(),
    )


def options(p: Product, tile: Tile, how: Arithmetic) -> Options:
    groups, _, k, _ = p.sizes
    steps, _, fast = chain.arguments(p.chain, p.dst.type)
    return Options(
        *tile,
        strips=p.strips,
        group_lanes=triton.next_power_of_2(max(groups, FEWEST_LANES)),
        ragged_k=p.ragged_k,
        even_k=not p.ragged_k and k % tile.depth == 0,
        routed=p.routed,
        has_offsets=p.offsets is not None,
        gather=p.gather,
        rank=p.low_rank.shape[1] if p.low_rank else 0,
        src=how.src,
        weights=how.weights,
        weights_across=how.weights.across,
        operand=triton_type(how.operand),
        accumulator=tl.int32 if how.operand is S8 else tl.float32,
        precision="tf32" if p.tf32 and how.operand is F32 and p.gpu.backend == "cuda" else "ieee",
        imprecise_depth=min(tile.depth, PROMOTION_DEPTH) if how.operand in FP8 and not how.scales_steps else None,
        stepwise=how.scales_steps,
        prefetches_weights=False,
        exact=is_exact(p),
        gate=p.gate and gate_options(p.gate, p.dst.type),
        steps=steps,
        fast=fast,
        dependent_launch=p.gpu.has_dependent_launch,
    )


def typed(factor: Factor, stored: Stored[Tensor]) -> Stored[Tensor]:
    """Without the form, for whose text Triton would compile the kernel afresh. A compiled kernel ignores it."""
    specs = {"data": factor.data, **factor.tables}
    as_bytes = (E8M0,) if gpu_for(factor.data.device).has_fp8 else (E8M0, *FP8)
    types = {name: torch.uint8 if spec.type in as_bytes else spec.type.storage for name, spec in specs.items()}
    return Stored(**{name: getattr(stored, name).view(dtype) for name, dtype in types.items()}, form=None)  # type: ignore[arg-type]


def _retype(p: Product, t: Tensors) -> Tensors:
    return t._replace(src=typed(p.src, t.src), weights=typed(p.weights, t.weights))


def bind(kernel: triton.JITFunction, blocks: int, p: Product, s: Sizes, c: Options, **others: object) -> Launch:
    """A launch that takes the call's `Tensors` first. It has a block even with no rows, to check the offsets."""
    if "ragged_size" in kernel.arg_names:
        others["ragged_size"] = p.sizes.k if p.ragged_k else p.rows
    others = {"num_warps": c.warps, "num_stages": c.stages, **p.gpu.launch_options, **others}
    return Launch(kernel, (max(blocks, 1),), p.device, functools.partial(_retype, p), s=s, C=constants(c), **others)
