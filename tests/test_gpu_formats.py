"""Triton's readers for the published formats, forward and backward."""

import pytest
import torch

import dnnl_torch as dt
from tests.products import assert_near, ends, small, true_product
from tests.published_formats import CASES, weights_of
from tests.targets import DEVICES, HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

DEVICE = DEVICES[-1]
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


@pytest.mark.parametrize("kernel", ["triton:vector", "triton:tiled"])
@pytest.mark.parametrize("name", ["GPTQ", "NVFP4", "Q4_K", "Q6_K", "offsets by column", "blocks of 48"])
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
