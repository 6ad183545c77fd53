"""The hand-over to PyTorch's products."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.backends.cpu import aten, isa
from dnnl_torch.core.spec import spec_of
from tests.products import BF16, F32, assert_exact, assert_near, ends, layer, small, true_layer, true_product, wide


@pytest.mark.parametrize(
    ("features", "dtype", "rows", "post_ops", "handed_over"),
    [
        ({"amx_bf16"}, BF16, 64, (), True),
        ({"amx_bf16"}, BF16, 63, (), False),
        ({"amx_bf16"}, F32, 64, (), False),
        ({"amx_bf16"}, BF16, 64, [post.eltwise("relu")], False),
        ({"avx512_bf16"}, BF16, 64, (), False),
    ],
)
def test_only_many_plain_bf16_rows_on_amx_are_handed_over(monkeypatch, features, dtype, rows, post_ops, handed_over):
    monkeypatch.setattr(isa, "FEATURES", features)
    monkeypatch.setattr(isa, "_CAP", "portable")
    tensors = layer(rows, 1, 2, 8, 8, dtype=dtype)
    chosen = [dt.explain(dt.grouped_gemm, tensors["hidden"], tensors["gate_up"], ends([1, 1]), post_ops=post_ops)]
    chosen += [] if post_ops else [dt.explain(dt.moe, **tensors)]
    assert {each.impl == "aten:mm" for each in chosen} == {handed_over}


def test_nothing_is_handed_over_where_our_kernels_have_amx(monkeypatch):
    monkeypatch.setattr(isa, "FEATURES", {"amx_bf16"})
    monkeypatch.setattr(isa, "why_not", lambda family: "")
    (objection,) = aten._objections(torch.device("cpu"), [spec_of(small(64, 8, dtype=BF16))], 64, 1)
    assert "the avx512 kernels use AMX too" in objection


@pytest.mark.parametrize("biased", [False, True])
def test_products_and_their_gradients(biased):
    sizes = [3, 0, 5]
    src, weights = small(10, 6, dtype=BF16).requires_grad_(), small(3, 7, 6, dtype=BF16).mT.requires_grad_()
    bias, grad = small(3, 7, dtype=BF16) if biased else None, small(10, 7, dtype=BF16)
    with dt.using("aten"):
        result = dt.grouped_gemm(src, weights, ends(sizes), bias)
        result.backward(grad)
    assert_exact(result, true_product(src, weights, sizes, bias))
    assert_exact(src.grad, true_product(grad, weights.mT, sizes))
    assert_exact(weights.grad, true_product(src.mT, grad, sizes))


def test_bad_offsets_are_refused():
    with dt.using("aten"), pytest.raises(dt.InvalidArguments, match=r"offsets\[1\] is 9"):
        dt.grouped_gemm(small(4, 2), small(2, 2, 2), ends([1, 8]))


def test_a_layer_and_its_gradients():
    tensors = layer(9, 2, 3, 16, 8, dtype=BF16, bias=True)
    ours = {name: tensor.requires_grad_() for name, tensor in tensors.items() if tensor.is_floating_point()}
    exact = {name: wide(tensor).detach().requires_grad_() for name, tensor in ours.items()}
    expected, grad = true_layer(tensors | exact), torch.randn(9, 16).to(BF16)
    expected.backward(wide(grad))
    with dt.using("aten"):
        result = dt.moe(**tensors)
        result.backward(grad)
    assert_near(result, expected)
    for name in ours:
        assert_near(ours[name].grad, exact[name].grad, BF16)
