"""4-bit weights and GGUF's bytes by activations in 8-bit blocks, on each family of C++ kernels."""

import pytest
import torch
import torch.nn.functional as F

import dnnl_torch as dt
from tests.cpu_products import HAS_AMX, quantized, recorded, threads, with_parts
from tests.guarded import guarded
from tests.products import BF16, EMULATED, F32, assert_exact, ends, layer, matmul, name_of, small, true_product, wide
from tests.published_formats import CASES, GGUF_BYTES, weights_of

# Every stream, and every tile's height and width.
ROWS = [1, 2, 3, 4, 0, 5, 8, 9, 14, 16, 17, 33] + ([] if EMULATED else [49, 65, 257])


def tiling(family):
    return "panel_tiles" if family.startswith("avx") else "strip_tiles"


def rounded(src, block=32):
    """What the rows stand for once each block has 8 bits, in float64."""
    blocks = F.pad(src.float(), (0, -src.shape[1] % block)).unflatten(1, (-1, block))
    scales = blocks.abs().amax(2, keepdim=True) / 127
    return (wide((blocks / scales).round().nan_to_num()) * wide(scales)).flatten(1)[:, : src.shape[1]]


def assert_same_sums(actual, src, values, sizes):
    """To within the rounding of f32, on the scale of each sum's own terms."""
    error = (wide(actual) - true_product(src, values, sizes)).abs()
    assert (error <= 2**-20 * true_product(src.abs(), values.abs(), sizes)).all()


