"""Random weights: plain in any strides, quantized by a scheme, or with any of the published formats' tables."""

from __future__ import annotations

import math

import torch
from torch import Tensor

import dnnl_torch as dt
from dnnl_torch.formats import schemes
from dnnl_torch.formats.stored import SECOND_LEVEL, with_tables
from dnnl_torch.layout.form import Form
from dnnl_torch.layout.packed import from_stored
from dnnl_torch.ops.quantize import k_fastest

from .draw import FLOATS, Draw

PUBLISHED = "published"
SCHEMES = [*schemes.SCHEMES, *[PUBLISHED] * 6]

_SHIFTS = {  # By the type of the codes.
    "u4": ["zero_points", "zero_points", "float_offsets"],
    "s8": ["", "zero_points", "float_offsets"],
    "f4_e2m1": [""],
    "f8_e4m3": [""],
}


def some_weights(draw: Draw, values: Tensor, scheme: str | None = None) -> Tensor:
    """`values` is [G, K, N] or [K, N]. A published format takes only its shape, its type and roughly its magnitude."""
    if not scheme:
        orders = [(1, 2, 0), (1, 2, 0), (2, 1, 0), None] if values.ndim == 3 else [(0, 1), (0, 1), (1, 0), None]
        return draw.view(values, draw.choice(orders), gaps=0.1)
    if scheme == PUBLISHED and values.numel() and values.shape[-2] % 2 == 0:
        return _published(draw, values).to(draw.device)
    with dt.using("ref"):
        return dt.quantize(values, "int8" if scheme == PUBLISHED else scheme).to(draw.device)


def _published(draw: Draw, like: Tensor) -> dt.Packed:
    *stack, k, n = like.shape
    type, block = draw.choice(list(_SHIFTS)), draw.choice([8, 16, 32, 32, 32, 48, 64, 128, None])
    shift, two_levels = draw.choice(_SHIFTS[type]), bool(block) and draw.chance(0.4)
    second_block = (block or 1) * draw.choice([2, 3, 8])
    unit = 2.0 ** round(math.log2(float(like.abs().max()) or 1) - 4)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, (*stack, n, *shape), generator=draw.generator)

    def table(name: str) -> Tensor:
        count = math.ceil(k / (second_block if name in SECOND_LEVEL else block or k))
        if name == "zero_points":
            return integers(0, 16, count).to(torch.uint8 if type == "u4" else torch.int8)
        if two_levels and name not in SECOND_LEVEL:
            return integers(-2, 3, count).to(torch.int8)
        return (integers(1, 4, count) * unit).to(draw.choice(FLOATS))

    names = ["scales", *filter(None, [shift])]
    names += ["second_scales", *["offset_scales"] * (shift == "float_offsets")] * two_levels
    tables = {name: table(name).mT for name in names}
    if draw.chance(0.2):
        tables["permutation"] = torch.rand(*stack, 1, k, generator=draw.generator).argsort().int().mT
    if type in ("u4", "f4_e2m1"):
        codes = integers(0, 256, k // 2).to(torch.uint8)
    else:
        codes = integers(-15, 16, k).to(torch.int8 if type == "s8" else torch.float8_e4m3fn).view(torch.uint8)
    form = Form.checked(
        (*stack, k, n),
        type,
        k_fastest(like.ndim),
        (block, 1) if block else None,
        scheme=schemes.GGUF if (type, block) in (("u4", 32), ("s8", 32), ("s8", 16)) and draw.chance(0.7) else None,
        second_block=(second_block, 1) if two_levels else None,
    )
    return from_stored(with_tables(codes.flatten(), tables, str(form)), like.dtype)
