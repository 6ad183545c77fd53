"""Each Triton GEMM kernel by name, against float64. Without a GPU they run in the interpreter, which lacks Gluon."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from tests.targets import DEVICES, HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

DEVICE = DEVICES[-1]
ON_HOPPER = DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)
HAS_TMA = DEVICE == "cpu" or torch.cuda.get_device_capability() >= (9, 0)
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
E4M3 = torch.float8_e4m3fn

GLUON = pytest.param("triton:gluon", marks=pytest.mark.skipif(not ON_HOPPER, reason="needs sm_90"))
TMA = pytest.param("triton:tma", marks=pytest.mark.skipif(not HAS_TMA, reason="needs TMA"))
TILED, VECTOR = "triton:tiled", "triton:vector"
# Empty groups, and groups that end on, before and after the edges of blocks and tiles. A GPU gets several waves.
SIZES = [0, 64, 65, 1, 0, 130] + [128, 700, 63, 2100] * 4 * (DEVICE == "cuda")
TAIL = 70
DEPTHS = [48, 1552] if DEVICE == "cuda" else [72]  # Less than one step, and a count that no ring divides.
WIDTH = 336 if DEVICE == "cuda" else 136


def randn(*shape, dtype=HALF):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def groups(kernel):
    """Offsets, the number of rows, and each group's slice of them."""
    sizes, tail = ([0, 2, 1], 1) if kernel == VECTOR else (SIZES, TAIL)
    ends = torch.tensor(sizes).cumsum(0).tolist()
    spans = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE), ends[-1] + tail, spans


def by_group(spans, src, weights, finish=lambda sums, group, span: sums):
    result = src.new_zeros(len(src), weights.shape[-1], dtype=torch.float64)
    for group, span in enumerate(spans):
        result[span] = finish(src[span].double() @ weights[group].double(), group, span)
    return result


def run(kernel, shape, dtype, *args, **kwargs):
    out = torch.full(shape, 113, device=DEVICE).to(dtype)
    with dt.using(kernel):
        assert dt.explain(dt.grouped_gemm, *args, out=out, **kwargs).impl == kernel
        dt.grouped_gemm(*args, out=out, **kwargs)
    dt.synchronize()
    return out


def assert_near(result, expected, tolerance=6e-3):
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=tolerance * float(expected.abs().max()))


@pytest.mark.parametrize("k", DEPTHS)
@pytest.mark.parametrize("order", ["acb", "abc"])
@pytest.mark.parametrize("kernel", [GLUON, TMA, TILED, VECTOR])
def test_product(kernel, order, k):
    if (kernel, order) == (VECTOR, "abc"):
        pytest.skip("it reads along K")
    offsets, m, spans = groups(kernel)
    src = randn(m, k)
    src[spans[-1].stop :] = torch.nan
    weights = randn(len(spans), WIDTH, k).mT if order == "acb" else randn(len(spans), k, WIDTH)
    assert_near(run(kernel, (m, WIDTH), HALF, src, weights, offsets), by_group(spans, src, weights))


@pytest.mark.parametrize("k", DEPTHS)
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("kernel", [GLUON, TMA, TILED, VECTOR])
def test_epilogue(kernel, dtype, k):
    offsets, m, spans = groups(kernel)
    src, weights, bias = randn(m, k) / k**0.5, randn(len(spans), WIDTH, k).mT, randn(len(spans), WIDTH)
    by_row, whole, by_expert = randn(m, 1, dtype=torch.float32), randn(m, WIDTH), randn(len(spans), WIDTH)
    column_scales = randn(len(spans), WIDTH, dtype=torch.float32)
    chain = [
        post.eltwise("swish"),
        post.binary("mul", by_row),
        post.sum(whole),
        post.binary("add", by_expert, per_group=True),
    ]

    def finish(sums, group, span):
        return (
            torch.nn.functional.silu(sums * column_scales[group] + bias[group]) * by_row[span]
            + whole[span]
            + by_expert[group]
        )

    result = run(kernel, (m, WIDTH), dtype, src, weights, offsets, bias, weight_scales=column_scales, post_ops=chain)
    assert_near(result, by_group(spans, src, weights, finish), 6e-3 if dtype is HALF else 1e-5)


