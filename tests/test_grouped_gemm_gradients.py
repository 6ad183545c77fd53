"""grouped_gemm's gradients, on every implementation."""

import math

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from tests.calls import Recorder
from tests.layouts import spread
from tests.products import (
    BF16,
    F16,
    F32,
    assert_exact,
    assert_near,
    dirty_allocator,
    ends,
    laid_out,
    name_of,
    powers_of_two,
    require,
    small,
    true_product,
    wide,
)
from tests.test_grouped_gemm import REGIMES, chains, problem, starting_at_an_odd_element

pytestmark = pytest.mark.sampled(3)

USUAL = "empty ends and a tail"


def check(ours, true, leaves, live=None, check=assert_exact):
    """Rows from `live` on get NaN as the result's gradient."""
    leaves = [leaf.requires_grad_() for leaf in leaves]
    wides = [wide(leaf.detach()).nan_to_num(0).requires_grad_() for leaf in leaves]
    result = ours(*leaves)
    grad = small(*result.shape, dtype=result.dtype, device=result.device)
    expected = torch.autograd.grad(true(*wides), wides, wide(grad))
    if live is not None:
        grad[live:] = math.nan
    for leaf in leaves:
        dirty_allocator(*leaf.shape, dtype=leaf.dtype, device=leaf.device)
    gradients = torch.autograd.grad(result, leaves, grad)
    for leaf, gradient, value in zip(leaves, gradients, expected, strict=True):
        assert gradient.dtype is leaf.dtype
        check(gradient, value)
    return gradients


VARIANTS = [
    *((shape, F16, "acb") for shape in (*REGIMES, USUAL, "odd K and N", "no rows", "only a tail", "no K", "no N")),
    *((USUAL, dtype, "abc") for dtype in (F32, BF16)),
    ("odd K and N", BF16, "abc"),
    ("large and aligned", BF16, "abc"),
]


@pytest.mark.parametrize(("shape", "dtype", "tag"), VARIANTS, ids=name_of)
def test_src_weights_and_bias(target, shape, dtype, tag):
    src, weights, offsets, sizes = problem(target, shape, dtype, tag)
    leaves = src, weights, small(*weights.shape[::2], device=target.device)
    gradients = check(
        lambda x, w, b: dt.grouped_gemm(x, w, offsets, b),
        lambda x, w, b: true_product(x, w, sizes, b),
        leaves,
        sum(sizes),
    )
    assert gradients[1].stride() == weights.stride() or weights.numel() == 0


@pytest.mark.parametrize("shape", [USUAL, "odd K and N"])
def test_offsets_that_cut_k(target, shape):
    x, weights, offsets, sizes = problem(target, shape)
    leaves = x.mT, small(len(x), weights.shape[2], dtype=F16, device=target.device)
    check(lambda a, b: dt.grouped_gemm(a, b, offsets), lambda a, b: true_product(a, b, sizes), leaves)


SCALES = {  # Their shapes for src [17, 64] and weights [4, 64, 32], and their blocks.
    "rows and columns": ((17,), None, (4, 32), None),
    "one each": ((), None, (), None),
    "partial blocks": ((17, 2), (1, 48), (4, 2, 2), (48, 24)),
}


@pytest.mark.parametrize("case", SCALES)
def test_scales(target, case):
    src, weights, offsets, sizes = problem(target, USUAL, F32)
    rows, src_block, columns, weight_block = SCALES[case]
    leaves = src, weights, *(powers_of_two(*shape, device=target.device) for shape in (rows, columns))

    def scaled(data, scales, block):
        return data * (spread(scales, data.shape, block) if block else scales.unsqueeze(1) if scales.ndim else scales)

    def ours(x, w, s, t):
        return dt.grouped_gemm(
            x, w, offsets, src_scales=s, weight_scales=t, src_block=src_block, weight_block=weight_block
        )

    check(
        ours,
        lambda x, w, s, t: true_product(scaled(x, s, src_block), scaled(w, t, weight_block), sizes),
        leaves,
        sum(sizes),
    )


def test_scales_of_integers(target):
    src, weights, offsets, sizes = problem(target, USUAL, F32)
    src, weights = src.nan_to_num(0).to(torch.int8), weights.to(torch.int8)
    zero_points = small(4, 32, dtype=torch.int8, device=target.device)
    centred = wide(weights) - wide(zero_points)[:, None]
    check(
        lambda s, t: dt.grouped_gemm(
            src, weights, offsets, src_scales=s, weight_scales=t, weight_zero_points=zero_points, out_dtype=F32
        ),
        lambda s, t: true_product(wide(src) * s[:, None], centred * t[:, None], sizes),
        [powers_of_two(*shape, device=target.device) for shape in ((17,), (4, 32))],
        sum(sizes),
    )


