"""matmul on every family, and PyTorch's dense layers on a `Packed`."""

import pytest
import torch
import torch.nn.functional as F

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.formats.schemes import SCHEMES
from tests.products import F16, F32, assert_exact, assert_near, matmul, small, wide


def true_matmul(src, weights, bias=0):
    rows = matmul(wide(src).reshape(-1, src.shape[-1]), wide(weights))
    return rows.view(*src.shape[:-1], weights.shape[1]) + (wide(bias) if torch.is_tensor(bias) else 0)


SOURCES = {
    "a vector": lambda make: make(72),
    "one row": lambda make: make(1, 1, 72),
    "few rows": lambda make: make(3, 3, 72),
    "many rows": lambda make: make(2, 75, 72),
    "the last token of each": lambda make: make(3, 4, 72)[:, -1:],
    "rows that need a copy": lambda make: make(3, 4, 72)[:, 1:],
    "no rows": lambda make: make(2, 0, 72),
}


@pytest.mark.parametrize("k_fastest", [True, False])
@pytest.mark.parametrize("source", SOURCES)
def test_any_leading_dimensions(target, source, k_fastest):
    def make(*shape):
        return small(*shape, dtype=F16, device=target.device)

    src, weights, bias = SOURCES[source](make), make(40, 72).mT if k_fastest else make(72, 40), make(40)
    assert_exact(dt.matmul(src, weights, bias), true_matmul(src, weights, bias))


def test_a_chain_broadcasts_over_the_leading_dimensions(target):
    src, weights, total, by_token = (
        small(*shape, device=target.device) for shape in ((2, 3, 8), (8, 5), (2, 3, 5), (3, 1))
    )
    expected = true_matmul(src, weights) * wide(by_token) + wide(total)
    for _ in range(2):
        out = total.clone()
        assert dt.matmul(src, weights, post_ops=[post.binary("mul", by_token), post.sum(out)], out=out) is out
        assert_exact(out, expected)


@pytest.mark.parametrize("k_fastest", [True, False])
def test_gradients_lie_as_their_tensors_do(target, k_fastest):
    src, weights, bias, grad = (
        small(*shape, device=target.device) for shape in ((2, 9, 24), (24, 16), (16,), (2, 9, 16))
    )
    leaves = [each.requires_grad_() for each in (src, weights.mT.contiguous().mT if k_fastest else weights, bias)]
    gradients = torch.autograd.grad(dt.matmul(*leaves), leaves, grad)
    rows, grad_rows = src.detach().flatten(0, 1), grad.flatten(0, 1)
    expected = true_matmul(grad, weights.detach().mT), true_matmul(rows.mT, grad_rows), wide(grad_rows).sum(0)
    for gradient, true, leaf in zip(gradients, expected, leaves, strict=True):
        assert_exact(gradient, true)
        assert gradient.stride() == leaf.stride()


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.sampled(2)
def test_quantized_weights_and_the_gradient_through_them(target, scheme, rows):
    dtype = torch.bfloat16 if target.device == "cuda" else F16
    src = torch.randn(rows, 256).to(target.device, dtype).requires_grad_()
    with dt.using(""):
        floats = torch.randn(48, 256).to(target.device, dtype).mT
        weights, alike = dt.quantize(floats, scheme), dt.quantize(floats, target.runs_as(scheme))
        values = dt.reorder(weights, out_dtype=F32)
    with dt.using("ref"):
        expected = dt.matmul(src.detach(), alike, out_dtype=F32)
    result = dt.matmul(src, weights)
    assert_near(result, wide(expected))
    grad = torch.randn_like(result)
    assert_near(torch.autograd.grad(result, src, grad)[0], true_matmul(grad, values.mT))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dense_weights_are_quantized_as_one_expert_is(scheme):
    weights = torch.randn(140, 133)
    dense, expert = dt.quantize(weights, scheme), dt.quantize(weights[None], scheme)
    assert dense.shape == weights.shape
    assert torch.equal(dt.reorder(dense, out_dtype=F32), dt.reorder(expert, out_dtype=F32)[0])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_linear_and_the_matmul_sign_take_a_packed(device, mode):
    layer, src = torch.nn.Linear(64, 24, device=device), torch.randn(3, 4, 64, device=device)[:, 1:]
    weights = dt.quantize(layer.weight.mT, "int4")
    layer.weight = torch.nn.Parameter(weights.mT, requires_grad=False)
    with mode():
        assert torch.equal(layer(src), dt.matmul(src, weights, layer.bias))
        assert_near(layer(src).detach(), true_matmul(src, dt.reorder(weights, out_dtype=F32), layer.bias.detach()))
        for result in (src @ weights, torch.matmul(src, weights), F.linear(src, weight=weights.mT)):
            assert torch.equal(result, dt.matmul(src, weights))


def test_a_linear_with_a_packed_is_compiled_and_lowered():
    layer, src = torch.nn.Linear(64, 24), torch.randn(3, 64, requires_grad=True)
    layer.weight = torch.nn.Parameter(dt.quantize(layer.weight.mT, "int8").mT, requires_grad=False)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(src).sin().sum(), src) for each in (compiled, layer)))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(src).dtype is torch.bfloat16


@pytest.mark.parametrize("width", [64, 33])
@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8_block"])
def test_an_embedding_decodes_the_rows_of_a_packed(device, scheme, width):
    table = dt.quantize(torch.randn(300, width, device=device).mT, scheme).mT
    ids = torch.tensor([[0, 299, 128], [127, 5, 5]], device=device)
    assert torch.equal(F.embedding(ids, table), dt.reorder(table, out_dtype=F32)[ids])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": torch.ones(5, 8)}, r"expected \[\.\.\., 5\].*as weights\.mT"),
        ({"weights": torch.ones(1, 8, 5)}, r"weights has shape \[1, 8, 5\]; expected \[K, N\]"),
        ({"src": torch.tensor(1.0)}, r"src has shape \[\]"),
        ({"src": torch.ones(2, 8, dtype=torch.int8)}, "src has type s8"),
        ({"bias": torch.ones(1, 5)}, r"bias has shape \[1, 5\]; expected \[N\] = \[5\]"),
        ({"out": torch.ones(2, 4, 5)[:, 1:]}, "can be viewed as one"),
        ({"post_ops": [post.binary("mul", torch.ones(1, 5), per_group=True)]}, "only grouped_gemm has groups"),
    ],
)
def test_refused(arguments, message):
    with pytest.raises(dt.InvalidArguments, match=message):
        dt.matmul(**{"src": torch.ones(2, 3, 8), "weights": torch.ones(8, 5)} | arguments)
