"""grouped_gemm's values, on every implementation."""

import math

import pytest
import torch
import torch.nn.functional as F

import dnnl_torch as dt
from dnnl_torch import post
from tests.products import (
    BF16,
    F16,
    F32,
    FLOATS,
    assert_exact,
    assert_near,
    dirty_allocator,
    ends,
    is_slow,
    laid_out,
    name_of,
    powers_of_two,
    require,
    small,
    true_product,
    wide,
)

pytestmark = pytest.mark.sampled(5)

SHAPES = {  # rows of each group, rows after the last, K, N
    "one row": ([0, 1, 0], 0, 64, 64),
    "few rows": ([2, 0, 1, 3], 0, 128, 96),
    "empty ends and a tail": ([0, 5, 9, 0], 3, 64, 32),
    "odd K and N": ([3, 17], 2, 9, 7),
    "past every tile edge": ([17, 129], 1, 65, 129),
    "large and aligned": ([130, 0, 257, 141], 5, 136, 272),
    "long K": ([1, 40], 0, 1096, 48),
    "many groups": ([1, 0, 2] * 45, 1, 16, 16),
    "one column": ([4, 2], 0, 24, 1),
    "K of one": ([4, 2], 0, 1, 24),
    "no K": ([2, 1], 1, 0, 16),
    "no N": ([2, 1], 0, 16, 0),
    "no rows": ([0, 0], 0, 16, 16),
    "only a tail": ([0, 0], 5, 16, 16),
}
SMALLER = SHAPES | {
    "past every tile edge": ([9, 33], 1, 33, 65),
    "large and aligned": ([66, 0, 41], 5, 24, 80),
    "long K": ([1, 12], 0, 552, 16),
    "many groups": ([1, 0, 2] * 6, 1, 16, 16),
}
REGIMES = ("few rows", "large and aligned")
# Each is a kernel to compile on a GPU, so only the shapes that select a schedule meet every type and order.
VARIANTS = [
    pytest.param(shape, dtype, tag, id=f"{shape}-{name_of(dtype)}-{tag}", marks=[pytest.mark.slow] * (not quick))
    for shape in SHAPES
    for dtype in FLOATS
    for tag in ("abc", "acb")
    for quick in [shape in REGIMES or (dtype, tag) in ((F32, "abc"), (F16, "acb"))]
]


def problem(target, shape, dtype=F16, tag="acb"):
    """src, weights, offsets and the groups' sizes. Rows after the last group hold NaN."""
    require(target, dtype)
    sizes, tail, k, n = (SMALLER if is_slow(target) else SHAPES)[shape]
    src = small(sum(sizes) + tail, k, dtype=dtype, device=target.device)
    src[sum(sizes) :] = math.nan
    weights = laid_out(small(len(sizes), k, n, dtype=dtype, device=target.device), tag)
    dirty_allocator(len(src), n, dtype=dtype, device=target.device)
    return src, weights, ends(sizes, target.device), sizes


@pytest.mark.parametrize(("shape", "dtype", "tag"), VARIANTS)
def test_product(target, shape, dtype, tag):
    src, weights, offsets, sizes = problem(target, shape, dtype, tag)
    out = torch.full((len(src), weights.shape[2]), math.nan, dtype=dtype, device=target.device)
    assert dt.grouped_gemm(src, weights, offsets, out=out) is out
    assert_exact(out, true_product(src, weights, sizes))


@pytest.mark.parametrize(("shape", "dtype", "tag"), VARIANTS)
def test_offsets_that_cut_k(target, shape, dtype, tag):
    x, weights, offsets, sizes = problem(target, shape, dtype)
    dy = small(len(x), weights.shape[2], dtype=dtype, device=target.device)
    dy[sum(sizes) :] = math.nan
    out = laid_out(torch.full_like(weights, math.nan), tag)
    assert_exact(dt.grouped_gemm(x.mT, dy, offsets, out=out), true_product(x.mT, dy, sizes))


@pytest.mark.parametrize("shape", REGIMES)
def test_offsets_that_cut_contiguous_rows(target, shape):
    x, weights, offsets, sizes = problem(target, shape)
    x, dy = x.mT.contiguous(), small(weights.shape[2], len(x), dtype=F16, device=target.device).mT
    assert_exact(dt.grouped_gemm(x, dy, offsets, out_dtype=F32), true_product(x, dy, sizes))


@pytest.mark.parametrize("shape", [*REGIMES, "odd K and N", "no K"])
def test_bias_and_scales_to_f32_with_int64_offsets(target, shape):
    src, weights, offsets, sizes = problem(target, shape)
    groups, _, n = weights.shape
    bias = small(groups, n, device=target.device)
    rows, columns = powers_of_two(len(src), device=target.device), powers_of_two(groups, n, device=target.device)
    result = dt.grouped_gemm(
        src, weights, offsets.long(), bias, src_scales=rows, weight_scales=columns, out_dtype="F32"
    )
    assert result.dtype is F32
    assert_exact(result, true_product(src * rows[:, None], weights * columns[:, None], sizes, bias))


