"""Each path through the C++ products, on each family. Data are small integers, so that most sums are exact."""

import pytest
import torch

import dnnl_torch as dt
from tests.cpu_products import SCHEMES, quantized, recorded, threads, with_parts
from tests.guarded import guarded
from tests.products import (
    BF16,
    EMULATED,
    F32,
    FLOATS,
    assert_exact,
    assert_near,
    ends,
    laid_out,
    layer,
    name_of,
    powers_of_two,
    small,
    true_layer,
    true_product,
    wide,
)

# Every kernel for few rows, every tile's height and width, and a group that is cut into blocks.
ROWS = [1, 2, 3, 4, 0, 5, 8, 9, 12, 13, 25, 28, 33, 49, 65] + ([] if EMULATED else [129, 257])
FEW_ROWS = [1, 2, 4, 7, 27]
TAGS = ("abc", "acb")


def test_the_kernels_are_named_for_their_family(family):
    tensors = layer(2, 1, 2, 8, 8)
    assert dt.explain(dt.grouped_gemm, tensors["hidden"], tensors["gate_up"], ends([1, 1])).impl == f"{family}:gemm"
    assert dt.explain(dt.moe, **tensors).impl == f"{family}:fused"


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize(
    ("sizes", "k", "n"), [(ROWS, 134, 53), (FEW_ROWS, 67, 17), (FEW_ROWS, 9, 70)], ids=["even K", "odd K", "short K"]
)
def test_every_count_of_rows_stays_in_bounds(family, sizes, k, n, dtype, tag):
    src, weights = small(sum(sizes), k, dtype=dtype), laid_out(small(len(sizes), k, n, dtype=dtype), tag)
    expected = true_product(src, weights, sizes)
    for order in (1, -1):  # So that the fewest rows, and the most, meet the end of memory.
        given = (src, weights) if order == 1 else (src.flip(0), laid_out(weights.flip(0), tag))
        out = guarded(torch.empty(expected.shape, dtype=dtype))
        dt.grouped_gemm(*map(guarded, given), ends(sizes[::order]), out=out)
        assert_exact(out, expected if order == 1 else expected.flip(0))


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize(
    ("sizes", "k", "n"), [([1, 26], 8230, 3), ([1, 26], 6, 4200), ([130], 1100, 5)], ids=["deep", "wide", "tall"]
)
def test_sizes_past_every_cache_block(family, sizes, k, n, dtype, tag):
    src, weights = small(sum(sizes), k, dtype=dtype), laid_out(small(len(sizes), k, n, dtype=dtype), tag)
    assert_exact(dt.grouped_gemm(src, weights, ends(sizes), out_dtype=F32), true_product(src, weights, sizes))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("tags", [("abc", "abc"), ("abc", "acb"), ("acb", "abc"), ("acb", "acb")], ids="-".join)
