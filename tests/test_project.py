"""project, the dense products of a decode step with their norm, on every family."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.formats.schemes import SCHEMES
from dnnl_torch.ops.project import project
from tests.products import F16, F32, assert_exact, assert_near, matmul, small, wide
from tests.published_formats import CASES, matrix_of

WIDTHS = (40, 9, 16)


def half(target):
    return torch.bfloat16 if target.device == "cuda" else F16


def expect_one_launch(target, rows, *arguments, **options):
    if target.family == "triton":
        assert dt.explain(project, *arguments, **options).impl == ("triton:vector" if rows <= 4 else "triton:steps")


@pytest.mark.parametrize("rows", [1, 3, 6])
@pytest.mark.parametrize("count", [1, 3])
def test_the_products_lie_side_by_side(target, count, rows):
    like = {"dtype": half(target), "device": target.device}
    src = small(rows, 100, **like)[:, :72]
    weights, biases = [small(n, 72, **like).mT for n in WIDTHS[:count]], [small(n, **like) for n in WIDTHS[:count]]
    expect_one_launch(target, rows, src, weights, biases)
    result, total, normed = project(src, weights, biases)
    assert total is None and normed is None
    assert_exact(result, matmul(wide(src), wide(torch.cat(weights, 1))) + wide(torch.cat(biases)))


@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.parametrize("scale", [None, 1.0, 0.25], ids=["no residual", "residual", "scaled"])
def test_the_norm_comes_first(target, scale, rows):
    like = {"dtype": half(target), "device": target.device}
    src, residual, gains = small(rows, 200, **like), small(rows, 200, **like), torch.randn(200).to(**like)
    weights = [torch.randn(n, 200).to(**like).mT for n in WIDTHS]
    options = {"norm": gains, "eps": 0.5} | ({"residual": residual, "residual_scale": scale} if scale else {})
    expect_one_launch(target, rows, src, weights, **options)
    result, total, normed = project(src, weights, **options)
    true_total = wide(residual) + scale * wide(src) if scale else wide(src)
    assert_exact(total, true_total)
    assert_near(normed, true_total * (true_total.square().mean(1, keepdim=True) + 0.5).rsqrt() * wide(gains))
    assert_near(result, matmul(wide(normed), wide(torch.cat(weights, 1))))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_weights(target, scheme):
    src = torch.randn(2, 384).to(target.device, half(target))
    with dt.using("ref"):
        floats = [torch.randn(n, 384).to(src).mT for n in (256, 130, 144)]
        weights, alike = ([dt.quantize(each, name) for each in floats] for name in (scheme, target.runs_as(scheme)))
        expected = torch.cat([dt.matmul(src, each, out_dtype=F32) for each in alike], 1)
    expect_one_launch(target, 2, src, weights)
    assert_near(project(src, weights).result, wide(expected))


@pytest.mark.parametrize("name", ["GPTQ", "NVFP4", "Q4_K", "Q6_K"])
def test_each_product_reads_its_own_tables(target, name):
    src, drawn = small(2, 328, limit=2), [matrix_of(CASES[name], 328, n) for n in WIDTHS]
    arguments = src.to(target.device, half(target)), [each.to(target.device, half(target)) for each, _ in drawn]
    expect_one_launch(target, 2, *arguments)
    assert_near(project(*arguments).result, matmul(wide(src), torch.cat([values for _, values in drawn], 1)))


def test_weights_of_different_formats_take_a_product_each(device):
    src, dense = small(1, 64, device=device), small(16, 64, device=device).mT
    weights = [dense, dt.quantize(dense, "int8"), dense.contiguous()]
    assert dt.explain(project, src, weights).impl.endswith(":steps")
    assert torch.equal(project(src, weights).result, torch.cat([dt.matmul(src, each) for each in weights], 1))


def test_opcheck(device):
    src, weights = torch.randn(2, 8, device=device), torch.randn(8, 4, device=device)
    options = {"norm": src[0].clone(), "residual": src.cos()}
    assert set(torch.library.opcheck(torch.ops.dnnl_torch._project, (src, weights), options).values()) == {"SUCCESS"}
