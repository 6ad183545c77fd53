"""The launches of the kernel's two forms."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from .....core.spec import Spec
from .....core.types import E4M3, F32
from ..arithmetic import arithmetic
from ..product import LINE_BITS, ROUND, Multiply, Product, Tile
from . import readers, tiles

COUNTERS = 1024  # So many tiles can be cut along K.
TMA_ROWS = 128  # A taller tile is loaded in parts, of which a group's last tile may skip some.


@dataclass(frozen=True)
class Schedule:
    """The kernel's `W`."""

    reader: readers.Reader
    by_warpgroup: bool  # Hopper's instruction, or the one that every GPU has.
    least_rows: int
    promotes: bool  # Each round's products are scaled and added in f32.
    shifts_sums: bool  # From one block's unit to the next's, as triton_kernels/gemm/rounding.py describes.
    span: int
    orders_dst: bool
    is_persistent: bool
    is_transposed: bool
    overlaps_steps: bool  # A step's last product runs on into the next.

    @property
    def launches_dependents(self) -> bool:
        """Launched early, the next product's blocks would crowd onto the first multiprocessors that fall idle."""
        return not self.orders_dst


def _promotes(p: Product) -> bool:
    how = arithmetic(p)
    return (how.scales_steps and not p.rounds_weights) or how.operand is E4M3


def _overlaps_steps(p: Product) -> bool:
    """Codes that need no decoding are multiplied from the very registers that the next step loads."""
    return p.gpu.capability == 90 and p.src.data.type.bits == 16 and not tiles.is_persistent(p)


def _plan_persistent(p: Product, tile: Tile, schedule: Schedule) -> Multiply:
    from .....triton_kernels.gemm.quantized.persistent import quantized_persistent
    from ...launch import TmaDescriptors, constants
    from ..arguments import bind, options, sizes

    (_, m, k, _), c = p.sizes, options(p, tile, arithmetic(p))
    both = dataclasses.replace(c, columns=2 * c.columns)
    s = sizes(p, tile)._replace(column_tiles=tiles.column_tiles(p, both.columns))
    launch = bind(
        quantized_persistent, p.gpu.processors, p, s, c, W=constants(schedule), D=constants(both), maxnreg=168
    )
    line = LINE_BITS // p.src.data.type.bits
    lines = Spec.dense((math.ceil(k / ROUND) * ROUND // line * m, line), p.src.data.type, p.device)
    src = TmaDescriptors(lines, (min(tile.rows, TMA_ROWS), line), gluon=True)
    return lambda t: launch(t, src(t.src.data))


def _plan_blocks(p: Product, tile: Tile, schedule: Schedule) -> Multiply:
    from .....triton_kernels.gemm.quantized.blocks import quantized_blocks
    from ...launch import constants
    from ..arguments import bind, options, sizes

    c, s = options(p, tile, arithmetic(p)), sizes(p, tile)._replace(column_tiles=tiles.column_tiles(p, tile.columns))
    most_tiles, all_steps = p.most_row_tiles(tile.rows) * s.column_tiles, math.ceil(p.sizes.k / tile.depth)
    steps = math.ceil(all_steps / (tiles.slices(p, tile) if most_tiles <= COUNTERS else 1))
    slices = math.ceil(all_steps / steps)
    launch = bind(quantized_blocks, most_tiles * slices, p, s, c, slices=slices, steps=steps, W=constants(schedule))
    if slices == 1:
        return lambda t: launch(t, None)
    new_partials = Spec.dense((most_tiles * slices, c.width, c.rows), F32, p.device).allocator()
    return lambda t: launch(t, new_partials())


def variant(p: Product, tile: Tile) -> str:
    """For `explain`."""
    form = "persistent" if tiles.is_persistent(p) else "blocks"
    return (
        f"{tile.rows}x{tile.columns * p.strips}x{tile.depth} {arithmetic(p).operand} from {p.weights.data.type}, {form}"
    )


def plan(p: Product, tile: Tile) -> Multiply:
    schedule = Schedule(
        reader=readers.reader(p),
        by_warpgroup=p.gpu.capability == 90,
        least_rows=tiles.least_rows(p, tile),
        promotes=_promotes(p),
        shifts_sums=p.rounds_weights,
        span=tiles.span(p),
        orders_dst=p.ordered_dst,
        is_persistent=tiles.is_persistent(p),
        is_transposed=readers.is_transposed(p),
        overlaps_steps=_overlaps_steps(p),
    )
    return (_plan_persistent if schedule.is_persistent else _plan_blocks)(p, tile, schedule)
