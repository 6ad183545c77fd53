"""The one table of data types: oneDNN's name, the torch dtype, Triton's name and the C++ code."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch

from .errors import InvalidArguments


@dataclass(frozen=True, eq=False, repr=False)
class DataType:
    """One row of the table. Rows are singletons, so compare them with `is`."""

    name: str
    code: int  # The C++ enum's value, which is oneDNN's up to 14.
    dtype: torch.dtype | None  # None where torch cannot hold one element on its own.
    triton: str | None  # The attribute of triton.language.
    bits: int
    kind: Literal["float", "int", "bool"]
    min: float
    max: float

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def storage(self) -> torch.dtype:
        """The dtype of a tensor that holds such elements."""
        return self.dtype or torch.uint8

    @property
    def holding_dtype(self) -> torch.dtype:
        """The dtype that stands for this type in promotion, and holds each of its values."""
        return self.dtype or (torch.float32 if self.is_float else torch.int8)

    def constant(self, number: float) -> float | int:
        """A Python number as a kernel constant. To integers: nearest even, saturating, NaN to 0."""
        if self.is_float:
            return float(number)
        if self.kind == "bool":
            return int(bool(number))
        if isinstance(number, float) and math.isnan(number):
            return 0
        return round(min(max(number, self.min), self.max))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return data_type, (self.name,)


def _float(name: str, code: int, dtype: torch.dtype, triton: str) -> DataType:
    limits = torch.finfo(dtype)
    return DataType(name, code, dtype, triton, limits.bits, "float", limits.min, limits.max)


def _integer(name: str, code: int, dtype_name: str) -> DataType:
    limits = torch.iinfo(dtype := getattr(torch, dtype_name))
    return DataType(name, code, dtype, dtype_name, limits.bits, "int", limits.min, limits.max)


TYPES = (
    F16 := _float("f16", 1, torch.float16, "float16"),
    BF16 := _float("bf16", 2, torch.bfloat16, "bfloat16"),
    F32 := _float("f32", 3, torch.float32, "float32"),
    S32 := _integer("s32", 4, "int32"),
    S8 := _integer("s8", 5, "int8"),
    U8 := _integer("u8", 6, "uint8"),
    F64 := _float("f64", 7, torch.float64, "float64"),
    BOOL := DataType("boolean", 8, torch.bool, "int1", 8, "bool", 0, 1),
    E5M2 := _float("f8_e5m2", 9, torch.float8_e5m2, "float8e5"),
    E4M3 := _float("f8_e4m3", 10, torch.float8_e4m3fn, "float8e4nv"),
    S4 := DataType("s4", 11, None, None, 4, "int", -8, 7),
    U4 := DataType("u4", 12, None, None, 4, "int", 0, 15),
    # torch has had this dtype since 2.7.
    E8M0 := DataType("e8m0", 13, getattr(torch, "float8_e8m0fnu", None), None, 8, "float", 2.0**-127, 2.0**127),
    F4 := DataType("f4_e2m1", 14, None, None, 4, "float", -6.0, 6.0),
    S16 := _integer("s16", 32, "int16"),
    U16 := _integer("u16", 33, "uint16"),
    U32 := _integer("u32", 34, "uint32"),
    S64 := _integer("s64", 35, "int64"),
    U64 := _integer("u64", 36, "uint64"),
)

FLOATS = (F32, BF16, F16)
"""The types that every tuned kernel computes on."""

FLOAT_DTYPES = tuple(row.storage for row in FLOATS)
WIDE_DTYPES = (*FLOAT_DTYPES, F64.storage)
"""The floats of 16 bits or more: what activations, gradients and unquantized weights may be."""

_BY_DTYPE = {row.dtype: row for row in TYPES if row.dtype}
_BY_NAME = (
    {row.name: row for row in TYPES}
    | {str(dtype).removeprefix("torch."): row for dtype, row in _BY_DTYPE.items()}
    | {"e4m3": E4M3, "e5m2": E5M2, "e2m1": F4, "f4": F4}
)


def data_type(given: DataType | torch.dtype | str, argument: str = "dtype") -> DataType:
    """The row for a torch dtype, or for a name in any letter case."""
    if isinstance(given, DataType):
        return given
    if isinstance(given, torch.dtype) and given in _BY_DTYPE:
        return _BY_DTYPE[given]
    if isinstance(given, str) and (name := given.strip().lower()) in _BY_NAME:
        return _BY_NAME[name]
    known = ", ".join(row.name for row in TYPES)
    raise InvalidArguments(f"{argument} is {given!r}; expected one of {known}, by name or as a torch.dtype")
