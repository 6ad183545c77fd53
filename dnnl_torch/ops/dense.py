"""PyTorch's dense layers on a 2-D `Packed`, so that `nn.Linear` and `nn.Embedding` can hold one."""

from __future__ import annotations

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.stored import blocked_dims, with_tables
from ..layout import packed
from ..layout.packed import Packed
from .matmul import matmul
from .reorder import reorder


def _is_matrix(weights: Tensor) -> bool:
    return type(weights) is Packed and weights.ndim == 2


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul(input, weight.mT, bias) if _is_matrix(weight) else NotImplemented


def _matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    return matmul(input, other, out=out) if _is_matrix(other) else NotImplemented


def _embedding(weight: Packed, indices: Tensor, *training_options: object) -> Tensor:
    """Only the rows that are asked for are decoded, where each lies in bytes of its own."""
    form, parts, rows = packed.form_of(weight), packed.stored(weight), indices.flatten()
    if (
        str(form.tag) != "ab"
        or form.shape[1] * form.type.bits % 8
        or form.compensation
        or parts.permutation is not None
    ):
        return F.embedding(indices, reorder(weight, out_dtype=weight.dtype))

    def entries(name: str, table: Tensor) -> Tensor:
        if table.ndim == 0 or len(table) == 1:
            return table
        height = dict(blocked_dims(table.shape, form.shape, form.block_of(name))).get(0, 1)
        return table.index_select(0, rows if height == 1 else rows // height)

    codes = parts.data.view(form.shape[0], -1).index_select(0, rows)
    block, second_block = (each and (1, each[1]) for each in (form.block, form.second_block))
    tables = {name: entries(name, table) for name, table in parts.tables().items()}
    if form.type.dtype and not parts.has_further_tables:  # Ordinary tensors make a warm call, in half the time.
        scales, zero_points = tables.get("scales"), tables.get("zero_points")
        codes = codes.view(form.type.dtype)
        values = reorder(codes, src_scales=scales, src_zero_points=zero_points, block=block, out_dtype=weight.dtype)
    else:
        shape = int(len(rows)), form.shape[1]  # noqa: RUF046
        chosen = dataclasses.replace(form, shape=shape, block=block, second_block=second_block)
        stored = with_tables(codes.flatten(), tables, str(chosen))
        values = reorder(packed.from_stored(stored, weight.dtype), out_dtype=weight.dtype)
    return values.view(*indices.shape, form.shape[1])


def _rows(weight: Packed, index: object) -> Tensor:
    """`weight[start:stop]`, with which a chunked loss reads the output head.

    The values are a copy, so a write to them would be lost. As an inference tensor they refuse it.
    """
    if not (isinstance(index, slice) and _is_matrix(weight) and packed.is_scaled(weight)) or weight.requires_grad:
        return NotImplemented
    with torch.inference_mode():
        return _embedding(weight, torch.arange(weight.shape[0], device=weight.device)[index])


packed.FUNCTIONS[Tensor.__getitem__] = _rows
packed.FUNCTIONS.update({F.linear: _linear, **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul)})
packed.OPERATORS[torch.ops.aten.embedding.default] = _embedding