@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [(ROWS, 96, 37), ([1, 3, 13], 512 + 160, 51), ([1, 3, 13], 8192 + 544, 5), ([1, 3, 13], 80, 7)],
    ids=["every tile", "several panels", "deep", "a partial block"],
)
def test_blocks_of_any_magnitude_stay_in_bounds(family, sizes, k, n):
    packed, values = quantized("w4a8", len(sizes), k, n)
    src = torch.randn(sum(sizes), k) * (10.0 ** torch.randint(-3, 4, (sum(sizes), k // 16))).repeat_interleave(16, 1)
    src[-1, :32] = 0
    with recorded() as tasks:
        result = dt.grouped_gemm(guarded(src), with_parts(packed, guarded), ends(sizes))
    reader = "scaled u4 as f32" if k % 32 else "int4 as f32" if family == "portable" else "int4 as s8"
    assert {task.reader for task in tasks} == {reader}
    assert_same_sums(result, rounded(src), values, sizes)


@pytest.mark.parametrize(("sizes", "k", "n"), [(ROWS, 256, 29), ([1, 3, 13], 768, 70), ([1, 3, 13], 8192 + 512, 3)])
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_the_4_bit_types_of_gguf_are_multiplied_as_integers(family, name, sizes, k, n):
    """A row whose blocks all reach 127 loses nothing. Some of Q4_K's scales are zero, which leaves only the offset."""
    weights, values = weights_of(CASES[name], len(sizes), k, n, scheme="gguf")
    src = small(sum(sizes), k).index_fill(1, torch.arange(5, k, 32), 127)
    with recorded() as tasks:
        result = dt.grouped_gemm(guarded(src), weights, ends(sizes))
    widened = f"{CASES[name].reader} as {'f32' if family == 'portable' else 's8'}"
    streamed = f"{name} as s8" if family.startswith("avx") else widened
    assert {task[:2] for task in tasks} == {("dot_stream", streamed), (tiling(family), widened)}
    assert_same_sums(result, src, values, sizes)


@pytest.mark.parametrize(
    ("name", "k"), [("Q8_0", 64), ("Q8_0", 480), *((name, k) for name in GGUF_BYTES for k in (768, 8192 + 512))]
)
def test_the_bytes_of_gguf_are_streamed_as_integers(family, name, k):
    sizes = [1, 2, 3, 8, 13]
    weights, values = weights_of(GGUF_BYTES[name], len(sizes), k, 11, scheme="gguf")
    src = torch.randn(sum(sizes), k) * (10.0 ** torch.randint(-2, 3, (sum(sizes), k // 32))).repeat_interleave(32, 1)
    with recorded() as tasks:
        result = dt.grouped_gemm(guarded(src), weights, ends(sizes))
    decoded = f"{GGUF_BYTES[name].reader} as f32"
    streamed = f"{name} as s8" if family.startswith("avx") else decoded
    first, *others = ({task[:2] for task in tasks if task.rows == rows} for rows in sizes)
    assert others == 3 * [{("dot_stream", streamed)}] + [{("strip_tiles", decoded)}]
    explained = dt.explain(dt.grouped_gemm, src, weights, ends(sizes)).kernels[0].variant.partition(",")[0]
    assert first == {("dot_stream", explained)}
    assert explained == streamed or (family, explained) == ("rvv", f"{GGUF_BYTES[name].reader} as s8")  # By its VLEN.
    assert_same_sums(result, rounded(src), values, sizes)


@pytest.mark.parametrize("block", [(128, 1), None], ids=["deep blocks", "a scale for a column"])
@pytest.mark.parametrize("name", ["Q8_0", "Q5_K"])
def test_a_block_of_bytes_may_meet_several_of_a_row(family, name, block):
    case = GGUF_BYTES[name]._replace(block=block, second_block=block and GGUF_BYTES[name].second_block)
    (weights, values), src = weights_of(case, 1, 1024 + 352, 6, scheme="gguf"), torch.randn(1, 1024 + 352)
    assert_same_sums(dt.grouped_gemm(guarded(src), weights, ends([1])), rounded(src), values, [1])


@pytest.mark.parametrize("rows", [1, 2])
def test_the_largest_products_of_bytes_do_not_overflow(family, rows):
    weights, _ = weights_of(GGUF_BYTES["Q8_0"], 1, 288, 3)
    codes = torch.tensor([[-128, -128], [127, 127], [-128, 127]], dtype=torch.int8).repeat(1, 144)
    weights.buffer.copy_(codes.flatten().view(torch.uint8))
    weights.scales.fill_(1)
    for row in codes:
        src, options = row.repeat(rows, 1), {"src_scales": torch.ones(rows, 9), "src_block": (1, 32), "out_dtype": F32}
        with recorded() as tasks:
            result = dt.grouped_gemm(src, weights, ends([rows]), **options)
        assert_exact(result, true_product(src, codes.T[None], [rows]))
        assert not family.startswith("avx") or tasks[0].reader == "Q8_0 as s8"


@pytest.mark.parametrize("rows", [1, 4, 13])
@pytest.mark.parametrize("zero_point", [0, 15, 255])
def test_the_largest_products_do_not_overflow(family, zero_point, rows):
    """Bytes that come already quantized may hold -128."""
    packed, _ = quantized("w4a8", 1, 96, 2)
    packed.buffer.view(2, -1).copy_(torch.tensor([[0], [255]]))
    packed.scales.fill_(1)
    packed.zero_points.fill_(zero_point)
    values = (torch.tensor([0, 15]) - zero_point).expand(1, 96, 2)
    signs = torch.arange(96) // torch.tensor([[1], [2], [4], [16], [96]]) % 2
    for row in torch.cat((signs, 1 - signs)) * 255 - 128:
        src = row.to(torch.int8).repeat(rows, 1)
        options = {"src_scales": torch.ones(rows, 3), "src_block": (1, 32), "out_dtype": F32}
        with recorded() as tasks:
            assert_exact(dt.grouped_gemm(src, packed, ends([rows]), **options), true_product(src, values, [rows]))
        assert family == "portable" or tasks[0].reader == "int4 as s8"


def test_a_zero_point_beyond_the_codes_changes_no_other_column(family):
    """x86's tiles take another loop for the columns around it."""
    src, (packed, values) = torch.randn(13, 1024 + 96), quantized("w4a8", 1, 1024 + 96, 70)
    before = dt.grouped_gemm(src, packed, ends([13]))
    for block, column, zero_point in (0, 3, 16), (20, 33, 255), (34, 69, 128):
        entry = (0, block, column)
        values[0, 32 * block : 32 * block + 32, column] += (int(packed.zero_points[entry]) - zero_point) * wide(
            packed.scales[entry]
        )
        packed.zero_points[entry] = zero_point
    with recorded() as tasks:
        after = dt.grouped_gemm(src, packed, ends([13]))
    assert {task[:2] for task in tasks} == {(tiling(family), f"int4 as {'f32' if family == 'portable' else 's8'}")}
    assert_same_sums(after, rounded(src), values, [13])
    assert (after != before).any(0).nonzero().flatten().tolist() == [3, 33, 69]


def test_an_outlier_spoils_only_its_own_block(family):
    sizes = [1, 3, 13]
    weights = small(3, 96, 5, dtype=BF16)
    weights[:, 37] = 0
    packed = dt.quantize(weights, "w4a8")
    src = torch.randn(17, 96).index_fill(1, torch.tensor(37), 1e20)
    others = rounded(src).index_fill(1, torch.arange(32, 64), 0)
    assert_same_sums(dt.grouped_gemm(src, packed, ends(sizes)), others, dt.reorder(packed, out_dtype=F32), sizes)


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_block_that_is_not_finite_makes_its_row_nan(family, special):
    sizes, spoiled = [1, 3, 13], torch.tensor([0, 2, 16])
    src = torch.randn(17, 96)
    src[spoiled, 95] = special
    result = dt.grouped_gemm(src, quantized("w4a8", 3, 96, 5)[0], ends(sizes))
    assert result[spoiled].isnan().all() and result.isnan().sum() == 3 * 5


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("tokens", [1, 14])
@pytest.mark.parametrize("schemes", [("w4a8", "w4a8"), ("w4a8", "int4"), ("w8a8", "w4a8")], ids="-".join)
def test_each_product_of_a_layer_quantizes_as_its_weights_say(family, schemes, tokens, dtype):
    """With ReLU and whole numbers, what enters the second product is known to the bit."""
    tensors = layer(tokens, 2, 2, 96, 64, dtype=dtype, gate="relu")
    hidden = tensors["hidden"] = (small(tokens, 96) * 1.25).index_fill(1, torch.arange(0, 96, 32), 127).to(dtype)
    (gate_up, first), (down, second) = quantized(schemes[0], 2, 96, 64), quantized(schemes[1], 2, 64, 96)
    result = dt.moe(**tensors | {"gate_up": gate_up, "down": down}, activation="relu")

    expected = torch.zeros(tokens, 96, dtype=torch.float64)
    for expert in range(2):
        active = matmul(rounded(hidden), first[expert]).relu().to(dtype)
        if schemes[1] == "w4a8":
            is_decoded = family == "avx512" and HAS_AMX and tokens > 8
            active = rounded(active).to(dtype) if is_decoded else rounded(active)
        outputs = matmul(wide(active), second[expert])
        expected += wide(tensors["expert_weights"] * (tensors["expert_ids"] == expert)).sum(1, keepdim=True) * outputs
    rtol = 2**-8 if dtype is BF16 else 0
    is_rounded = dtype is BF16 and schemes[1] == "int4"  # AVX-512 may round its decoded weights.
    atol = (2**-8 if is_rounded else 1e-6) * float(expected.abs().max())
    torch.testing.assert_close(wide(result), expected, rtol=rtol, atol=atol)


def test_any_threads_give_the_same_bits(family):
    sizes = [1, 3, 13]
    src, (packed, _) = torch.randn(17, 256), quantized("w4a8", 3, 256, 330)
    results = []
    for count in (1, 5):
        with threads(count):
            results.append(dt.grouped_gemm(src, packed, ends(sizes)))
    assert torch.equal(*results)