@pytest.mark.parametrize("m", [1, 35])
def test_offsets_cut_k_in_any_order(family, m, tags, dtype):
    sizes = [1, 0, 34, 7]
    src, weights = laid_out(small(m, 42, dtype=dtype), tags[0]), laid_out(small(42, 19, dtype=dtype), tags[1])
    assert_exact(dt.grouped_gemm(guarded(src), guarded(weights), ends(sizes)), true_product(src, weights, sizes))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("k", [416, 40, 12], ids=["whole blocks", "a partial block", "short K"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes_both_ways(family, scheme, k, dtype):
    packed, values = quantized(scheme, len(FEW_ROWS), k, 26)
    src = small(sum(FEW_ROWS), k, dtype=dtype)
    src[:, 3::32] = 127  # So that quantizing on the fly loses nothing.
    result = dt.grouped_gemm(src.requires_grad_(), packed, ends(FEW_ROWS))
    assert_exact(result, true_product(src.detach(), values, FEW_ROWS))
    result.backward(grad := small(*result.shape, dtype=dtype))
    assert_exact(src.grad, true_product(grad, values.mT, FEW_ROWS))


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
@pytest.mark.parametrize("rows", [1, 3, 27])
def test_4_bit_weights_stay_in_bounds(family, scheme, rows):
    packed, values = quantized(scheme, 1, 160, 5)
    moved = with_parts(packed, guarded)
    src = small(rows, 160, dtype=BF16)
    assert_exact(dt.grouped_gemm(src, moved, ends([rows])), true_product(src, values, [rows]))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("k", [32, 288, 512, 8192 + 96])
@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_few_rows_of_every_magnitude_meet_4_bit_weights(family, scheme, k, dtype):
    sizes = [1, 2, 3] if k < 8192 else [1]
    packed, values = quantized(scheme, len(sizes), k, 5)
    for scale in (2.0**-110, 2.0**-60, 1, 2.0**25, 2.0**100):
        src = small(sum(sizes), k, dtype=dtype) * scale
        assert_exact(dt.grouped_gemm(src, packed, ends(sizes)), true_product(src, values, sizes))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_infinities_and_nans_pass_through_4_bit_weights(family, scheme, rows, dtype):
    packed, values = quantized(scheme, 1, 160, 64)
    for special in (torch.inf, -torch.inf, torch.nan):
        src = small(rows, 160, dtype=dtype)
        src[-1, 157] = special
        assert_exact(dt.grouped_gemm(src, packed, ends([rows])), true_product(src, values, [rows]))


@pytest.mark.parametrize(("scheme", "code", "value"), [("int4", 15, 15), ("mxfp4", 7, 6), ("mxfp4", 15, -6)])
def test_the_largest_products_with_4_bit_weights_do_not_overflow(family, scheme, code, value):
    """Every mantissa of bfloat16, with either sign, fills a row."""
    src = (torch.arange(128, 256) * torch.tensor([[1], [-1]])).view(256, 1).expand(256, 32).to(BF16)
    packed = dt.quantize(torch.zeros(1, 32, 1, dtype=BF16), scheme)
    packed.buffer.fill_(code * 17)
    packed.scales.fill_(1 if scheme == "int4" else 127)
    results = [dt.grouped_gemm(rows, packed, ends([4])) for rows in src.split(4)]
    assert_exact(torch.cat(results), wide(src[:, :1]) * 32 * value)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("scheme", ["int8", "int4", "mxfp4"])
def test_an_outlier_that_meets_weights_of_zero_costs_its_neighbours_nothing(family, scheme, dtype):
    weights = small(len(FEW_ROWS), 96, 5, dtype=BF16)
    weights[:, 5] = 0
    packed = dt.quantize(weights, scheme)
    packed.scales.fill_(127 if scheme == "mxfp4" else 1)
    src = small(sum(FEW_ROWS), 96, dtype=dtype)
    expected = true_product(src, dt.reorder(packed, out_dtype=F32), FEW_ROWS)
    for outlier in (1e5, 1e9, -1e30):
        src[:, 5] = outlier
        assert_exact(dt.grouped_gemm(src, packed, ends(FEW_ROWS)), expected)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_no_row_changes_the_bits_of_another(family, scheme, dtype):
    sizes = [2, 4, 7, 27]
    weights = torch.randn(len(sizes), 40, 96).to(dtype).mT
    weights = dt.quantize(weights, scheme) if scheme else weights
    src, last = torch.randn(sum(sizes), 96).to(dtype), ends(sizes, dtype=torch.int64) - 1
    before = dt.grouped_gemm(src, weights, ends(sizes)).index_fill(0, last, 0)
    for special in (torch.nan, torch.inf, 1e35, 1e-35, 0):
        after = dt.grouped_gemm(src.index_fill(0, last, special), weights, ends(sizes))
        assert torch.equal(after.index_fill(0, last, 0), before)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
def test_zero_points_of_4_bit_codes_may_be_any_byte(family, dtype):
    packed, values = quantized("int4", len(FEW_ROWS), 416, 5)
    extra = torch.randint(241, packed.zero_points.shape) * (torch.rand(packed.zero_points.shape) < 0.2)
    packed.zero_points.add_(extra.to(torch.uint8))
    values = values - (extra * wide(packed.scales)).repeat_interleave(32, 1)
    src = small(sum(FEW_ROWS), 416, dtype=dtype)
    assert_exact(dt.grouped_gemm(src, packed, ends(FEW_ROWS)), true_product(src, values, FEW_ROWS))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("k", [72, 1024 + 8])
def test_weights_give_the_same_bits_read_in_place_or_copied(family, k, dtype):
    """Tiles can read dense columns where they lie, and not every other element."""
    sizes, n = [13, 30] if EMULATED else [13, 30, 48, 70], 48
    src, weights = torch.randn(sum(sizes), k).to(dtype), torch.randn(len(sizes), n, k).to(dtype)
    spaced = weights.repeat_interleave(2, 2)[:, :, ::2]
    result = dt.grouped_gemm(src, guarded(weights).mT, ends(sizes), out_dtype=F32)
    assert_near(result, true_product(src, weights.mT, sizes))
    assert torch.equal(result, dt.grouped_gemm(src, spaced.mT, ends(sizes), out_dtype=F32))


def test_rows_quantized_on_the_fly_keep_their_own_scales_and_nans(family):
    packed, values = quantized("w8a8", 2, 50, 9)
    src = torch.randn(30, 50) * 10.0 ** torch.randint(-3, 4, (30, 1))
    src[1], src[2, 7], src[20, 49] = 0, torch.nan, torch.nan
    scales = src.abs().amax(1, keepdim=True) / 127
    rounded = (src / scales).round().nan_to_num() * scales
    expected = true_product(rounded, values, [3, 27])
    torch.testing.assert_close(
        wide(dt.grouped_gemm(src, packed, ends([3, 27])) / scales),
        expected / scales,
        rtol=1e-5,
        atol=0.1,
        equal_nan=True,
    )


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("weight_type", [torch.int8, torch.uint8], ids=name_of)
@pytest.mark.parametrize("src_type", [torch.int8, torch.uint8], ids=name_of)
def test_bytes_never_saturate_or_round(family, src_type, weight_type, tag):
    def extremes(dtype, *shape):
        info = torch.iinfo(dtype)
        return torch.where(torch.rand(shape) < 0.95, info.min or info.max, torch.randint(info.min, info.max, shape)).to(
            dtype
        )

    sizes, k = [2, 14], 1204 + (tag == "abc")
    src, weights = extremes(src_type, 16, k), laid_out(extremes(weight_type, 2, k, 7), tag)
    expected = true_product(src, weights, sizes)
    assert expected.abs().min() > 2**24
    assert_exact(dt.grouped_gemm(guarded(src), guarded(weights), ends(sizes), out_dtype=torch.int32), expected)


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("block", [(16, 1), (5, 1), (1, 8), (32, 8)], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
def test_any_blocks_of_scales_and_zero_points(family, dtype, block, tag):
    sizes, k, n = [1, 27], 70, 61
    src, codes = small(28, k, dtype=dtype), laid_out(small(2, k, n, dtype=torch.int8, limit=7), tag)
    shape = (2, -(-k // block[0]), -(-n // block[1]))
    scales, zero_points = powers_of_two(*shape), small(*shape, dtype=torch.int8)
    big_scales, big_zero_points = (
        wide(table).repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)[:, :k, :n]
        for table in (scales, zero_points)
    )
    result = dt.grouped_gemm(
        src, codes, ends(sizes), weight_scales=scales, weight_zero_points=zero_points, weight_block=block
    )
    assert_exact(result, true_product(src, (codes - big_zero_points) * big_scales, sizes))


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_layer_of_quantized_experts(family, scheme, tokens):
    tensors = layer(tokens, 2, 2, 64, 32, dtype=BF16, bias=True)
    # Small enough to keep the gate smooth, and on the grid that quantizing on the fly will choose.
    tensors["hidden"] = small(tokens, 64, dtype=BF16, limit=127).index_fill(1, torch.tensor([3, 35]), 127) / 2**14
    (gate_up, gate_up_values), (down, down_values) = quantized(scheme, 2, 64, 64), quantized(scheme, 2, 32, 64)
    ours = {name: tensors[name].requires_grad_() for name in ("hidden", "expert_weights")}
    exact = {name: wide(tensor).detach().requires_grad_() for name, tensor in ours.items()}
    result = dt.moe(**tensors | {"gate_up": gate_up, "down": down})
    expected = true_layer(tensors | exact | {"gate_up": gate_up_values, "down": down_values})
    grad = small(*result.shape, dtype=BF16)
    result.backward(grad)
    expected.backward(wide(grad))
    pairs = [(result, expected.detach()), *((ours[name].grad, exact[name].grad) for name in ours)]
    for actual, wanted in pairs:
        assert (wide(actual) - wanted).norm() < (0.04 if scheme.endswith("a8") else 0.01) * wanted.norm()


def _train(tensors, grad):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items() if tensor.is_floating_point()}
    result = dt.moe(**tensors | leaves)
    return result, *torch.autograd.grad(result, list(leaves.values()), grad)


@pytest.mark.skipif(EMULATED, reason="the driver is the same everywhere, and this takes minutes to emulate")
@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
def test_a_layer_of_several_waves_has_the_same_bits_on_any_threads(family, dtype, tag):
    tensors = layer(320, 2, 3, 4100, 10, dtype=dtype, tag=tag, bias=True)
    tensors["hidden"] += torch.randn_like(tensors["hidden"])
    grad = torch.randn_like(tensors["hidden"])
    with threads(1):
        alone = _train(tensors, grad)
    assert_near(alone[0], true_layer(tensors))
    with threads(3):
        assert all(map(torch.equal, _train(tensors, grad), alone))


@pytest.mark.skipif(EMULATED, reason="this takes minutes to emulate")
def test_bands_of_columns_add_up_the_same_bits_as_whole_rows(family):
    """Up to two threads have a band to spare at this width. Some tokens choose an expert twice, and some only one."""
    tensors = layer(130, 2, 3, 805, 10, bias=True)
    tensors["expert_ids"][::7, 1] = tensors["expert_ids"][::7, 0]
    tensors["expert_ids"][::11, 0] = -1
    results, counts = [], []
    for count in 1, 2, 3:
        with threads(count), recorded() as tasks:
            results.append(dt.moe(**tensors))
        counts.append(sum(task.method == "panel_tiles" for task in tasks))  # Only `down` has so short a K.
    assert counts[1] == 3 * 3 != counts[2]
    assert_near(results[0], true_layer(tensors))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("tag", TAGS)
def test_products_have_the_same_bits_on_any_threads(family, tag):
    sizes = [1, 7, 30]
    src, weights = torch.randn(38, 130), laid_out(torch.randn(3, 130, 330), tag)
    results = []
    for count in (1, 2, 5):
        with threads(count):
            results.append(dt.grouped_gemm(src, weights, ends(sizes)))
    assert_near(results[0], true_product(src, weights, sizes))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
