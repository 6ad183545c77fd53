"""Random weights in each published format, held as docs/quantization.md says that a loaded checkpoint's are."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

import dnnl_torch as dt
from dnnl_torch.formats.schemes import GGUF, SCHEMES
from dnnl_torch.formats.stored import SECOND_LEVEL, with_tables
from dnnl_torch.layout.form import Form
from dnnl_torch.layout.packed import from_stored

SUPER_BLOCK = 256  # Of GGUF's K types.
TOLERANCE = 0.12  # Against the dequantized weights. fp8 rounds the activations to 4 significant bits.


class Entries(NamedTuple):
    """A table's type, and the range of its values."""

    dtype: torch.dtype
    low: float
    high: float

    def draw(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        values = torch.empty(shape, device=device).uniform_(self.low, self.high)
        return (values if self.dtype.is_floating_point else values.round()).to(self.dtype)


class Published(NamedTuple):
    codes: str
    block: int
    tables: dict[str, Entries]
    scheme: str | None = None
    act_order: bool = False


_HALVES, _SMALL_HALVES = Entries(torch.float16, 4e-3, 8e-3), Entries(torch.float16, 1e-4, 2e-4)
_GROUPS = {"scales": _HALVES, "zero_points": Entries(torch.uint8, 6, 9)}
_SIX_BITS = Entries(torch.int8, 32, 63)
_K_TABLES = {"scales": _SIX_BITS, "float_offsets": _SIX_BITS}

PUBLISHED = {
    "GPTQ": Published("u4", 128, _GROUPS),
    "GPTQ with act-order": Published("u4", 128, _GROUPS, act_order=True),
    "W4A16": Published("u4", 128, _GROUPS | {"scales": _HALVES._replace(dtype=torch.bfloat16)}),
    "Q4_0": Published("u4", 32, {"scales": _HALVES, "zero_points": Entries(torch.uint8, 8, 8)}, GGUF),
    "Q4_K": Published(
        "u4",
        32,
        _K_TABLES | {"second_scales": _SMALL_HALVES, "offset_scales": Entries(torch.float16, -1.5e-3, -7.5e-4)},
        GGUF,
    ),
    "8-bit GPTQ": Published("s8", 128, {"scales": _SMALL_HALVES, "zero_points": Entries(torch.int8, -4, 4)}),
    "Q8_0": Published("s8", 32, {"scales": _SMALL_HALVES}, GGUF),
    "Q5_K": Published("s8", 32, _K_TABLES | dict.fromkeys(SECOND_LEVEL, Entries(torch.float16, 4e-6, 8e-6)), GGUF),
    "Q6_K": Published("s8", 16, {"scales": _SIX_BITS, "second_scales": Entries(torch.float16, 4e-6, 8e-6)}, GGUF),
}

BASELINES = {
    "int4": ("GPTQ", "GPTQ with act-order", "W4A16", "mxfp4", "nvfp4", "Q4_0", "Q4_K"),
    "int8": ("8-bit GPTQ", "fp8", "fp8_block", "Q8_0", "Q5_K", "Q6_K"),
}
"""Each format, under the scheme of the same width that it is measured against."""


def weights(name: str, like: Tensor) -> dt.Packed:
    """Of the shape of `like`, [G, K, N]. A scheme quantizes it, and a published format gets random codes."""
    if name in SCHEMES:
        return dt.quantize(like, name)
    published, (groups, k, n), device = PUBLISHED[name], like.shape, like.device
    tables = {}
    for table, entries in published.tables.items():
        block = SUPER_BLOCK if table in SECOND_LEVEL else published.block
        tables[table] = entries.draw((groups, n, math.ceil(k / block)), device).mT
    if published.act_order:
        tables["permutation"] = torch.rand(groups, 1, k, device=device).argsort().int().mT
    second_block = (SUPER_BLOCK, 1) if "second_scales" in tables else None
    form = Form.checked(
        (groups, k, n), published.codes, "acb", (published.block, 1), scheme=published.scheme, second_block=second_block
    )
    codes = torch.randint(
        256, (like.numel() // (2 if published.codes == "u4" else 1),), dtype=torch.uint8, device=device
    )
    return from_stored(with_tables(codes, tables, str(form)), like.dtype)
