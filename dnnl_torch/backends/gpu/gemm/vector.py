"""Plans for the kernels that take a row at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ....core.errors import Reason
from ..rounding import power_of_two
from . import arithmetic
from .product import GemmKernel, Multiply, Product, Tile

if TYPE_CHECKING:
    from triton import JITFunction

    from ..launch import Launch

MOST_ROWS = 16
"""Rows of one group each read its weights, so this pays only while few of them meet."""
MOST_DECODED = 1 << 25
LONG_K = 2048
"""A block waits for memory at each step, so past this it takes deeper ones."""


def objections(p: Product) -> Iterator[str]:
    yield from arithmetic.objections(p)
    groups, m, k, n = p.sizes
    if p.ragged_k or not arithmetic.arithmetic(p).weights.k_major:
        yield f"{Reason.TAG}: K is ragged, or is not the weights' fastest dimension"
    if arithmetic.is_exact(p):
        yield f"{Reason.DATATYPE}: it adds in f32, and the result must be exact"
    if m > min(MOST_ROWS, max(groups // 4, 1)):
        yield f"{Reason.HEURISTIC}: {m} rows in {groups} groups share weights"
    if m * k * n > MOST_DECODED and p.weights.data.type.bits == 4:
        yield f"{Reason.HEURISTIC}: tensor cores leave more time for decoding {m * k * n} weights"


def tile(p: Product) -> Tile:
    """Small blocks, as many of them keep more loads in flight and end more evenly."""
    k, bits = p.sizes.k, p.weights.data.type.bits
    if bits <= 8:  # One warp reads 4 KiB at a step, so that a thread's piece of src serves several columns.
        depth = power_of_two(k / 2, 256, 4096 // bits)
        return Tile(1, 32768 // (bits * depth * p.strips), depth, 1, 1)
    if k % 1024 or (p.gate and p.gate.interleaved):  # Neighbours make a pair, so a strip needs two columns.
        return Tile(1, 8 // p.strips, 512, 4, 1) if k > LONG_K else Tile(1, 4 // p.strips, 256, 2, 1)
    return Tile(1, 1, 1024, 4, 1) if p.strips == 2 else Tile(1, 8, 512, 4, 1)


def summing_tile(p: Product, top_k: int) -> Tile:
    """For a block that reads all of a token's experts side by side."""
    k, rows = p.sizes.k, power_of_two(top_k, 1, MOST_ROWS)
    if k % 1024 == 0 and rows <= 2:
        return Tile(rows, 8 // rows, 1024, 2, 1)
    if k > LONG_K and rows <= 4 and p.weights.data.type.bits <= 8:
        return Tile(rows, 16 // rows, 1024, 4, 1)
    return Tile(rows, 16 // rows, 256, 2, 1)


def thin_tile(p: Product) -> Tile:
    """For an adapter's A, in any strides. It has few columns, so a block takes one, and much of K at once."""
    return Tile(1, 1, power_of_two(p.sizes.k, 256, 2048), 4, 1)


def bind(kernel: JITFunction, rows: int, p: Product, tile: Tile, **others: object) -> Launch:
    from . import arguments

    s, c = arguments.sizes(p, tile), arguments.options(p, tile, arithmetic.arithmetic(p, tensor_cores=False))
    return arguments.bind(kernel, rows * s.column_tiles, p, s, c, **others)


def variant(p: Product, tile: Tile) -> str:
    return arithmetic.variant(p, tile, tensor_cores=False)


def _plan(p: Product, tile: Tile) -> Multiply:
    from ....triton_kernels.gemm.vector import by_offsets

    return bind(by_offsets, p.sizes.m, p, tile)


def _sorted_objections(p: Product) -> Iterator[str]:
    yield from objections(p)
    if p.routed or not p.dst.numel:
        yield f"{Reason.SHAPE}: there are no rows, or they come from moe's routing"


VECTOR = GemmKernel("triton:vector", _sorted_objections, tile, _plan, variant)
