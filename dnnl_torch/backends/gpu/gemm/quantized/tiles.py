"""How a product is cut up. A `Tile` here is one warpgroup's."""

from __future__ import annotations

import math

from ...rounding import power_of_two
from ..product import ROUND, Product, Tile
from .readers import RUN, is_transposed, reader

SHORTEST_SLICE = 1024
_WAVES = 1.1  # K is cut until the blocks make so many, if they would not otherwise.


def span(p: Product) -> int:
    """The depth whose tables are loaded at once. It is less where they would take many registers, or a stage's room."""
    how = reader(p)
    is_large = p.src.data.type.bits == 16 and (how.words > 1 or how.depth < RUN) and p.mean_rows > 16
    return 256 if is_transposed(p) or is_large else 512


def column_tiles(p: Product, columns: int) -> int:
    """An ordered dst has zeros to the end of a round."""
    return math.ceil((math.ceil(p.sizes.n / ROUND) * ROUND if p.ordered_dst else p.sizes.n) / columns)


def _likely_tiles(p: Product, rows: int, columns: int) -> int:
    """If loads are even."""
    return min(p.sizes.groups, p.sizes.m) * math.ceil(p.mean_rows / rows) * column_tiles(p, columns)


def _is_undecoded(p: Product) -> bool:
    """Whether tensor cores take the codes as they are."""
    return p.src.data.type is p.weights.data.type


def is_persistent(p: Product) -> bool:
    """For many rows. With middling ones it is chosen where blocks of their own would leave a thin second wave."""
    waves = _likely_tiles(p, 128, 256 // p.strips) / p.gpu.processors
    suits = p.mean_rows > 32 or (p.mean_rows > 16 and waves < 1.5)
    return p.gpu.capability == 90 and not (_is_undecoded(p) or is_transposed(p)) and suits and waves > 0.6


def _best(p: Product) -> Tile:
    """With the weights' columns. Its rows cover twice the mean load, as loads are uneven."""
    rows = power_of_two(min(max(2 * p.mean_rows, 16), p.sizes.m), 8, 128)
    if is_transposed(p):
        return Tile(min(max(rows, 16), 128 if p.gpu.capability == 90 else 64), 128, 64, 4, 5)
    if is_persistent(p):  # Rows of bytes leave room for a taller tile, in which a decoded weight serves more of them.
        return Tile(256, 64, 128, 4, 5) if p.rounds_weights else Tile(128, 128, 128, 4, 4)
    is_bytes = _is_undecoded(p)  # There may be two sets of sums, and room for half the columns.
    if rows <= 32:  # Bound by reading the weights: narrow tiles, with long runs of each column, four to a processor.
        return Tile(rows, 64, 256 if is_bytes else 1024 // p.weights.data.type.bits, 4, 3 if rows <= 16 else 2)
    return Tile(64, 64, 128, 4, 4) if is_bytes else Tile(64, 128, 128, 4, 3)


def _spare_bytes(p: Product) -> int:
    """Shared memory beside the stages and the entries. A block of its own transposes its results where those were."""
    barriers = 1024
    if not is_persistent(p):
        return barriers
    shifts = 5120 if p.rounds_weights else 0
    saves_pairs = p.saved and p.gate and p.gate.interleaved
    return barriers + shifts + 1024 * (32 if p.dst.type.bits != 16 else 16 if saves_pairs else 8)


def tile(p: Product) -> Tile:
    """With no more stages than shared memory holds beside the tables' entries."""
    best, how = _best(p), reader(p)
    width = 2 * best.columns if is_persistent(p) else best.columns
    stage = (best.rows * p.src.data.type.bits + width * how.bits) * best.depth // 8
    stages = (p.gpu.shared_memory - _spare_bytes(p) - 4 * how.words * width * span(p) // how.depth) // stage
    return best._replace(columns=best.columns // p.strips, stages=min(best.stages, stages), swap=True)


def least_rows(p: Product, tile: Tile) -> int:
    """At a group's end a tile halves its rows while they cover it, down to this. Each size is compiled apart."""
    return max(tile.rows // (4 if is_persistent(p) and (p.mean_rows <= 64 or tile.rows > 128) else 2), 8)


def slices(p: Product, tile: Tile) -> int:
    """Of K, so that the blocks fill the processors."""
    room = p.gpu.processors * 256 // (tile.columns * p.strips)
    wanted = min(int(_WAVES * room / _likely_tiles(p, tile.rows, tile.columns)), p.sizes.k // SHORTEST_SLICE)
    return 1 if is_transposed(p) or p.rounds_weights else max(wanted, 1)
