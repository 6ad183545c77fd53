"""Each Triton GEMM kernel by name, against float64. Without a GPU they run in the interpreter, which lacks Gluon."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from tests import products
from tests.targets import DEVICES, HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

DEVICE = DEVICES[-1]
ON_HOPPER = DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)
HAS_TMA = DEVICE == "cpu" or torch.cuda.get_device_capability() >= (9, 0)
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
E4M3 = torch.float8_e4m3fn

on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs sm_90")
GLUON, NARROW = pytest.param("triton:gluon", marks=on_hopper), pytest.param("triton:gluon, narrow", marks=on_hopper)
TMA = pytest.param("triton:tma", marks=pytest.mark.skipif(not HAS_TMA, reason="needs TMA"))
TILED, VECTOR = "triton:tiled", "triton:vector"
# Empty groups, and groups that end on, before and after the edges of blocks and tiles. A GPU gets several waves.
SIZES = [0, 64, 65, 1, 0, 130] + [128, 700, 63, 2100] * 4 * (DEVICE == "cuda")
TAIL = 70
FEWER = {VECTOR: ([0, 2, 1], 1), "triton:gluon, narrow": (SIZES[:6] * 12, TAIL)}  # Sizes and tail.
DEPTHS = [48, 1552] if DEVICE == "cuda" else [72]  # Less than one step, and a count that no ring divides.
WIDTH = 336 if DEVICE == "cuda" else 136


def randn(*shape, dtype=HALF):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def groups(kernel):
    """Offsets, the number of rows, and each group's slice of them."""
    sizes, tail = FEWER.get(kernel, (SIZES, TAIL))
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
    with dt.using(name := kernel.partition(",")[0]):
        explanation = dt.explain(dt.grouped_gemm, *args, out=out, **kwargs)
        assert explanation.impl == explanation.kernels[-1].name == name
        if kernel.endswith("narrow"):
            assert explanation.kernels[-1].variant.startswith("128x128x")
        dt.grouped_gemm(*args, out=out, **kwargs)
    dt.synchronize()
    return out


def assert_near(result, expected, tolerance=6e-3):
    """A bare product is rounded only once, so it is held closer than a layer is."""
    products.assert_near(result, expected, tolerance=tolerance)


@pytest.mark.parametrize("k", DEPTHS)
@pytest.mark.parametrize("order", ["acb", "abc"])
@pytest.mark.parametrize("kernel", [GLUON, NARROW, TMA, TILED, VECTOR])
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
@pytest.mark.parametrize("kernel", [GLUON, NARROW, TMA, TILED, VECTOR])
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


@pytest.mark.parametrize(("m", "longer"), [(200, 1), (200, 4), (96, 1)] if DEVICE == "cuda" else [(200, 1)])
@pytest.mark.parametrize("kernel", [GLUON, TILED])
def test_offsets_that_cut_k(kernel, m, longer):
    offsets, k, spans = groups(kernel)
    src, weights = randn(k * longer, m).mT, randn(k * longer, WIDTH)
    spans = [slice(span.start * longer, span.stop * longer) for span in spans]
    src[:, spans[-1].stop :] = weights[spans[-1].stop :] = torch.nan
    expected = torch.stack([src[:, span].double() @ weights[span].double() for span in spans])
    result = run(kernel, expected.shape, HALF, src, weights, offsets * longer)
    for have, want in zip(result, expected, strict=True):
        assert_near(have, want)


@pytest.mark.parametrize("kernel", [GLUON, NARROW, TMA, TILED])
def test_integers_are_exact(kernel):
    offsets, m, spans = groups(kernel)
    src = torch.randint(-128, 128, (m, 400), dtype=torch.int8, device=DEVICE)
    weights = torch.randint(-128, 128, (len(spans), WIDTH, 400), dtype=torch.int8, device=DEVICE).mT
    assert torch.equal(
        run(kernel, (m, WIDTH), torch.int32, src, weights, offsets).double(), by_group(spans, src, weights)
    )


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs fp8")
@pytest.mark.parametrize("blocked", [False, True], ids=["rows", "blocks"])
@pytest.mark.parametrize("kernel", [GLUON, NARROW, TILED, VECTOR])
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
@pytest.mark.parametrize("kernel", [TILED, VECTOR])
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


