"""Triton's readers for the published formats, forward and backward."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.backends.gpu import device
from dnnl_torch.backends.gpu.gemm import permutation
from tests.cpu_products import F4_VALUES
from tests.products import assert_exact, assert_near, ends, layer, small, true_layer, true_product
from tests.published_formats import CASES, E4M3, matrix_of, weights_of
from tests.targets import DEVICES, HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

DEVICE = DEVICES[-1]
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
WORD_CODES = {  # The value of each.
    "u4": torch.arange(16),
    "s4": torch.arange(8, 24) % 16 - 8,
    "f4_e2m1": F4_VALUES,
    "u8": torch.arange(256),
    "s8": torch.arange(256).to(torch.int8),
}


@pytest.mark.parametrize("kernel", ["triton:vector", "triton:tiled"])
@pytest.mark.parametrize("name", ["GPTQ", "NVFP4", "Q4_K", "Q6_K", "offsets by column", "blocks of 48", "act-order"])
def test_the_product_and_its_gradient(name, kernel):
    sizes = [1, 2] if kernel == "triton:vector" else [3, 20]
    (weights, values), src = weights_of(CASES[name], 2, 328, 34), small(sum(sizes), 328, limit=2)
    rows = src.to(DEVICE, HALF).requires_grad_(kernel == "triton:tiled")
    with dt.using(kernel):
        result = dt.grouped_gemm(rows, weights.to(DEVICE, HALF), ends(sizes, DEVICE))
        assert_near(result, true_product(src, values, sizes))
        if rows.requires_grad:
            result.backward(torch.ones_like(result))
            assert_near(rows.grad, true_product(torch.ones(result.shape), values.mT, sizes))


@pytest.fixture
def no_fp8(monkeypatch, own_plans):
    monkeypatch.setattr(device.Gpu, "has_fp8", False)


@pytest.mark.parametrize("kernel", ["triton:vector", "triton:tiled"])
@pytest.mark.parametrize("name", ["fp8", "fp8 in blocks", "NVFP4"])
def test_a_gpu_with_no_fp8_decodes_it(no_fp8, name, kernel):
    test_the_product_and_its_gradient(name, kernel)


@pytest.mark.parametrize("rows", [1, 70])
def test_a_gpu_with_no_fp8_does_not_take_such_scales_for_e8m0(no_fp8, rows):
    src, codes, scales = small(rows, 128), small(32, 128, dtype=torch.int8).mT, small(1, 32, dtype=E4M3)
    arguments = src.to(DEVICE, HALF), codes[None].to(DEVICE), ends([rows], DEVICE)
    with dt.using("triton"):
        result = dt.grouped_gemm(*arguments, weight_scales=scales.to(DEVICE))
    assert_exact(result, src.double() @ codes.double() * scales.double())


def read_by_a_row(src, weights, **options):
    """The product, and the reader that `triton:vector` took."""
    with dt.using("triton:vector"):
        reader = dt.explain(dt.matmul, src, weights, **options).kernels[-1].variant.split()[-1]
        return dt.matmul(src, weights, **options), reader


@pytest.mark.parametrize("codes", WORD_CODES)
def test_every_code_in_every_place_of_a_word_is_rounded_once(codes):
    table = WORD_CODES[codes].double()
    stored = (torch.arange(len(table))[:, None] + 3 * torch.arange(16)) % len(table)
    buffer = stored[:, ::2] | stored[:, 1::2] << 4 if len(table) == 16 else stored
    scales, zero_points = (
        torch.rand(2, len(table)) + 1,
        table[stored[:, ::8].T].to(torch.int8 if codes[0] == "s" else torch.uint8),
    )
    tables = {"scales": scales} | ({} if codes == "f4_e2m1" else {"zero_points": zero_points})
    weights = dt.Packed.from_buffer(buffer.flatten().byte(), (16, len(table)), codes, "ba", block=(8, 1), **tables)
    shifts = tables.get("zero_points", 0 * scales).repeat_interleave(8, 0)
    values = (table[stored.T] - shifts) * scales.repeat_interleave(8, 0)
    for k in range(0, 16, 1 if len(table) == 16 else 3):
        result, reader = read_by_a_row(torch.eye(16, device=DEVICE)[k : k + 1] * 2.0**100, weights.to(DEVICE))
        assert reader == "words_to_f32"
        assert_exact(result[0], values[k] * 2.0**100)


@pytest.mark.parametrize(
    ("name", "k", "reader"),
    [
        *((name, 328, "words_to_f32") for name in ("GPTQ", "NVFP4", "Q4_K", "Q6_K", "s8 with zero points")),
        ("GPTQ", 324, "through_f32"),
        ("Q6_K", 326, "through_f32"),
    ],
)
def test_a_row_reads_words_where_they_are_whole(name, k, reader):
    (weights, values), src = matrix_of(CASES[name], k, 6), small(1, k, limit=2)
    result, taken = read_by_a_row(src.to(DEVICE, HALF), weights.to(DEVICE, HALF))
    assert taken == reader
    assert_exact(result, src.double() @ values)


def test_a_gradient_through_act_order_weights_too_deep_for_a_block(monkeypatch, own_plans):
    monkeypatch.setattr(permutation, "LONGEST_GATHERED", 512)
    (weights, values), grad = matrix_of(CASES["act-order"], 1088, 32), small(3, 32)
    src = small(3, 1088, dtype=HALF, device=DEVICE).requires_grad_()
    with dt.using("triton"):
        dt.matmul(src, weights.to(DEVICE, HALF)).backward(grad.to(src))
    assert_near(src.grad, grad.double() @ values.T)


@pytest.mark.parametrize("name", ["act-order", "NVFP4", "fp8 in blocks"])
def test_a_layer_with_no_tokens(name):
    gate_up, down = (weights_of(CASES[name], 2, 128, n)[0].to(DEVICE, HALF) for n in (256, 128))
    hidden, shares = (torch.empty(0, n, dtype=HALF, device=DEVICE) for n in (128, 2))
    with dt.using("triton"):
        result = dt.moe(hidden.requires_grad_(), gate_up, down, shares.long(), shares)
        result.sum().backward()
    assert result.shape == hidden.grad.shape == (0, 128)


@pytest.mark.parametrize("scattered", [0, 1 << 21], ids=["gathered", "scattered"])
@pytest.mark.parametrize(("tokens", "experts"), [(1, 8), (9, 3)], ids=["unsorted", "sorted"])
def test_act_order_in_a_layer_with_an_adapter(tokens, experts, scattered, monkeypatch, own_plans):
    monkeypatch.setattr(permutation, "MOST_SCATTERED", scattered)
    (gate_up, first), (down, second) = (weights_of(CASES["act-order"], experts, 128, n) for n in (256, 128))
    a, b = small(experts, 128, 4), small(experts, 4, 256)
    tensors = layer(tokens, 2, experts, 128, 128) | {"gate_up": first + a @ b, "down": second}
    tensors["hidden"] = x = (tensors["hidden"] / 256).requires_grad_(tokens > 1)
    given = {name: tensor.to(DEVICE) for name, tensor in (tensors | {"gate_up": gate_up, "down": down}).items()}
    lora = a.to(DEVICE), b.to(DEVICE), 1.0
    with dt.using("triton"):
        explanation = dt.explain(dt.moe, **given, gate_up_lora=lora)
        assert explanation.impl == ("triton:sorted" if tokens > 1 else "triton:unsorted")
        assert [kernel.name for kernel in explanation.kernels].count("permute_rows") == 2
        result, wanted = dt.moe(**given, gate_up_lora=lora), true_layer(tensors)
        assert_near(result.detach(), wanted.detach())
        if tokens > 1:
            assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, wanted)))