def test_one_scale_for_a_whole_tensor(target):
    src, weights, offsets, sizes = problem(target, "few rows")
    half, four = torch.tensor(0.5, device=target.device), torch.tensor(4.0, device=target.device)
    result = dt.grouped_gemm(src, weights, offsets, src_scales=half, weight_scales=four)
    assert_exact(result, 2 * true_product(src, weights, sizes))


def starting_at_an_odd_element(tensor):
    return torch.cat((tensor.new_zeros(1), tensor.flatten()))[1:].view(tensor.shape)


def with_gaps(tensor, dim):
    return torch.stack((tensor, torch.full_like(tensor, math.nan)), dim % tensor.ndim + 1).select(
        dim % tensor.ndim + 1, 0
    )


VIEWS = {
    "odd start": starting_at_an_odd_element,
    "gaps between rows": lambda tensor: with_gaps(tensor, -2),
    "gaps between columns": lambda tensor: with_gaps(tensor, -1),
    "first dimension fastest": lambda tensor: tensor.movedim(0, -1).contiguous().movedim(-1, 0),
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "one value": lambda tensor: tensor.new_full((), 2).expand_as(tensor),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", ["few rows", "past every tile edge"])
def test_any_strides(target, shape, view):
    src, weights, offsets, sizes = problem(target, shape)
    bias = small(*weights.shape[::2], dtype=F16, device=target.device)
    src, weights, bias = map(VIEWS[view], (src, weights, bias))
    offsets = torch.stack((offsets, -offsets), dim=1)[:, 0]
    assert_exact(dt.grouped_gemm(src, weights, offsets, bias), true_product(src, weights, sizes, bias))


@pytest.mark.parametrize("shape", REGIMES)
@pytest.mark.parametrize("transposed", [False, True], ids=["window", "transposed window"])
def test_out_is_written_and_nothing_around_it(target, shape, transposed):
    src, weights, offsets, sizes = problem(target, shape)
    m, n = len(src), weights.shape[2]
    frame = torch.full((n + 2, m + 16) if transposed else (m + 2, n + 16), 7.0, dtype=F16, device=target.device)
    window = frame[1:-1, 8:-8].mT if transposed else frame[1:-1, 8:-8]
    assert_exact(dt.grouped_gemm(src, weights, offsets, out=window), true_product(src, weights, sizes))
    window.fill_(7)
    assert (frame == 7).all()


@pytest.mark.parametrize("shape", REGIMES)
def test_nan_stays_in_its_row_and_its_expert(target, shape):
    src, weights, offsets, sizes = problem(target, shape)
    src[sizes[0] - 1, 3], weights[1], weights[2, 5, 7] = math.nan, math.nan, math.nan
    assert_exact(dt.grouped_gemm(src, weights, offsets), true_product(src, weights, sizes))


@pytest.mark.parametrize(
    "dtypes",
    [(BF16, BF16, F32), (F32, BF16, F32), (F16, F32, F16), (F32, F32, BF16), (torch.float64,) * 3],
    ids=lambda dtypes: "-".join(map(name_of, dtypes)),
)
def test_mixed_types(target, dtypes):
    require(target, *dtypes)
    src, weights, offsets, sizes = problem(target, "few rows", dtypes[0])
    result = dt.grouped_gemm(src, weights.to(dtypes[1]), offsets, out_dtype=dtypes[2])
    assert result.dtype is dtypes[2]
    assert_exact(result, true_product(src, weights, sizes))


@pytest.mark.parametrize("shape", REGIMES)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_random_values_keep_f32_accuracy_and_their_bits(target, shape, dtype):
    src, weights, offsets, sizes = problem(target, shape, dtype)
    src.normal_(), weights.normal_()
    threads, result = torch.get_num_threads(), dt.grouped_gemm(src, weights, offsets)
    assert_near(result, true_product(src, weights, sizes))
    if target.family not in ("ref", "aten") and not target.interpreted:
        torch.set_num_threads(threads + 1)
        try:
            assert torch.equal(dt.grouped_gemm(src, weights, offsets), result)
        finally:
            torch.set_num_threads(threads)


def chains(m, n, sizes, device):
    """Each chain, and what it does to the rows that belong to a group."""
    live, sizes = sum(sizes), torch.tensor(sizes)
    full, row, column = small(m, n, dtype=F16, device=device), small(m, 1, device=device), small(n, device=device)
    by_expert, cond = small(len(sizes), 1, device=device), small(m, n, device=device) > 0
    full[live:] = row[live:] = math.nan
    f, r, c, e = wide(full)[:live], wide(row)[:live], wide(column), wide(by_expert).repeat_interleave(sizes, 0)
    shrink = post.eltwise("linear", 1 / 16, 0.5)
    return {
        "relu": ([post.eltwise("relu")], F.relu),
        "swish by row": ([shrink, post.eltwise("swish"), post.binary("mul", row)], lambda x: F.silu(x / 16 + 0.5) * r),
        "by column, by expert, by both": (
            [post.binary("add", column), post.binary("mul", by_expert, per_group=True), post.binary("sub", full)],
            lambda x: (x + c) * e - f,
        ),
        "number, prelu, select, sum": (
            [post.binary("div", 4), post.prelu(column), post.binary("select", row, cond=cond), post.sum(full, 0.5, 1)],
            lambda x: torch.where(cond.cpu()[:live], torch.where(x > 0, x, x * c) / 4, r) + 0.5 * (f - 1),
        ),
        "32 steps": ([post.binary("add", column), post.eltwise("abs")] * 16, lambda x: _repeat(x, c)),
    }


def _repeat(x, column):
    for _ in range(16):
        x = (x + column).abs()
    return x


@pytest.mark.parametrize("chain", chains(1, 1, [1], "cpu"))
@pytest.mark.parametrize("shape", ["empty ends and a tail", "large and aligned"])
def test_chain(target, shape, chain):
    src, weights, offsets, sizes = problem(target, shape)
    bias = small(*weights.shape[::2], dtype=F16, device=target.device)
    post_ops, finish = chains(len(src), weights.shape[2], sizes, target.device)[chain]
    result = dt.grouped_gemm(src, weights, offsets, bias, post_ops=post_ops)
    check = assert_near if "swish" in chain else assert_exact
    check(result, true_product(src, weights, sizes, bias, finish))


@pytest.mark.parametrize("shape", ["empty ends and a tail", "long K", "large and aligned"])
def test_sum_accumulates_in_place(target, shape):
    src, weights, offsets, sizes = problem(target, shape)
    old = small(len(src), weights.shape[2], device=target.device)
    expected = true_product(src, weights, sizes, finish=lambda r: r + 2 * wide(old)[: len(r)])
    assert_exact(dt.grouped_gemm(src, weights, offsets, post_ops=[post.sum(old, 2.0)], out=old), expected)


def test_integer_result_rounds_to_even_and_saturates(target):
    src, weights, offsets, sizes = problem(target, "few rows")
    result = dt.grouped_gemm(src, weights, offsets, post_ops=[post.binary("mul", 2.5)], out_dtype=torch.int8)
    assert_exact(result, (2.5 * true_product(src, weights, sizes)).round().clamp(-128, 127))


BAD_OFFSETS = {"falling": ([8, 4, 12], 1), "negative": ([-2, 8, 12], 0), "past the end": ([4, 8, 20], 2)}


@pytest.mark.parametrize("case", BAD_OFFSETS)
@pytest.mark.parametrize("cuts_k", [False, True], ids=["rows", "K"])
def test_bad_offsets_are_named(target, case, cuts_k):
    values, position = BAD_OFFSETS[case]
    x, offsets = small(12, 16, dtype=F16, device=target.device), torch.tensor(values, device=target.device).int()
    src, weights = (x.mT, x) if cuts_k else (x, x.new_ones(3, 16, 16))
    out = x.new_full((3, 16, 16) if cuts_k else (12, 16), 7)
    with pytest.raises(dt.InvalidArguments, match=rf"offsets\[{position}\] is {values[position]}"):
        dt.grouped_gemm(src, weights, offsets, out=out)
        dt.synchronize()
    assert target.family == "triton" or (out == 7).all()
    dt.synchronize()


def test_an_int64_offset_is_not_truncated(target):
    src, weights, offsets, _ = problem(target, "few rows")
    offsets = offsets.long()
    offsets[3] += 2**32
    with pytest.raises(dt.InvalidArguments, match=r"offsets\[3\] is"):
        dt.grouped_gemm(src, weights, offsets)
        dt.synchronize()


def test_experts_more_than_32_bits_apart(target):
    if is_slow(target):
        pytest.skip("the emulator and the interpreter would touch all 4 GiB")
    memory = torch.empty(2**31 + 64 * 64, dtype=F16, device=target.device)
    weights = memory.as_strided((3, 64, 64), (2**30, 1, 64)).copy_(small(3, 64, 64))
    src = small(1, 64, dtype=F16, device=target.device)
    result = dt.grouped_gemm(src, weights, ends([0, 0, 1], target.device))
    assert_exact(result, true_product(src, weights, [0, 0, 1]))


def test_changed_weights_are_seen(target):
    src, weights, offsets, sizes = problem(target, "few rows")
    dt.grouped_gemm(src, weights, offsets)
    weights.data.neg_()
    assert_exact(dt.grouped_gemm(src, weights, offsets), true_product(src, weights, sizes))