@pytest.mark.parametrize("k", [96, 2048] if DEVICE == "cuda" else [96])
@pytest.mark.parametrize("stored", ["u4", "s4", "f4_e2m1"])
@pytest.mark.parametrize(
    ("kernel", "rows"),
    [*(pytest.param("triton:quantized", rows, marks=on_hopper) for rows in (7, 200)), (TILED, 4), (VECTOR, 1)],
)
def test_4_bit_weights_are_decoded_exactly(kernel, rows, stored, k):
    """Each row of src picks one row of the weights. Zero points take every value, and scales most exponents."""
    entries, reach = (1, k // 32, 128), 100 if HALF is torch.bfloat16 else 6
    codes, zero_points = (torch.randint(256, shape, device=DEVICE).byte() for shape in ((k * 64,), entries))
    exponents = torch.randint(-reach, reach, entries, device=DEVICE)
    exponents[0, 0, 5] = 128  # As e8m0, NaN.
    scales = (exponents + 127).byte() if stored == "f4_e2m1" else (1.5 * 2.0 ** exponents.clamp(max=reach)).bfloat16()
    options = {"weight_scales": scales, "weight_block": (32, 1)}
    options |= {"weight_zero_points": zero_points} if stored == "u4" else {}
    picks = torch.eye(k, dtype=HALF, device=DEVICE)[torch.randint(k, (rows,))]
    arguments = picks, dt.Packed.from_buffer(codes, (1, k, 128), stored, "acb"), torch.tensor([rows], device=DEVICE)
    with dt.using("ref"):
        expected = dt.grouped_gemm(*arguments, **options)
    result = run(kernel, expected.shape, HALF, *arguments, **options)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_scales_that_differ_within_a_byte():
    codes = torch.randint(256, (8192,), device=DEVICE).byte()
    weights, offsets = dt.Packed.from_buffer(codes, (2, 128, 64), "f4_e2m1", "abc"), torch.tensor([3, 8], device=DEVICE)
    scales = {"weight_scales": torch.randint(124, 130, (2, 4, 64), device=DEVICE).byte(), "weight_block": (32, 1)}
    src = randn(8, 128)
    with dt.using("ref"):
        expected = dt.grouped_gemm(src, weights, offsets, **scales)
    assert_near(run(TILED, (8, 64), HALF, src, weights, offsets, **scales), expected.double(), 1e-2)


@on_hopper
@pytest.mark.slow
def test_results_hold_while_another_process_uses_the_gpu():
    busy = "import torch; x = torch.ones(4096, 4096, device='cuda'); print(flush=True)\nwhile True: x @ x"
    offsets, m, spans = groups(TILED)
    src = torch.randint(-128, 128, (m, 400), dtype=torch.int8, device=DEVICE)
    weights = torch.randint(-128, 128, (len(spans), WIDTH, 400), dtype=torch.int8, device=DEVICE).mT
    expected = by_group(spans, src, weights).int()
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            results = (dt.grouped_gemm(src, weights, offsets, out_dtype=torch.int32) for _ in range(20_000))
            wrong = int(sum((result != expected).any() for result in results))
        finally:
            other.kill()
    assert wrong == 0


def test_a_failure_to_compile_gluon_is_reported_by_its_root_cause_and_remembered(monkeypatch, own_plans):
    from dnnl_torch.backends.gpu import device
    from dnnl_torch.backends.gpu.gemm import choose

    failure = RuntimeError("at 12:4 of the kernel's source")
    failure.__cause__ = AttributeError("async_load was renamed")
    launch = Mock(side_effect=[torch.OutOfMemoryError, failure])
    monkeypatch.setattr(choose, "_compile_failures", {})
    monkeypatch.setattr(
        choose,
        "_multiply",
        lambda kernel, p, plan=choose._multiply: launch if kernel is choose.GLUON else plan(kernel, p),
    )
    if not ON_HOPPER:
        monkeypatch.setattr(choose, "IMPLEMENTATIONS", choose.IMPLEMENTATIONS[-1:])
        monkeypatch.setattr(device, "stand_in", device.Gpu("cuda", 90, 3, 227 * 1024))
        monkeypatch.setattr(device.Gpu, "has_dependent_launch", False)
    src, weights, offsets = randn(300, 80), randn(1, 80, 48), torch.tensor([300], device=DEVICE)
    with dt.using("triton"):
        assert dt.explain(dt.grouped_gemm, src, weights, offsets).impl == "triton:gluon"
        with pytest.raises(torch.OutOfMemoryError):
            dt.grouped_gemm(src, weights, offsets)
        with pytest.warns(RuntimeWarning, match="without its Gluon kernel: async_load was renamed"):
            assert_near(dt.grouped_gemm(src, weights, offsets), src.double() @ weights[0].double())
        for rows in (300, 290):
            (objection,) = dt.explain(dt.grouped_gemm, src[:rows], weights, offsets).declined["triton:gluon"]
            assert objection.endswith("async_load was renamed")
    assert launch.call_count == 2


@pytest.mark.parametrize("ends", [[300, 100, 400], [-5, 10, 20], [100, 2**31 - 1, 2**31 - 1]], ids=str)
@pytest.mark.parametrize("kernel", [GLUON, TMA, TILED, pytest.param("triton:quantized", marks=on_hopper)])
def test_bad_offsets_stay_in_bounds_and_are_reported(kernel, ends):
    guarded = torch.full((3, 400, 64), 7, dtype=HALF, device=DEVICE)
    offsets = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
    weights = dt.quantize(randn(3, 64, 64), "int4") if kernel == "triton:quantized" else randn(3, 64, 64)
    with pytest.raises(dt.InvalidArguments, match=r"offsets\[[01]\] is"), dt.using(kernel):
        dt.grouped_gemm(randn(400, 64), weights, offsets, out=guarded[1])
        dt.synchronize()
    assert (guarded[::2] == 7).all()


def test_a_layer_whose_ordered_products_fail_to_compile_warns_once_and_does_without_them(monkeypatch, own_plans):
    from dnnl_torch.backends.gpu import device
    from dnnl_torch.backends.gpu.gemm import choose
    from dnnl_torch.backends.gpu.moe import rows
    from dnnl_torch.core.dispatch import Program

    ordered, plain = Mock(side_effect=RuntimeError("pointers_into was rejected")), Mock()
    monkeypatch.setattr(choose, "_compile_failures", {})
    monkeypatch.setattr(choose, "_multiply", lambda kernel, p: ordered if p.is_ordered else plain)
    monkeypatch.setattr(rows, "plan_routing", lambda p: Program(Mock(), ()))
    monkeypatch.setattr(rows, "plan_combine", lambda p: Mock())
    monkeypatch.setattr(device, "stand_in", device.Gpu("cuda", 90, 3, 227 * 1024))
    gate_up, down = (dt.quantize(randn(2, 128, n), "int4") for n in (256, 128))
    arguments = randn(9, 128), gate_up, down, torch.zeros(9, 1, dtype=torch.int64, device=DEVICE), randn(9, 1)
    with dt.using("triton"), pytest.warns(RuntimeWarning, match="pointers_into was rejected") as caught:
        for _ in range(3):
            plain.reset_mock()
            dt.moe(*arguments)
    assert (len(caught), ordered.call_count, plain.call_count) == (1, 1, 2)
