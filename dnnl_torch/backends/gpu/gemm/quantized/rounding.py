"""The stages that take `w4a8` to 8-bit tensor cores, as triton_kernels/gemm/rounding.py describes."""

from __future__ import annotations

import dataclasses
import math

from .....core.spec import Spec
from .....core.types import F32, FLOATS, S8, U4, U8
from .....formats.format import WHOLE
from .....formats.stored import Stored
from .....problems.factor import Factor
from ...rounding import power_of_two
from ..arithmetic import arithmetic
from ..product import Multiply, Product, Stage, Tensors, Tile, ordered_buffer
from .readers import RUN, is_transposed

BLOCK = 256
"""So many values of a row share a unit."""
LONGEST_ROW = 1 << 14
"""A block of threads holds whole rows."""
FEWEST_ROWS, FEWEST_ON_HOPPER = 48, 192
"""Of a group. With fewer, reading and decoding the weights take the time, and src is left in 16 bits."""
FEWEST_SUMS = 4096
"""For each multiprocessor. A smaller product gains more by cutting K, which sums in changing units do not allow."""


def _suits(p: Product) -> bool:
    format = p.weights.format
    is_plain = not p.weights.further_tables and (not format.zero_points or format.zero_points.type is U8)
    in_runs = all(table.block[0] % RUN == 0 and table.block[0] < WHOLE for table in format.tables.values())
    has_floats = p.src.data.type in FLOATS and not (p.ragged_k or p.ordered_src or p.src.tables)
    if not (p.dynamic and format.codes is U4 and format.scales and is_plain and in_runs and has_floats):
        return False
    fewest_rows = FEWEST_ON_HOPPER if p.gpu.capability == 90 else FEWEST_ROWS
    is_large = p.mean_rows >= fewest_rows and p.rows * p.sizes.n * p.strips >= FEWEST_SUMS * p.gpu.processors
    return is_large and 0 < p.sizes.k <= LONGEST_ROW and not is_transposed(p)


def _column_units(p: Product) -> Spec:
    groups, _, columns = p.weights.data.shape
    return Spec.dense((groups, 1, columns), F32, p.device)


def _with_column_units(p: Product) -> Product | None:
    """They take the place of second scales."""
    if not _suits(p):
        return None
    units = _column_units(p).broadcast_to(p.weights.data.shape, "units")
    return dataclasses.replace(p, weights=p.weights._replace(second_scales=units), rounds_weights=True)


def _finding_column_units(p: Product, rest: Product, multiply: Multiply) -> Multiply:
    from .....triton_kernels.gemm.rounding import column_units
    from ..arguments import bind, options, sizes

    groups, k, columns = p.weights.data.shape
    depth = power_of_two(k, 8 * RUN, 32 * RUN)
    tile = Tile(1024 * RUN // depth, 1, depth, 4, 1)
    blocks = groups * math.ceil(columns / tile.rows)
    launch = bind(column_units, blocks, p, sizes(p, tile), options(p, tile, arithmetic(p)), columns=columns)
    new_units = _column_units(p).allocator()

    def run(t: Tensors) -> None:
        launch(t, units := new_units())
        multiply(t._replace(weights=t.weights._replace(second_scales=units)))

    return run


def _row_units(p: Product) -> Spec:
    return Spec.dense((math.ceil(p.sizes.k / BLOCK), p.rows), F32, p.device)


def _with_rounded_rows(p: Product) -> Product | None:
    if not p.rounds_weights:
        return None
    src = Factor(Spec.dense((p.rows, p.sizes.k), S8, p.device), _row_units(p).mT, scales_block=(1, BLOCK))
    return dataclasses.replace(p, src=src, dynamic=None, gather=0, ordered_src=True)


def _rounding_rows(p: Product, rest: Product, multiply: Multiply) -> Multiply:
    from .....triton_kernels.gemm.rounding import round_rows
    from ...launch import Launch

    count, k = p.src.data.shape
    width = power_of_two(k, BLOCK, LONGEST_ROW)
    rows = max(4096 // width, 1)
    launch = Launch(
        round_rows, (math.ceil(count / rows),), p.device, strides=p.src.data.strides, count=p.rows, width=k, ROWS=rows,
        BLOCKS=width // BLOCK, COPIES=p.gather or 1, num_warps=rows * width // 1024, **p.gpu.launch_arguments,
    )  # fmt: skip
    new_codes, new_units = ordered_buffer(rest.src.data).allocator(), _row_units(p).allocator()

    def run(t: Tensors) -> None:
        src = Stored(new_codes(), new_units())
        launch(src.data, src.scales, t.src.data, t.offsets if p.gather else None)
        multiply(t._replace(src=src))

    return run


STAGES = (
    Stage("column_units", _with_column_units, _finding_column_units),
    Stage("round_rows", _with_rounded_rows, _rounding_rows),
)
"""In this order: the product's kernel reads the weights' tables before it waits for the kernel that writes src."""
