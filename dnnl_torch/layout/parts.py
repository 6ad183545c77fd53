"""Whether tensors can be the parts of a `Packed` with some form."""

from __future__ import annotations

import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from ..core.spec import spec_of
from ..core.types import WIDE_DTYPES
from ..formats.stored import Stored
from .compensation import ENTRY_BYTES
from .form import Form
from .scales import fit_table


def check_parts(form: Form, parts: Stored[Tensor]) -> None:
    tables = parts.tables()
    data, start = form.locate(spec_of(parts.data, has_data=False), "buffer"), parts.data.storage_offset()
    alignment = ENTRY_BYTES if form.tables else form.type.storage.itemsize
    if start % alignment:
        raise InvalidArguments(f"buffer starts at byte {start}; expected a multiple of {alignment}")
    for name, table in tables.items():
        fit_table(name, spec_of(table, has_data=False), data, form.block_of(name), name, beside=tables)
    if form.scheme and parts.scales is None:
        raise InvalidArguments(f"scales is None; scheme {form.scheme} has them")
    if parts.offset_scales is not None and parts.float_offsets is None:
        raise InvalidArguments("offset_scales is given; there are no float_offsets for it to scale")
    if form.block and not tables:
        raise InvalidArguments(f"block is {form.block}; there are no scales or zero points for it to describe")


def shown_dtype(form: Form, dtype: torch.dtype | None, *, scaled: bool) -> torch.dtype:
    """The dtype that a `Packed` shows."""
    if not scaled:
        if dtype not in (None, form.type.storage):
            raise InvalidArguments(
                f"dtype is {dtype!r}, and the data is {form.type} without scales; dnnl_torch.reorder converts it"
            )
        return form.type.storage
    if dtype not in (None, *WIDE_DTYPES):
        raise InvalidArguments(f"dtype is {dtype!r}; scaled data stands for one of {', '.join(map(str, WIDE_DTYPES))}")
    return dtype or torch.bfloat16
