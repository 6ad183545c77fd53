"""quantize: the error of each scheme, its size, and what it refuses."""

import math

import pytest
import torch

import dnnl_torch as dt
from tests.layouts import spread
from tests.products import EMULATED

# The stored type, the block, and the worst error as a share of the block's largest magnitude.
SCHEMES = {
    "int8": ("s8", None, 0.5 / 127),
    "w8a8": ("s8", None, 0.5 / 127),
    "int4": ("u4", (32, 1), 1.07 / 15),
    "w4a8": ("u4", (32, 1), 1.07 / 15),
    "mxfp4": ("f4_e2m1", (32, 1), 1 / 5),
    "nvfp4": ("f4_e2m1", (16, 1), 1.07 / 6),
    "fp8": ("f8_e4m3", None, 16 / 448),
    "fp8_block": ("f8_e4m3", (128, 128), 16 / 448),
}


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return request.param


def values(packed):
    return dt.reorder(packed, out_dtype=torch.float32).cpu()


def assert_within_bound(packed, weights, scheme):
    _, block, share = SCHEMES[scheme]
    block, weights = block or (weights.shape[1], 1), weights.cpu().float()
    largest = spread(torch.nn.functional.max_pool2d(weights.abs(), block, ceil_mode=True), weights.shape, block)
    if scheme == "nvfp4":  # A block's scale has only so much range below that of its matrix.
        largest = largest.maximum(weights.abs().amax((1, 2), keepdim=True) / (448 * 64)).clamp(min=1e-36)
    assert ((values(packed) - weights).abs() <= largest * (share * 1.001) + 1e-37).all()


@pytest.mark.parametrize("k_fastest", [True, False])
@pytest.mark.parametrize("shape", [(2, 64, 6), (2, 140, 130), (3, 33, 5)], ids=str)
@pytest.mark.sampled(5)
def test_each_weight_is_within_its_blocks_bound(shape, k_fastest, scheme, target):
    if target.interpreted and shape[1] > 64:
        pytest.skip("the interpreter is slow")
    weights = torch.randn(shape) * 10 ** torch.randn(shape[0], 1, shape[2])
    weights = weights.to(target.device, torch.float32 if target.interpreted else torch.bfloat16)
    packed = dt.quantize(weights.mT.contiguous().mT if k_fastest else weights, scheme)
    assert (packed.shape, packed.dtype, packed.device) == (weights.shape, weights.dtype, weights.device)
    assert (packed.data_type, packed.block) == SCHEMES[scheme][:2]
    assert_within_bound(packed, weights, scheme)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.sampled(7)
def test_the_ends_of_the_range(dtype, scheme, target):
    limits = torch.finfo(torch.float16 if dtype is torch.float16 else torch.float32)
    sizes = torch.tensor([limits.max / 2, limits.tiny * 8, limits.tiny / 64], dtype=dtype).view(3, 1, 1)
    weights = (torch.rand(3, 64, 4, dtype=dtype) * 2 - 1) * sizes
    weights[..., 0], weights[..., 1] = weights[..., 0].abs(), -sizes[..., 0]
    assert_within_bound(dt.quantize(weights.to(target.device), scheme), weights, scheme)


def test_blocks_of_zeros_give_zeros(scheme):
    weights = torch.zeros(2, 256, 130)
    weights[1, 128:, 128:] = 3
    assert torch.equal(values(dt.quantize(weights, scheme)) == 0, weights == 0)


def test_mxfp4_values_are_kept_exactly():
    once = values(dt.quantize(torch.randn(2, 64, 8), "mxfp4"))
    assert torch.equal(values(dt.quantize(once, "mxfp4")), once)


def test_int8_is_symmetric():
    codes = dt.quantize(torch.randn(2, 64, 8), "w8a8").buffer.view(torch.int8)
    assert (codes.min(), codes.max()) == (-127, 127)


def test_memory(scheme):
    weights = torch.empty(32, 512, 1024, dtype=torch.bfloat16, device="meta")  # Granite's shortest K.
    packed = dt.quantize(weights, scheme)
    parts = packed.buffer, packed.scales, packed.zero_points, packed.second_scales
    size = sum(part.nbytes for part in parts if part is not None)
    assert size == packed.nbytes <= (0.32 if scheme.endswith("4") else 0.53) * weights.nbytes


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)], ids=str)
def test_no_weights(shape, scheme):
    assert values(dt.quantize(torch.empty(shape), scheme)).shape == shape


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_to_one_graph_and_still_checks_the_values(backend, device):
    def product(src, weights, offsets):
        packed = dt.quantize(weights.mT, "int4")
        return dt.grouped_gemm(src, packed, offsets), packed

    if EMULATED and backend == "inductor":
        pytest.skip("no g++")
    torch.compiler.reset()
    compiled = torch.compile(product, backend=backend, fullgraph=True)
    inputs = [tensor.to(device) for tensor in (torch.randn(5, 40), torch.randn(2, 8, 40), torch.tensor([2, 5]))]
    (result, packed), (expected, eager) = compiled(*inputs), product(*inputs)
    assert torch.equal(result, expected) and torch.equal(values(packed), values(eager))
    inputs[1][1, 0, 0] = math.nan
    with pytest.raises(dt.InvalidArguments, match="NaN in expert 1"):
        compiled(*inputs)


def test_weights_without_memory_are_refused():
    weights = torch.ones(2, 4, 4)
    weights.untyped_storage().resize_(0)
    with pytest.raises(dt.InvalidArguments, match="its storage was freed"):
        dt.quantize(weights, "int8")


def test_the_result_is_frozen():
    packed = dt.quantize(torch.randn(1, 4, 4, requires_grad=True), " Int8\n")
    assert not packed.requires_grad
    with pytest.raises(dt.Unimplemented, match="have no gradient; freeze them"):
        dt.reorder(torch.nn.Parameter(packed), out_dtype=torch.float32).sum().backward()


@pytest.mark.parametrize(("value", "word"), [(math.nan, "NaN"), (math.inf, "infinite"), (-1e300, "infinite")])
def test_a_weight_that_is_not_finite_names_its_expert(value, word, scheme, device):
    weights = torch.randn(4, 40, 3, dtype=torch.float64, device=device)
    weights[2, 39, 1] = value
    with pytest.raises(dt.InvalidArguments, match=f"{word}.* in expert 2"):
        dt.quantize(weights, scheme)


@pytest.mark.parametrize(
    ("weights", "name", "message"),
    [
        (torch.ones(1, 2, 2), "nf4", "the schemes are " + ", ".join(SCHEMES)),
        (torch.ones(1, 2, 2), torch.int8, "the schemes are"),
        (torch.ones(2), "int8", r"shape \[2\]; expected dense \[G, K, N\] or \[K, N\]"),
        (torch.ones(1, 2, 2, dtype=torch.int8), "int8", "in f32, bf16, f16 or f64"),
        (torch.ones(1, 2, 2).to_sparse(), "int8", "sparse or nested"),
        (torch.ones(2**16, 1, 1), "int8", "the limit of 65535"),
        ([[[1.0]]], "int8", "is a list"),
        (dt.quantize(torch.ones(1, 2, 2, device="meta"), "int8"), "int4", "is a Packed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(weights, name, message):
    with pytest.raises(dt.InvalidArguments, match=message):
        dt.quantize(weights, name)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_expert_is_quantized_as_it_would_be_alone(scheme):
    weights = torch.randn(3, 160, 40) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    together, *alone = (
        dt.reorder(dt.quantize(each, scheme), out_dtype=torch.float32) for each in (weights, *weights.split(1))
    )
    assert torch.equal(together, torch.cat(alone))
