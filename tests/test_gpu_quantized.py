"""The Gluon kernel for quantized weights, against float64. It has no interpreter, so these need an NVIDIA GPU."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.backends.gpu import device
from tests.products import BF16, F16, assert_exact, assert_near, dirty_allocator, ends, name_of, small, true_product
from tests.published_formats import CASES, weights_of
from tests.targets import DEVICES, HAS_TRITON
from tests.test_gpu_moe import expected, layer, ours
from tests.test_gpu_rounding import rounded

pytestmark = pytest.mark.skipif(not HAS_TRITON or "cuda" not in DEVICES or torch.version.hip, reason="needs CUDA")

NAME = "triton:quantized"
READ = [name for name, case in CASES.items() if case.block != (8, 1) and case.reader != "centered s8"]
# Each takes another tile, and has groups that fill it, halve it, pass it and leave it empty.
LOADS = {
    "few": [0, 1, 8, 9, 0, 2, 17, 0, 1, 0, 0, 3],
    "some": [16, 0, 33, 17, 1, 32, 5, 9],
    "more": [64, 0, 65, 33, 1, 32, 20, 17],
    "many": [0, 128, 129, 64, 1, 65, 700, 190],
    "waves": [0, 128, 129, 64, 1, 65, 700, 190, 32, 33] * 8,
}


@pytest.fixture(params=["cuda", "cuda as sm_80"])
def gpu(request, monkeypatch, own_plans):
    """Plans for an older GPU use its instructions, and as little shared memory as any has."""
    if request.param != "cuda":
        real = device.gpu_for(torch.device("cuda", 0))
        monkeypatch.setattr(device, "stand_in", real._replace(capability=80, shared_memory=99 * 1024))
    return device.gpu_for(torch.device("cuda", 0))


def multiply(src, weights, sizes, *bias, **options):
    arguments = src.cuda(), weights.to("cuda", src.dtype), ends(sizes, "cuda"), *bias
    out = torch.full((len(src), weights.shape[-1]), torch.nan, dtype=src.dtype, device="cuda")
    dirty_allocator(1 << 18, dtype=src.dtype, device="cuda")
    with dt.using(NAME):
        assert dt.explain(dt.grouped_gemm, *arguments, **options).kernels[-1].name == NAME
        return dt.grouped_gemm(*arguments, out=out, **options)


def values_of(weights):
    with dt.using("ref"):
        return dt.reorder(weights, out_dtype=torch.float32)


@pytest.mark.parametrize(("load", "dtype"), [("few", BF16), ("few", F16), ("waves", BF16), ("waves", F16)], ids=name_of)
@pytest.mark.parametrize("name", READ, ids="cuda-{}".format)
def test_each_format(name, load, dtype):
    """Rows of tables that are an even number long are loaded two entries at once."""
    sizes, k = LOADS[load], 672 if dtype is F16 else 704
    (weights, values), src = weights_of(CASES[name], len(sizes), k, 200), small(sum(sizes) + 5, k, dtype=dtype)
    assert_near(multiply(src, weights, sizes), true_product(src, values, sizes), tolerance=6e-3)


@pytest.mark.parametrize("load", ["few", "many"])
@pytest.mark.parametrize("name", ["GPTQ", "act-order", "NVFP4", "Q4_K"])
def test_codes_that_run_along_n_as_for_a_gradient(gpu, name, load):
    sizes, dtype = LOADS[load], BF16 if load == "many" else F16
    (weights, values), src = weights_of(CASES[name], len(sizes), 352, 592), small(sum(sizes) + 5, 592, dtype=dtype)
    assert_near(multiply(src, weights.mT, sizes), true_product(src, values.mT, sizes), tolerance=6e-3)


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_each_tile_with_a_bias_and_a_chain(gpu, scheme, load):
    sizes = LOADS[load]
    weights, bias = (
        dt.quantize(torch.randn(len(sizes), 1184, 328, device="cuda") / 32, scheme),
        torch.randn(len(sizes), 328),
    )
    src, by_row = torch.randn(sum(sizes) + 40, 1184).bfloat16(), torch.randn(sum(sizes) + 40, 1)
    src[sum(sizes) :] = torch.nan
    result = multiply(src, weights, sizes, bias.cuda(), post_ops=[post.binary("mul", by_row.cuda())])
    assert_near(result, true_product(src, values_of(weights), sizes, bias) * by_row, tolerance=6e-3)


@pytest.mark.parametrize("rows", [4, 12, 30])
def test_w8a8_is_right_where_many_blocks_wait_for_the_tensor_cores(rows):
    """Rows that reach 127 and hold integers are quantized exactly."""
    sizes, src = [rows] * 64, torch.randint(-127, 128, (64 * rows, 1024)).bfloat16()
    weights, src[:, 0] = dt.quantize(torch.randn(64, 1024, 1024, device="cuda"), "w8a8"), 127
    assert_near(multiply(src, weights, sizes), true_product(src, values_of(weights), sizes), tolerance=6e-3)


@pytest.mark.parametrize("scheme", ["mxfp4", "w8a8", "fp8_block"])
def test_slices_of_a_long_k_add_up_to_the_same_bits_every_time(gpu, scheme):
    sizes = [2, 0, 1, 9]
    weights, src = dt.quantize(torch.randn(4, 8224, 136, device="cuda"), scheme), torch.randn(12, 8224).bfloat16()
    results = [multiply(src, weights, sizes) for _ in range(10)]
    assert all(torch.equal(result, results[0]) for result in results)
    is_rounded = scheme == "w8a8" or (scheme == "fp8_block" and gpu.has_fp8)
    with dt.using("ref"):
        wanted = dt.grouped_gemm(src.float(), (weights if is_rounded else values_of(weights)).cpu(), ends(sizes))
    assert_near(results[0], wanted, tolerance=8e-3)


@pytest.mark.parametrize("name", ["GPTQ", "NVFP4", "fp8 in blocks"], ids="cuda-{}".format)
def test_a_weight_is_rounded_once(name):
    """Each row of src picks one row of the weights, whose scales use all of their bits."""
    weights, _ = weights_of(CASES[name], 1, 256, 128)
    weights.scales.copy_((torch.rand(weights.scales.shape) * 3 + 0.01).half())
    if weights.second_scales is not None:
        weights.second_scales.fill_(0.25)
    assert_exact(multiply(torch.eye(256, dtype=BF16), weights, [256]), values_of(weights)[0])


def test_nan_among_fp8_codes_reaches_its_column_alone(gpu):
    weights, values = weights_of(CASES["fp8"], 1, 128, 64)
    weights.buffer[3 * 128 + 77], weights.buffer[9 * 128] = 0x7F, 0xFF
    values[:, :, [3, 9]] = torch.nan
    src = small(5, 128, dtype=BF16)
    assert_near(multiply(src, weights, [5]), true_product(src, values, [5]))


def multiply_in_bytes(src, weights, sizes, form=""):
    arguments = src.cuda(), weights, ends(sizes, "cuda")
    assert f"s8 from u4, {form}" in dt.explain(dt.grouped_gemm, *arguments).kernels[-1].variant
    return multiply(src, weights, sizes).cpu()


@pytest.mark.parametrize("load", ["few tiles", "waves"])
def test_w4a8_rounds_rows_in_blocks_so_that_an_outlier_spoils_only_its_own(gpu, load):
    sizes = [0, 256, 257, 128, 1, 129, 900, 65, 320] * (6 if load == "waves" else 1)
    floats, src = torch.randn(len(sizes), 864, 456), torch.randn(sum(sizes), 864).bfloat16()
    floats[:, 37::256] = 0
    for block in range(4):
        src[block::5, 37 + 256 * block] = 500
    weights = dt.quantize((floats * torch.logspace(-2, 2, 456)).cuda(), "w4a8")
    form = "persistent" if gpu.capability == 90 and load == "waves" else "blocks"
    wanted = true_product(rounded(src), values_of(weights), sizes)
    assert ((multiply_in_bytes(src, weights, sizes, form) - wanted).norm(dim=0) < 0.015 * wanted.norm(dim=0)).all()


def test_w4a8_keeps_each_weight_within_a_step_of_its_column_however_its_blocks_differ(gpu):
    """Rows with a single 1 read the rounded weights out."""
    sizes = 10 ** torch.randint(-2, 2, (1, 36, 512)).float().repeat_interleave(32, 1)
    weights = dt.quantize((torch.randn(1, 1152, 512) * sizes).cuda(), "w4a8")
    values = values_of(weights)[0].cpu()
    errors = multiply_in_bytes(torch.eye(1152, dtype=F16), weights, [1152]) - values
    assert (errors.abs() <= values.abs().amax(0) / 120).all()


def test_w4a8_sums_do_not_overflow_where_all_terms_agree_and_the_unit_falls(gpu):
    src = torch.ones(1100, 16384, dtype=BF16)
    src[::2, -256:], src[1::4, 256:] = 2.0**-40, 2.0**-9
    weights = dt.quantize(torch.ones(1, 16384, 512, device="cuda"), "w4a8")
    wanted = true_product(src, values_of(weights), [1100])
    assert ((multiply_in_bytes(src, weights, [1100]) - wanted).abs() < 0.01 * wanted).all()


def test_w4a8_keeps_nan_and_infinity_to_their_own_rows_and_columns(gpu):
    src, weights = torch.randn(1100, 640).bfloat16(), dt.quantize(torch.randn(1, 640, 512, device="cuda"), "w4a8")
    wanted = multiply_in_bytes(src, weights, [1100])
    src[3, 300], src[70, 0], weights.scales[0, 9, 5] = torch.nan, torch.inf, torch.nan
    wanted[[3, 70]] = wanted[:, 5] = torch.nan
    result = multiply_in_bytes(src, weights, [1100])
    assert_exact(result.where(result.isfinite(), torch.nan), wanted)


@pytest.mark.parametrize("k", [672, 2048])
def test_many_rows_are_permuted_straight_into_the_kernels_order(gpu, k):
    sizes = LOADS["waves"]
    (weights, values), src = weights_of(CASES["act-order"], len(sizes), k, 72), small(sum(sizes) + 5, k, dtype=BF16)
    kernels = dt.explain(dt.grouped_gemm, src.cuda(), weights.to("cuda", BF16), ends(sizes, "cuda")).kernels
    assert [kernel.name for kernel in kernels] == ["permute_rows", NAME]
    assert_near(multiply(src, weights, sizes), true_product(src, values, sizes), tolerance=6e-3)


@pytest.mark.parametrize("tokens", [5, 3500])
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "relu2"])
def test_a_layer_hands_its_rows_over_in_order_unless_it_is_trained(gpu, activation, tokens):
    leaves, ids = layer(tokens, 6, 3, 352, 2208, activation)
    ids[0, 0] = 1
    leaves[1:3] = (dt.quantize(weights, "int4") for weights in leaves[1:3])
    floats = [leaves[0].requires_grad_(), *map(values_of, leaves[1:3]), *leaves[3:]]
    wanted, grad = expected(floats, ids, activation), torch.randn_like(leaves[0])
    with torch.no_grad():
        dirty_allocator(1 << 22, dtype=BF16, device="cuda")
        steps = [kernel.name for kernel in ours(leaves, ids, activation, dt.explain).kernels]
        assert steps[-4:] == ["order_rows", NAME, NAME, "combine"]
        assert_near(ours(leaves, ids, activation), wanted.detach())
    assert_near((result := ours(leaves, ids, activation)).detach(), wanted.detach())
    gradients = (torch.autograd.grad(y, leaves[0], grad.to(y))[0] for y in (result, wanted))
    assert_near(*gradients, tolerance=4e-2)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)
def test_a_w4a8_layer_of_many_rows_trains_its_adapters(gpu, dtype):
    (x, *weights, shares), ids = layer(3500, 6, 3, 608, 1120)
    shapes = [(6, 608, 16), (6, 16, 2240), (6, 1120, 16), (6, 16, 608)]
    factors = [(torch.randn(shape, device="cuda") / shape[1] ** 0.5).to(dtype).requires_grad_() for shape in shapes]
    adapters = {"gate_up_lora": (*factors[:2], 0.5), "down_lora": (*factors[2:], 0.5)}
    grad, outcomes = torch.randn_like(x, dtype=dtype), []
    for scheme in ("w4a8", "int4"):
        arguments = x.to(dtype), *(dt.quantize(one.to(dtype), scheme) for one in weights), ids, shares.to(dtype)
        steps = [kernel.name for kernel in dt.explain(dt.moe, *arguments, **adapters).kernels]
        assert steps.count("round_rows") == (2 if scheme == "w4a8" else 0)
        result = dt.moe(*arguments, **adapters)
        outcomes.append([result.detach(), *torch.autograd.grad(result, factors, grad)])
    for have, want in zip(*outcomes, strict=True):
        assert (have - want).float().norm() <= 3e-2 * want.float().norm()


def test_an_f16_layer_of_many_rows_stores_them_in_f32(gpu):
    leaves, ids = layer(3500, 6, 3, 352, 2208)
    leaves = [leaf.half() for leaf in leaves]
    leaves[1:3] = (dt.quantize(weights, "int4") for weights in leaves[1:3])
    assert_near(ours(leaves, ids), expected([leaves[0], *map(values_of, leaves[1:3]), leaves[3]], ids))
