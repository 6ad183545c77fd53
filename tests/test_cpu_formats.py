"""The C++ readers for tables of any type and block, second levels, float offsets, permutations and fp8."""

import math
from typing import NamedTuple

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.formats.stored import with_tables
from dnnl_torch.layout import packed
from dnnl_torch.layout.form import Form
from tests.cpu_products import F4_VALUES, recorded
from tests.guarded import guarded
from tests.products import (
    BF16,
    F16,
    F32,
    assert_exact,
    assert_near,
    ends,
    powers_of_two,
    small,
    true_layer,
    true_product,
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
    "s8 with zero points": Case("other", "s8", (32, 1), GROUPS | {"permutation": torch.int32}),
    "blocks of 48": Case("other", "u4", (48, 1), K_QUANT, (96, 1)),
}


def weights_of(case, groups, k, n):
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
    form = Form.checked((groups, k, n), case.codes, "acb", case.block, second_block=case.second_block)
    parts = with_tables(guarded(buffer.flatten()), {name: guarded(each).mT for name, each in tables.items()}, str(form))
    return packed.from_stored(parts, F32), values.mT


@pytest.mark.parametrize(("k", "n"), [(768, 35), (136, 70), (8192 + 264, 3)], ids=["whole", "partial", "deep"])
@pytest.mark.parametrize("name", CASES)
def test_few_rows_are_streamed_and_more_are_decoded_for_tiles(family, name, k, n):
    sizes, case = [1, 2, 7, 13], CASES[name]
    (weights, values), src = weights_of(case, len(sizes), k, n), small(sum(sizes), k, limit=2)
    with recorded() as tasks:
        assert_exact(dt.grouped_gemm(guarded(src), weights, ends(sizes)), true_product(src, values, sizes))
    assert {task.reader for task in tasks} == {f"{case.reader} as f32"}
    assert {task.rows for task in tasks if task.method == "dot_stream"} == (
        set() if case.reader == "other" else {1, 2, 7}
    )
    explained = dt.explain(dt.grouped_gemm, src, weights, ends(sizes)).kernels
    assert {(each.name, each.variant.partition(",")[0]) for each in explained} == {task[:2] for task in tasks}


@pytest.mark.parametrize("dtype", [F32, BF16], ids=["f32", "bf16"])
@pytest.mark.parametrize("name", ["act-order", "NVFP4", "Q4_K", "fp8 in blocks"])
def test_a_layer_and_its_gradient(name, dtype):
    """Only the backward pass through a permutation is left to the reference."""
    (gate_up, first), (down, second) = weights_of(CASES[name], 2, 320, 96), weights_of(CASES[name], 2, 48, 320)
    tensors = {"hidden": small(12, 320) / 256, "expert_ids": torch.tensor([[0]] * 11 + [[1]])}
    tensors["expert_weights"] = torch.rand(12, 1)
    hidden, exact = (tensors["hidden"].to(each, copy=True).requires_grad_() for each in (dtype, torch.float64))
    arguments = tensors | {"hidden": hidden, "gate_up": gate_up.to(dtype), "down": down.to(dtype)}
    result, expected = dt.moe(**arguments), true_layer(tensors | {"hidden": exact, "gate_up": first, "down": second})
    assert dt.explain(dt.moe, **arguments).impl.endswith(":fused")
    assert_near(result, expected)
    with recorded() as tasks:
        result.sum().backward()
    assert bool(tasks) == (name != "act-order")
    assert_near(hidden.grad, torch.autograd.grad(expected.sum(), exact)[0])


@pytest.mark.parametrize("rows", [1, 2, 13])
def test_every_e4m3_code_in_every_byte_of_a_word(family, rows):
    codes = torch.zeros(68, 256, 68, dtype=torch.uint8)
    codes[torch.arange(68), :, torch.arange(68)] = torch.arange(256, dtype=torch.uint8)
    weights = codes.flatten(0, 1).view(E4M3)[None].mT
    src = torch.arange(1.0, 69).expand(rows, 68)
    with recorded() as tasks:
        assert_exact(
            dt.grouped_gemm(src, weights, ends([rows])), (weights[0].double().T @ src[0].double()).expand(rows, -1)
        )
    assert {task.reader for task in tasks} == {"scaled e4m3 as f32"}


@pytest.mark.parametrize("name", ["GPTQ", "NVFP4", "Q5_K"])
def test_a_scale_that_is_nan_stays_in_its_column(family, name):
    weights, values = weights_of(CASES[name], 1, 136, 5)
    next(table for table in (weights.scales, weights.second_scales) if table.is_floating_point())[0, :, 2] = math.nan
    values[..., 2] = math.nan
    src = small(1, 136)
    assert_exact(dt.grouped_gemm(src, weights, ends([1])), true_product(src, values, [1]))


def test_a_permutation_out_of_range_stays_in_bounds(family):
    weights, _ = weights_of(CASES["act-order"], 1, 64, 5)
    weights.permutation[0, :3, 0] = torch.tensor([-5, 2**31 - 1, 7])
    src = small(2, 64)
    with dt.using("ref"):
        expected = dt.grouped_gemm(src, weights, ends([2]))
    assert_exact(dt.grouped_gemm(src, weights, ends([2])), expected)


def test_blocks_that_do_not_nest_are_declined_by_name(family):
    weights, _ = weights_of(Case("other", "u4", (32, 1), K_QUANT, (48, 1)), 1, 96, 5)
    with pytest.raises(dt.Unimplemented, match=r"weights has second_scales and .* must nest"):
        dt.grouped_gemm(small(1, 96), weights, ends([1]))


@pytest.mark.parametrize(("scheme", "run"), [("fp8", 300), ("fp8_block", 128)])
def test_activations_are_rounded_to_e4m3(family, scheme, run):
    weights, src, sizes = dt.quantize(torch.randn(2, 300, 130), scheme), torch.randn(14, 300), [1, 13]
    scales = [part.abs().amax(1, keepdim=True) / 448 for part in src.split(run, 1)]
    parts = [(part / scale).to(E4M3).float() * scale for part, scale in zip(src.split(run, 1), scales, strict=True)]
    with recorded() as tasks:
        result = dt.grouped_gemm(guarded(src), weights, ends(sizes))
    assert {task[:2] for task in tasks} == {(each, "scaled e4m3 as f32") for each in ("dot_stream", "strip_tiles")}
    assert_near(result, true_product(torch.cat(parts, 1), dt.reorder(weights, out_dtype=F32), sizes))
