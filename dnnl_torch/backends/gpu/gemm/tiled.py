"""Plans for the pointer kernel, which takes whatever the others leave."""

from __future__ import annotations

from ....core.types import F32
from ..rounding import power_of_two
from . import arithmetic
from .product import GemmKernel, Multiply, Product, Tile

LONG_K = 1024
_FOR_OLDER_GPUS = Tile(128, 128, 64, 4, 3, swap=True)
"""For many rows of 16 bits, by `mma.sync` and within 99 KiB. Its columns are the weights'."""


def _decoding(k: int, paired: bool) -> tuple[int, int, int]:
    """Columns, depth and warps for few rows of decoded weights."""
    if k <= LONG_K:
        return 32, 128, 1 if paired else 2
    return (16, 512, 1) if paired and k % 512 == 0 else (32, 256, 2)


def _dense_tile(p: Product, rows: int, how: arithmetic.Arithmetic) -> Tile:
    """One group has few tiles. They are narrow, to reach every multiprocessor, and deep, to keep loads in flight."""
    columns = power_of_two(p.sizes.n / p.gpu.processors / 2, 16, 64)
    depth = min(4096 // p.weights.data.type.bits if rows == 16 else 128, 512, how.step_limit)
    return Tile(rows, columns, depth, columns // 16, 4, swap=True)


def _tile(p: Product) -> Tile:
    how = arithmetic.arithmetic(p)
    rows, long_k = power_of_two(2 * p.mean_rows, 16, 128), p.sizes.k > LONG_K
    if how.operand is F32:
        return _fitted(p, Tile(min(rows, 64), 64, 32, 4, 3))
    if p.offsets is None and rows <= 64:
        return _fitted(p, _dense_tile(p, rows, how))
    if p.is_narrow and not (how.decodes or how.scales_steps or p.gate):  # Bound by reading the larger factor.
        columns = power_of_two(p.sizes.n, 16, 64)
        return _fitted(p, Tile(min(rows, 64), columns, 128, 4, 3, swap=columns > rows))
    if how.decodes and rows == 16 and p.gpu.backend == "cuda":
        # With under four warps Triton takes the older instruction, and reads codes from shared memory in wider pieces.
        columns, depth, warps = _decoding(p.sizes.k, how.weights.paired)
        depth = min(depth, how.step_limit)
        return _fitted(p, Tile(power_of_two(2 * p.mean_rows, 8, 16), columns, depth, warps, 3, swap=True))
    if rows <= 64:  # Bound by reading the weights: many narrow, deep tiles.
        depth = min(256 if long_k and how.operand.bits == 8 else 128, how.step_limit)
        return _fitted(p, Tile(rows, 64, depth, 4, 3 if rows == 64 or depth == 256 or how.decodes else 4, swap=True))
    fills_it = not p.ragged_k and p.sizes.n * p.strips >= _FOR_OLDER_GPUS.columns  # A ragged K's masks would spill.
    if how.operand.bits == 16 and not how.decodes and fills_it and p.gpu.capability in (80, 86, 89, 120):
        return _FOR_OLDER_GPUS._replace(
            columns=_FOR_OLDER_GPUS.columns // p.strips, depth=min(_FOR_OLDER_GPUS.depth, how.step_limit)
        )
    depth = min(1024 // how.operand.bits, how.step_limit)
    return _fitted(
        p, Tile(rows, 64, depth, 4, 3, swap=True) if how.decodes else Tile(rows, 128 // p.strips, depth, 8, 3)
    )


def _fitted(p: Product, tile: Tile) -> Tile:
    """With no more depth and stages than shared memory holds. One stage's worth is left for layout changes."""
    bits = tile.rows * max(p.src.data.type.bits, 8) + tile.columns * p.strips * max(p.weights.data.type.bits, 8)
    stages = p.gpu.shared_memory // (bits * tile.depth // 8) - 1
    if stages < 3 and tile.depth > arithmetic.SHALLOWEST_STEP:
        return _fitted(p, tile._replace(depth=tile.depth // 2))
    return tile._replace(stages=min(tile.stages, stages))


def _plan(p: Product, tile: Tile) -> Multiply:
    from ....triton_kernels.gemm.tiled import tiled
    from .arguments import bind, options, sizes

    s = sizes(p, tile)
    return bind(tiled, p.most_row_tiles(tile.rows) * s.column_tiles, p, s, options(p, tile, arithmetic.arithmetic(p)))


TILED = GemmKernel("triton:tiled", arithmetic.objections, _tile, _plan, arithmetic.variant)
