"""`Packed` tensors as the factors of a product."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.dispatch import Run
from ..layout import packed
from ..layout.form import Form
from ..layout.packed import Packed
from ..problems.elementwise import holding_dtype
from ..problems.factor import multiplied_as
from .reorder import reorder


def ordinary(value: Any) -> Any:
    """The values of a `Packed`, for the arguments that are small enough to be unpacked at each call."""
    if not isinstance(value, Packed):
        return value
    return reorder(
        value, out_dtype=torch.float32 if packed.is_scaled(value) else holding_dtype(packed.form_of(value).type)
    )


def codes(buffer: Tensor, form: str) -> Tensor:
    """The stored values as an ordinary tensor, without scales."""
    return ordinary(_bare(buffer, Form.parse(form))) if form else buffer


def shape_of(stored: Sequence[int], form: str) -> Sequence[int]:
    return Form.parse(form).shape if form else stored


@functools.lru_cache(maxsize=1024)
def transposed(form: str) -> str:
    """Without the scheme, since gradients are not quantized on the fly."""
    return str(dataclasses.replace(Form.parse(form).mT, scheme=None))


def unblocking(run: Run, forms: dict[int, str]) -> Run:
    """`run`, after a reorder of each buffer that no kernel reads as it lies. `forms` go by argument position."""
    stored = {position: Form.parse(form) for position, form in forms.items() if form}
    moves = [(position, form, plain) for position, form in stored.items() if (plain := multiplied_as(form)) is not form]

    def run_on_plain_copies(*given: Any) -> Any:
        arguments = list(given)
        for position, form, plain in moves:
            arguments[position] = packed.parts(reorder(_bare(given[position], form), str(plain.tag)))[0]
        return run(*arguments)

    return run_on_plain_copies if moves else run


def _bare(buffer: Tensor, form: Form) -> Packed:
    return Packed(buffer, str(dataclasses.replace(form, block=None, scheme=None)))
