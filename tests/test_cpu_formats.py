"""The C++ readers for tables of any type and block, second levels, float offsets, permutations and fp8."""

import math

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.backends.cpu import isa
from tests.cpu_products import HAS_AMX, quantized, recorded, threads
from tests.guarded import guarded
from tests.products import (
    BF16,
    F32,
    assert_exact,
    assert_near,
    ends,
    name_of,
    small,
    true_layer,
    true_product,
)
from tests.published_formats import CASES, E4M3, K_QUANT, Case, weights_of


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


def streamed_as(family, reader, dtype=BF16):
    needs = {"avx512_bf16", "avx512_vbmi"} if "e4m3" in reader else {"avx512_bf16"}
    in_pairs = dtype is BF16 and family == "avx512" and needs <= isa.FEATURES and "amx_bf16" not in isa.FEATURES
    return f"{reader} as {'bf16' if in_pairs else 'f32'}"


@pytest.mark.parametrize("k", [768, 136, 8192 + 264])
@pytest.mark.parametrize("name", ["GPTQ", "GPTQ by column", "act-order", "blocks of a word", "NVFP4", "fp8 in blocks"])
def test_few_rows_of_bf16_are_streamed_in_pairs_where_the_cpu_can(family, name, k):
    sizes, case = [1, 2, 4] + ([] if HAS_AMX else [7]), CASES[name]
    (weights, values), src = weights_of(case, len(sizes), k, 5), small(sum(sizes), k, dtype=BF16, limit=2)
    with recorded() as tasks:
        assert_exact(dt.grouped_gemm(guarded(src), weights, ends(sizes)), true_product(src, values, sizes))
    assert {task[:2] for task in tasks} == {("dot_stream", streamed_as(family, case.reader))}


@pytest.mark.parametrize("zero_point", [-200, -1, 0, 15, 16, 17, 255])
def test_a_code_loses_any_zero_point_exactly(family, zero_point):
    case = CASES["blocks of a word"]._replace(tables={"scales": F32, "zero_points": torch.int32})
    weights, values = weights_of(case, 1, 264, 5)
    change = zero_point - weights.zero_points[0, 3]
    weights.zero_points[0, 3] = zero_point
    values[0, 24:32] -= change * weights.scales[0, 3]
    for src in torch.eye(264, dtype=BF16)[24:32].split(2):
        assert_exact(dt.grouped_gemm(src, weights, ends([2])), true_product(src, values, [2]))


def test_a_stream_widens_the_tables_of_many_columns_in_parts(family):
    (weights, values), src = weights_of(CASES["blocks of a word"], 1, 8192, 35), small(1, 8192, limit=2)
    with threads(1):
        assert_exact(dt.grouped_gemm(src, weights, ends([1])), true_product(src, values, [1]))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=["f32", "bf16"])
@pytest.mark.parametrize("name", ["act-order", "NVFP4", "Q4_K", "fp8 in blocks"])
def test_a_layer_and_its_gradient(name, dtype):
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
    assert tasks
    assert_near(hidden.grad, torch.autograd.grad(expected.sum(), exact)[0])


@pytest.mark.parametrize(
    ("name", "scheme"), [("act-order", None), ("fp8", "fp8"), ("fp8_block", "fp8_block"), ("Q6_K", "gguf")]
)
def test_tiles_multiply_permuted_or_quantized_rows_as_bf16_where_the_cpu_can(family, name, scheme):
    src = small(40, 512, dtype=BF16, limit=127)
    if scheme in ("fp8", "fp8_block"):
        weights, src, largest = dt.quantize(torch.randn(1, 512, 70), scheme), src.to(E4M3).to(BF16), 448
    else:
        weights, largest = weights_of(CASES[name], 1, 512, 70, scheme=scheme)[0], 127
    src[:, ::32] = largest  # So that quantizing on the fly loses nothing.
    expected = true_product(src, dt.reorder(weights, out_dtype=F32), [40])
    kernel = dt.explain(dt.grouped_gemm, src, weights, ends([40])).kernels[-1]
    with recorded() as tasks:
        assert_near(dt.grouped_gemm(guarded(src), weights, ends([40])), expected, tolerance=8e-3)
    element = "bf16" if family == "avx512" and "avx512_bf16" in isa.FEATURES else "f32"
    assert {task.reader for task in tasks} == {kernel.variant.partition(",")[0]}
    assert f" as {element}" in kernel.variant