@pytest.mark.parametrize("longer", [1, 4] if DEVICE == "cuda" else [1])
@pytest.mark.parametrize("kernel", [GLUON, TILED])
def test_offsets_that_cut_k(kernel, longer):
    offsets, k, spans = groups(kernel)
    src, weights = randn(k * longer, 200).mT, randn(k * longer, WIDTH)
    spans = [slice(span.start * longer, span.stop * longer) for span in spans]
    src[:, spans[-1].stop :] = weights[spans[-1].stop :] = torch.nan
    expected = torch.stack([src[:, span].double() @ weights[span].double() for span in spans])
    result = run(kernel, expected.shape, HALF, src, weights, offsets * longer)
    for have, want in zip(result, expected, strict=True):
        assert_near(have, want)


@pytest.mark.parametrize("kernel", [GLUON, TMA, TILED])
def test_integers_are_exact(kernel):
    offsets, m, spans = groups(kernel)
    src = torch.randint(-128, 128, (m, 400), dtype=torch.int8, device=DEVICE)
    weights = torch.randint(-128, 128, (len(spans), WIDTH, 400), dtype=torch.int8, device=DEVICE).mT
    assert torch.equal(
        run(kernel, (m, WIDTH), torch.int32, src, weights, offsets).double(), by_group(spans, src, weights)
    )


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs fp8")
@pytest.mark.parametrize("blocked", [False, True], ids=["rows", "blocks"])
@pytest.mark.parametrize("kernel", [GLUON, TILED, VECTOR])
def test_fp8(kernel, blocked):
    """All products are positive, so sums that stayed in the tensor cores for all of K would fall visibly short."""
    offsets, m, spans = groups(kernel)
    k = 8256 if DEVICE == "cuda" else 192
    src, weights = randn(m, k).abs().to(E4M3), randn(len(spans), WIDTH, k).abs().to(E4M3).mT
    depth, width = (128, 128) if blocked else (k, 1)
    src_scales = torch.rand(m, -(-k // depth), device=DEVICE)
    weight_scales = torch.rand(len(spans), -(-k // depth), -(-WIDTH // width), device=DEVICE)
    scales = {
        "src_scales": src_scales,
        "weight_scales": weight_scales,
        "src_block": (1, depth),
        "weight_block": (depth, width),
    }
    spread = weight_scales.repeat_interleave(depth, 1)[:, :k].repeat_interleave(width, 2)[..., :WIDTH]
    expected = by_group(spans, src.float() * src_scales.repeat_interleave(depth, 1)[:, :k], weights.float() * spread)
    assert_near(run(kernel, (m, WIDTH), torch.float32, src, weights, offsets, **scales), expected, 2e-3)


@pytest.mark.parametrize("turned", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize("scheme", ["int8", "int4", "mxfp4"])
@pytest.mark.parametrize("kernel", [GLUON, TILED, VECTOR])
def test_decoded_weights(kernel, scheme, turned):
    if kernel != TILED and turned:
        pytest.skip("it reads along K")
    offsets, m, spans = groups(kernel)
    packed = dt.quantize(randn(len(spans), 160, 96), scheme)
    with dt.using("ref"):
        values = dt.reorder(packed, out_dtype=torch.float32)
    packed, values = (packed.mT, values.mT) if turned else (packed, values)
    src = randn(m, values.shape[1])
    assert_near(run(kernel, (m, values.shape[2]), HALF, src, packed, offsets), by_group(spans, src, values), 1e-2)


@pytest.mark.parametrize("ends", [[300, 100, 400], [-5, 10, 20], [100, 2**31 - 1, 2**31 - 1]], ids=str)
@pytest.mark.parametrize("kernel", [GLUON, TMA, TILED])
def test_bad_offsets_stay_in_bounds_and_are_reported(kernel, ends):
    guarded = torch.full((3, 400, 64), 7, dtype=HALF, device=DEVICE)
    offsets = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
    with pytest.raises(dt.InvalidArguments, match=r"offsets\[[01]\] is"), dt.using(kernel):
        dt.grouped_gemm(randn(400, 64), randn(3, 64, 64), offsets, out=guarded[1])
        dt.synchronize()
    assert (guarded[::2] == 7).all()
