"""How the quantized kernel reads a format, and which formats it cannot."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .....core.errors import Reason
from .....core.spec import Spec
from .....core.types import BF16, E4M3, E8M0, F4, F16, F32, S4, S8, U4, U8, DataType
from .....formats.format import WHOLE, Format, Table
from .....problems.factor import Factor
from ..arithmetic import arithmetic
from ..product import Product

RUN = 32
"""A thread decodes this many neighbouring codes of a column."""

_TABLES = ("scales", "zero_points", "second_scales", "float_offsets", "offset_scales")

_ZERO_POINTS = {U4: (U8, S8), S4: (S8,), S8: (S8,), U8: (U8,), F4: (), E4M3: ()}
"""For each type of codes that is read: zero points that 16-bit floats subtract exactly."""

_FRACTION_BITS = {F32: 23, F16: 10, BF16: 7, S8: 6, E4M3: 3, E8M0: 0}
"""For each type of scales that is read."""
_MOST_SCALED_GAIN = 2.0**118  # e4m3's greatest number times this is finite in bf16.


@dataclass(frozen=True)
class Reader:
    """The kernel's `R`. A table's field is the name of its type, or "" if decoding does not use that table."""

    bits: int
    is_float: bool
    least: int  # Of integer codes.
    greatest: int
    gain: float  # Codes come out of their fields divided by this.
    final_gain: float  # The part of that which scales do not make up for, and the sums must.
    depth: int  # Of the blocks that have an entry each: a run, or half of one.
    scales: str
    zero_points: str
    second_scales: str
    float_offsets: str
    offset_scales: str
    final_scales: str  # Second scales that wait for the sums.
    has_long_scales: bool  # A scale takes two of the operand's numbers, or there is an offset.
    has_twins: bool  # Wherever two neighbouring blocks differ in a table, one load can fetch both entries.
    words: int  # Of a prepared entry.


def _depths(format: Format) -> list[int]:
    return [table.block[0] for name, table in format.tables.items() if name != "permutation"]


def objections(format: Format) -> Iterator[str]:
    tables = format.tables
    if format.codes not in _ZERO_POINTS:
        yield f"{Reason.DATATYPE}: the weights are {format.codes}"
    elif format.zero_points and format.zero_points.type not in _ZERO_POINTS[format.codes]:
        yield f"{Reason.ZERO_POINTS}: they are {format.zero_points.type}, for codes of {format.codes}"
    for name in sorted(tables.keys() - {"zero_points", "permutation"}):
        if tables[name].type not in _FRACTION_BITS:
            yield f"{Reason.SCALES}: the {name} are {tables[name].type}"
    if format.float_offsets and (format.zero_points or format.codes.is_float):
        yield f"{Reason.SCALES}: float offsets come with zero points or float codes"
    if any(depth % (RUN // 2) for depth in _depths(format)):
        yield f"{Reason.SCALES}: a block is no multiple of {RUN // 2} deep"


def _has_twins(table: Spec, block: int, depth: int) -> bool:
    by_group, along, by_column = table.strides
    is_even = by_group % 2 == by_column % 2 == table.shape[1] % 2 == 0
    return block == depth and along == 1 and is_even and table.type.bits <= 16 and table.aligned


def is_transposed(p: Product) -> bool:
    """Whether the codes run along N, as they do where a gradient goes back through the weights."""
    return not arithmetic(p).weights.k_major


def as_stored(p: Product) -> Factor:
    """The weights, with the codes running along their middle dimension."""
    return p.weights.mT if is_transposed(p) else p.weights


def _gain(codes: DataType, operand: DataType, scales: DataType | None) -> float:
    """f4's bits make subnormal bf16. Only scales of e4m3's small range leave room to mend that too."""
    if operand is not BF16:
        return 1.0
    return 2.0**126 if (codes, scales) == (F4, E4M3) else 1.0 if codes.is_float else 64.0


def _type_name(p: Product, table: Table | None) -> str:
    if table is None:
        return ""
    return f"{E4M3} as bytes" if table.type is E4M3 and not p.gpu.has_fp8 else table.type.name


def reader(p: Product) -> Reader:
    weights, how = as_stored(p), arithmetic(p)
    format, codes, operand = weights.format, weights.data.type, how.operand
    read = {name: table for name, table in format.tables.items() if name != "scales" or how.weights.scaled != "finish"}
    second = read.get("second_scales")
    is_final = second and second.block[0] == WHOLE and "float_offsets" not in read and not is_transposed(p)
    final = second if is_final else None
    if final and not p.rounds_weights:
        del read["second_scales"]
    depth = RUN // 2 if any(each % RUN for each in _depths(format)) else RUN
    differing = {name: table.block[0] for name, table in read.items() if table.block[0] % (2 * depth)}
    is_long = "scales" in read and _FRACTION_BITS[read["scales"].type] > _FRACTION_BITS.get(operand, 0)
    has_long_scales = operand.bits == 16 and (is_long or "second_scales" in read or "float_offsets" in read)
    least = -(1 << codes.bits - 1) if codes in (S4, S8) else 0
    scales = read["scales"].type if "scales" in read else None
    gain = _gain(codes, operand, None if has_long_scales else scales)
    return Reader(
        bits=codes.bits,
        is_float=codes.is_float,
        least=least,
        greatest=least + (1 << codes.bits) - 1,
        gain=gain,
        final_gain=gain if scales is None else max(gain / _MOST_SCALED_GAIN, 1.0),
        depth=depth,
        **{name: _type_name(p, read.get(name)) for name in _TABLES},
        final_scales=_type_name(p, final),
        has_long_scales=has_long_scales,
        has_twins=all(_has_twins(weights.tables[name], block, depth) for name, block in differing.items()),
        words=2 if has_long_scales else 1 if read else 0,
    )
