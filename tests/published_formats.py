"""Weights in each published format, with their values."""

import math
from typing import NamedTuple

import torch

from dnnl_torch.formats.stored import with_tables
from dnnl_torch.layout import packed
from dnnl_torch.layout.form import Form
from tests.cpu_products import F4_VALUES
from tests.guarded import guarded
from tests.products import (
    F16,
    F32,
    powers_of_two,
    small,
)

E4M3 = torch.float8_e4m3fn


class Case(NamedTuple):
    reader: str
    codes: str
    block: tuple | None
    tables: dict  # The type of each.
    second_block: tuple | None = None


K_QUANT = {"scales": torch.int8, "float_offsets": torch.int8, "second_scales": F16, "offset_scales": F16}
GROUPS = {"scales": F16, "zero_points": torch.uint8}
CASES = {
    "GPTQ": Case("scaled u4", "u4", (128, 1), GROUPS),
    "GPTQ by column": Case("scaled u4", "u4", None, GROUPS),
    "act-order": Case("scaled u4", "u4", (64, 1), GROUPS | {"permutation": torch.int32}),
    "blocks of a word": Case("scaled u4", "u4", (8, 1), GROUPS),
    "NVFP4": Case("scaled f4", "f4_e2m1", (16, 1), {"scales": E4M3, "second_scales": F32}),
    "Q8_0": Case("scaled s8", "s8", (32, 1), {"scales": F32}),
    "Q4_K": Case("offset u4", "u4", (32, 1), K_QUANT, (256, 1)),
    "Q5_K": Case("offset s8", "s8", (32, 1), K_QUANT, (96, 1)),
    "Q6_K": Case("scaled s8", "s8", (16, 1), {"scales": torch.int8, "second_scales": F16}, (256, 1)),
    "offsets by column": Case("offset u4", "u4", None, {"scales": F32, "float_offsets": F16}),
    "fp8": Case("scaled e4m3", "f8_e4m3", None, {"scales": F32}),
    "fp8 in blocks": Case("scaled e4m3", "f8_e4m3", (128, 16), {"scales": F32}),
    "bytes in eights": Case("centered s8", "s8", (8, 1), GROUPS),
    "fp8 in eights": Case("scaled e4m3", "f8_e4m3", (8, 1), {"scales": F32}),
    "Q4_0": Case("scaled u4", "u4", (32, 1), GROUPS),
    "s8 with zero points": Case("centered s8", "s8", (32, 1), GROUPS | {"permutation": torch.int32}),
    "blocks of 48": Case("other", "u4", (48, 1), K_QUANT, (96, 1)),
}
GGUF_BYTES = {  # With the very tables of a file's.
    "Q8_0": CASES["Q8_0"]._replace(tables={"scales": F16}),
    "Q5_K": CASES["Q5_K"]._replace(second_block=(256, 1)),
    "Q6_K": CASES["Q6_K"],
}


def weights_of(case, groups, k, n, scheme=None):
    """With small values, so that sums are exact. Returns them, and their values worked out an element at a time."""
    if case.codes in ("u4", "f4_e2m1"):
        codes = torch.randint(16, (groups, n, k), dtype=torch.uint8)
        buffer, values = (
            codes[..., ::2] | codes[..., 1::2] << 4,
            codes if case.codes == "u4" else F4_VALUES[codes.long()],
        )
    else:
        values = torch.randint(-16, 17, (groups, n, k))
        buffer = values.to(torch.int8 if case.codes == "s8" else E4M3).view(torch.uint8)
    tables, at = {}, {}
    for name, dtype in case.tables.items():
        depth, width = (case.second_block if name.endswith("_scales") else case.block) or (k, 1)
        shape = groups, math.ceil(n / width), math.ceil(k / depth)
        if name == "permutation":
            tables[name] = torch.rand(groups, 1, k).argsort().int()
            continue
        tables[name] = powers_of_two(*shape, dtype=dtype) if dtype.is_floating_point else small(*shape, dtype=dtype)
        at[name] = tables[name].double()[:, torch.arange(n) // width][..., torch.arange(k) // depth]
    values = (values - at.get("zero_points", 0)) * at["scales"] * at.get("second_scales", 1)
    values = values + at.get("float_offsets", 0) * at.get("offset_scales", 1)
    if "permutation" in tables:
        values = values.gather(2, tables["permutation"].long().expand_as(values))
    form = Form.checked((groups, k, n), case.codes, "acb", case.block, scheme=scheme, second_block=case.second_block)
    parts = with_tables(guarded(buffer.flatten()), {name: guarded(each).mT for name, each in tables.items()}, str(form))
    return packed.from_stored(parts, F32), values.mT


def matrix_of(case, k, n):
    """The same for a dense layer."""
    weights, values = weights_of(case, 1, k, n)
    tables = {name: getattr(weights, name)[0] for name in case.tables}
    form = Form.checked((k, n), case.codes, "ba", case.block, second_block=case.second_block)
    return packed.from_stored(with_tables(weights.buffer, tables, str(form)), F32), values[0]