@pytest.mark.parametrize("out_dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("dtype", [torch.int8, E4M3], ids=name_of)
@pytest.mark.parametrize("name", ["int4", "mxfp4", "GPTQ", "act-order", "NVFP4", "Q4_K", "Q5_K", "fp8 in blocks"])
def test_rows_whose_scales_leave_more_bits_than_bf16_has(family, name, dtype, block, out_dtype):
    sizes = [1, 2, 7, 13]
    weights, values = weights_of(CASES[name], len(sizes), 256, 9) if name in CASES else quantized(name, 4, 256, 9)
    src, scales = small(sum(sizes), 256, dtype=dtype), torch.rand(sum(sizes), 256 // block) + 0.5
    result = dt.grouped_gemm(src, weights, ends(sizes), src_scales=scales, src_block=(1, block), out_dtype=out_dtype)
    assert_near(result, true_product(src.double() * scales.repeat_interleave(block, 1), values, sizes))


@pytest.mark.parametrize(
    ("rows", "k", "dtype"),
    [(1, 68, F32), (2, 68, F32), (13, 68, F32), (1, 128 + 48, F32), (1, 68, BF16), (3, 68, BF16)],
)
def test_every_e4m3_code_in_every_byte_of_a_word(family, rows, k, dtype):
    codes = torch.zeros(k, 256, k, dtype=torch.uint8)
    codes[torch.arange(k), :, torch.arange(k)] = torch.arange(256, dtype=torch.uint8)
    weights = guarded(codes.flatten(0, 1)).view(E4M3)[None].mT
    src = torch.arange(1.0, k + 1, dtype=dtype).expand(rows, k)
    with recorded() as tasks:
        result = dt.grouped_gemm(src, weights, ends([rows]), out_dtype=F32)
    assert_exact(result, (weights[0].double().T @ src[0].double()).expand(rows, -1))
    assert {task.reader for task in tasks} == {streamed_as(family, "scaled e4m3", dtype)}


def test_columns_may_share_their_scales_or_straddle_two_blocks(family):
    (weights, values), src = weights_of(CASES["fp8 in blocks"]._replace(block=(128, 80)), 1, 400, 170), small(1, 400)
    assert_exact(dt.grouped_gemm(src, weights, ends([1])), true_product(src, values, [1]))


@pytest.mark.parametrize("name", ["GPTQ", "NVFP4", "Q5_K"])
def test_a_scale_that_is_nan_stays_in_its_column(family, name):
    weights, values = weights_of(CASES[name], 1, 136, 5)
    next(table for table in (weights.scales, weights.second_scales) if table.is_floating_point())[0, :, 2] = math.nan
    values[..., 2] = math.nan
    src = small(1, 136)
    assert_exact(dt.grouped_gemm(src, weights, ends([1])), true_product(src, values, [1]))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["act-order", "s8 with zero points"])
def test_a_gradient_passes_through_a_permutation(family, name, count):
    """K is wide enough that the threads would share it out, were it not permuted."""
    sizes = [1, 0, 40]
    (weights, values), grad = weights_of(CASES[name], len(sizes), 1088, 72), small(sum(sizes), 72, limit=2)
    src = small(sum(sizes), 1088).requires_grad_()
    result = dt.grouped_gemm(src, weights, ends(sizes))
    with threads(count), recorded() as tasks:
        result.backward(grad)
    assert sorted(task.rows for task in tasks) == [1, 40]
    assert_exact(src.grad, true_product(grad, values.mT, sizes))


@pytest.mark.parametrize(("transposed", "rows"), [(False, 2), (False, 27), (True, 2)])
def test_a_permutation_out_of_range_stays_in_bounds(family, transposed, rows):
    weights, _ = weights_of(CASES["act-order"], 1, 64, 6)
    weights.permutation[0, :3, 0] = torch.tensor([-5, 2**31 - 1, 7])
    weights = weights.mT if transposed else weights
    src = small(rows, weights.shape[1])
    with dt.using("ref"):
        values = dt.reorder(weights, out_dtype=F32)
    assert_exact(dt.grouped_gemm(src, weights, ends([rows])), true_product(src, values, [rows]))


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
