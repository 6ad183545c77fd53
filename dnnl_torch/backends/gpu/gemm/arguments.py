"""A product and a tile as the arguments that all GEMM kernels share. Importing this imports Triton."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, make_dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core import faults
from ....core.spec import Spec
from ....core.types import E8M0, F32, S8, DataType
from ....problems.products import Factor, Gate
from .. import chain
from ..launch import Launch, constants, triton_type
from .arithmetic import FP8, Arithmetic, Side, is_exact
from .product import Product, Tensors, Tile

PROMOTION_DEPTH = 128
"""Hopper adds fp8 products with fewer bits than f32 has, so its sums move to f32 this often."""

FEWEST_LANES = 128
"""Models with up to this many experts share their compiled kernels."""

Strides = tuple[int, int, int]


class Sizes(NamedTuple):
    """The kernels' `s`. Strides go by group, by outer index and by inner index.

    A tuple of tuples ends in None: without that, Triton 3.6 forgets the constants within them (any 1) at a branch.
    """

    groups: int
    whole: int  # Of M and K, the one that the offsets do not cut.
    columns: int
    column_tiles: int
    offsets: int  # Their stride.
    dst: Strides
    saved: Strides
    bias: Strides
    src: tuple[Strides | None, ...]  # Of the data, the scales and the zero points.
    weights: tuple[Strides | None, ...]
    weights_across: tuple[Strides | None, ...]  # With K as the outer index.
    operands: tuple[int | None, ...]
    numbers: tuple[float, ...]
    mailbox: Tensor
    end: None = None


GateOptions = make_dataclass("GateOptions", [*Gate._fields, "limited", "fast"], frozen=True)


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
    cuts_k: bool
    even_k: bool
    routed: bool
    gather: int
    src: Side
    weights: Side
    weights_across: Side
    operand: Any
    accumulator: Any
    precision: str
    imprecise_depth: int | None
    stepwise: bool  # Each step's product is added to the sums in f32, by the kernel itself.
    exact: bool
    gate: Any  # GateOptions, or None.
    steps: tuple[str | int, ...]
    fast: bool
    overlap: bool

    @property
    def gated(self) -> bool:
        return bool(self.strips == 2)

    @property
    def width(self) -> int:
        """The weights' columns in a tile."""
        return self.columns * self.strips

    @property
    def copies(self) -> bool:
        """Whether Hopper's loader has more to fetch than TMA can."""
        return bool(self.gather or self.src.scaled == "step" or self.weights.scaled == "step")

    @property
    def chained(self) -> bool:
        return bool(self.steps)

    @property
    def clears_tail(self) -> bool:
        return not self.routed and not self.cuts_k


def gate_options(gate: Gate, result: DataType) -> Any:
    return GateOptions(*gate, limited=math.isfinite(gate.limit), fast=result.bits <= 16)


def _strides(spec: Spec | None) -> Strides:
    """4-bit codes are addressed by the byte."""
    if spec is None:
        return 0, 0, 0
    by_group, outer, inner = (0, *spec.strides)[-3:]
    if spec.type.bits == 4:
        return by_group // 2, (outer + 1) // 2, (inner + 1) // 2
    return by_group, outer, inner


def _factor_strides(factor: Factor) -> tuple[Strides | None, ...]:
    return *map(_strides, factor[:3]), None


def sizes(p: Product, tile: Tile) -> Sizes:
    groups, m, k, n = p.sizes
    numbers = chain.arguments(p.chain, p.dst.type).numbers
    return Sizes(
        groups,
        m if p.cuts_k else k,
        n,
        max(triton.cdiv(n, tile.columns), 1),
        p.offsets.strides[0],
        _strides(p.dst),
        _strides(p.saved),
        _strides(p.bias),
        _factor_strides(p.src),
        _factor_strides(p.weights.mT),
        _factor_strides(p.weights),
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
        cuts_k=p.cuts_k,
        even_k=not p.cuts_k and k % tile.depth == 0,
        routed=p.routed,
        gather=p.gather,
        src=how.src,
        weights=how.weights,
        weights_across=how.weights.across,
        operand=triton_type(how.operand),
        accumulator=tl.int32 if how.operand is S8 else tl.float32,
        precision="tf32" if p.tf32 and how.operand is F32 and p.gpu.backend == "cuda" else "ieee",
        imprecise_depth=min(tile.depth, PROMOTION_DEPTH) if how.operand in FP8 and not how.scales_steps else None,
        stepwise=how.scales_steps,
        exact=is_exact(p),
        gate=p.gate and gate_options(p.gate, p.dst.type),
        steps=steps,
        fast=fast,
        overlap=p.gpu.overlaps_launches,
    )


def _typed(factor: Factor, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        spec and tensor.view(torch.uint8 if spec.type is E8M0 else spec.type.storage)
        for spec, tensor in zip(factor[:3], tensors, strict=True)
    )


def _retype(p: Product, t: Tensors) -> Tensors:
    return t._replace(src=_typed(p.src, t.src), weights=_typed(p.weights, t.weights))


def bind(kernel: Any, blocks: int, p: Product, s: Sizes, c: Options, **others: Any) -> Launch:
    """A launch that takes the call's `Tensors` first."""
    _, m, k, _ = p.sizes
    if "cut" in kernel.arg_names:
        others["cut"] = k if p.cuts_k else m
    others = {"num_warps": c.warps, "num_stages": c.stages, **p.gpu.overlap_option, **others}
    return Launch(kernel, (max(blocks, 1),), p.device, functools.partial(_retype, p), s=s, C=constants(c), **others)