@pytest.mark.parametrize(
    "chain", ["relu", "swish by row", "by column, by expert, by both", "number, prelu, select, sum"]
)
def test_through_a_chain(target, chain):
    src, weights, offsets, sizes = problem(target, USUAL, F32)
    post_ops, finish = chains(len(src), weights.shape[2], sizes, target.device)[chain]
    check(
        lambda x, w: dt.grouped_gemm(x, w, offsets, post_ops=post_ops),
        lambda x, w: true_product(x, w, sizes, finish=finish),
        (src, weights),
        sum(sizes),
        assert_near,
    )


def test_operands_of_a_chain(target):
    src, weights, offsets, sizes = problem(target, USUAL)
    live, repeats = sum(sizes), torch.tensor(sizes)
    leaves = [small(*shape, device=target.device) for shape in ((17, 1), (32,), (4, 1), (4, 32), (17, 32))]
    leaves[0][live:] = leaves[4][live:] = math.nan

    def ours(row, column, expert, both, full):
        grouped = post.binary("mul", expert, per_group=True), post.binary("sub", both, per_group=True)
        chain = [post.binary("add", column), *grouped, post.binary("mul", row), post.sum(full, 0.5)]
        return dt.grouped_gemm(src, weights, offsets, post_ops=chain, out_dtype=F32)

    def true(row, column, expert, both, full):
        expert, both = expert.repeat_interleave(repeats, 0), both.repeat_interleave(repeats, 0)
        return true_product(
            src, weights, sizes, finish=lambda r: ((r + column) * expert - both) * row[:live] + full[:live] / 2
        )

    check(ours, true, leaves, live)


def test_an_unwritten_tail_and_an_idle_expert(target):
    src, weights, bias = (torch.ones(shape, device=target.device) for shape in ((4, 8), (3, 8, 8), (3, 8)))
    src[3] = math.nan
    result = dt.grouped_gemm(
        src.requires_grad_(), weights.requires_grad_(), ends([2, 0, 1], target.device), bias.requires_grad_()
    )
    result.backward(src.detach())
    for tensor, each in (
        (result, [9, 9, 9, 0]),
        (src.grad, [8, 8, 8, 0]),
        (weights.grad, [2, 0, 1]),
        (bias.grad, [2, 0, 1]),
    ):
        assert [part.unique().tolist() for part in tensor] == [[value] for value in each]


def test_odd_starts_shared_weights_and_the_gradient_of_a_sum(target):
    require(target, BF16)
    src, weights, offsets, sizes = problem(target, "odd K and N", BF16)
    src, one = (starting_at_an_odd_element(tensor).requires_grad_() for tensor in (src.nan_to_num(0), weights[:1]))
    x, w = (wide(tensor.detach()).requires_grad_() for tensor in (src, one))
    dt.grouped_gemm(src, one.expand_as(weights), offsets).sum().backward()
    true_product(x, w.expand_as(weights), sizes).sum().backward()
    assert_exact(src.grad, x.grad), assert_exact(one.grad, w.grad)


@pytest.mark.parametrize("trained", [0, 1, 3], ids=["src", "weights", "bias"])
def test_what_is_frozen_is_neither_computed_nor_kept(trained):
    inputs = [small(6, 8), small(2, 8, 4), ends([2, 4]), small(2, 4)]
    inputs[trained].requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        result = dt.grouped_gemm(*inputs)
    assert [tensor.shape for tensor in kept] == {0: [(2, 8, 4), (2,)], 1: [(6, 8), (2,)], 3: [(2,)]}[trained]
    with Recorder() as recorder:
        result.backward(torch.ones(6, 4))
    assert recorder.count == 1


def test_a_write_is_seen_by_autograd():
    src, weights, offsets = small(4, 4), small(1, 4, 4), ends([4])
    for _ in range(2):
        y = src.clone().requires_grad_().exp()
        dt.grouped_gemm(src, weights, offsets, out=y.detach())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_the_result_may_be_changed_in_place():
    src, weights = small(4, 4).requires_grad_(), laid_out(small(1, 4, 4), "acb")
    dt.grouped_gemm(src, weights, ends([4])).mul_(2).sum().backward()
    assert_exact(src.grad, 2 * weights[0].sum(1).expand(4, 4))
