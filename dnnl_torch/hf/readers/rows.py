"""Quantized matrices between a reader and a `Packed`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.types import S8, DataType
from ...formats.stored import with_tables
from ...layout.form import Form
from ...layout.packed import Packed, from_stored
from ...ops.quantize import k_fastest
from ...ops.reorder import reorder

CODES = "codes"


class Layout(NamedTuple):
    """Matrices can be stacked if this is the same for all."""

    codes: DataType
    inputs: int
    depth: int | None = None  # The inputs that share a scale. None is all of them.
    width: int = 1  # The outputs that shared a scale in the checkpoint.
    scheme: str | None = None
    second_depth: int | None = None


class Rows(NamedTuple):
    """The tables of a `Stored` by name, and its bytes under CODES, each as [..., N, entries along K].

    Every table has a row for each output, so whatever stacks, joins or reorders the rows of float weights can do the
    same to each table. Only `permutation` has one row for the matrix.
    """

    layout: Layout
    tables: dict[str, Tensor]

    def first(self) -> Rows:
        """Of a batch."""
        return self._replace(tables={name: table[0] for name, table in self.tables.items()})

    def pack(self, dtype: torch.dtype) -> Packed:
        """As weights [G, K, N] or [K, N]."""
        layout, tables = self.layout, self._needed_tables()
        codes, width = tables.pop(CODES), self._shared_width()
        *stack, outputs, _ = codes.shape
        form = Form.checked(
            (*stack, layout.inputs, outputs),
            layout.codes,
            k_fastest(codes.ndim),
            (layout.depth, width) if layout.depth else None,
            scheme=layout.scheme,
            second_block=(layout.second_depth, 1) if layout.second_depth else None,
        )
        tables = {name: table[..., ::width, :].contiguous().to(codes.device).mT for name, table in tables.items()}
        return from_stored(with_tables(codes.contiguous().flatten(), tables, str(form)), dtype)

    def values(self, dtype: torch.dtype) -> Tensor:
        """[..., N, K]"""
        stacked = {name: table.reshape(-1, *table.shape[-2:]) for name, table in self.tables.items()}
        weights = self._replace(tables=stacked).pack(dtype)
        return reorder(weights.mT, out_dtype=dtype).view(*self.tables[CODES].shape[:-1], self.layout.inputs)

    def _needed_tables(self) -> dict[str, Tensor]:
        """A reader gives every matrix the same tables, since one expert may need a table that its neighbours do not."""
        tables = dict(self.tables)
        if (orders := tables.get("permutation")) is not None and torch.equal(orders.cpu(), in_place(orders.shape)):
            del tables["permutation"]
        if self.layout.codes is S8 and "zero_points" in tables and not tables["zero_points"].any():
            del tables["zero_points"]
        return tables

    def _shared_width(self) -> int:
        """Blocks start afresh where gate and up were joined, so those of the whole may have to be narrower."""
        if self.layout.width == 1:
            return 1
        scales = self.tables["scales"].reshape(-1, *self.tables["scales"].shape[-2:])
        differs_from_next = (scales[:, :-1] != scales[:, 1:]).any(2).any(0)
        return math.gcd(self.layout.width, *(differs_from_next.nonzero().flatten() + 1).tolist())


def in_place(shape: Sequence[int]) -> Tensor:
    """The `permutation` that moves nothing."""
    return torch.arange(shape[-1], dtype=torch.int32, device="cpu").expand(*shape)


def transposed(matrices: Tensor) -> Tensor:
    """`mT`, made contiguous several times as fast as PyTorch does it."""
    return reorder(matrices.mT)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code of 4 or 8 bits along the last dimension. The lowest bits come first."""
    data = packed.contiguous().flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(-2)
