"""Triton's readers for the published formats, forward and backward."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.backends.gpu.gemm import permutation
from tests.products import assert_near, ends, layer, small, true_layer, true_product
from tests.published_formats import CASES, weights_of
from tests.targets import DEVICES, HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

DEVICE = DEVICES[-1]
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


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
