"""The Triton moe on each of its paths, against PyTorch's autograd in float64."""

import functools

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.formats.schemes import SCHEMES
from tests.products import assert_near, true_layer
from tests.targets import DEVICES, HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

DEVICE = DEVICES[-1]
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
on_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="too large for the interpreter")
on_hopper = pytest.mark.skipif(DEVICE != "cuda" or torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")

GLUON = ("triton:gluon", "triton:quantized")
ACTIVATIONS = ("swiglu", "swiglu_oai", "relu2")


def layer(tokens, experts, top_k, hidden, intermediate, activation="swiglu"):
    """The differentiable arguments, and ids of which some name no expert. gpt-oss's gate comes with its layout."""
    width = intermediate if activation == "relu2" else 2 * intermediate
    shapes = [(tokens, hidden), (experts, width, hidden), (experts, hidden, intermediate), (tokens, top_k)]
    x, gate_up, down, shares = (torch.randn(shape, device=DEVICE, dtype=HALF) for shape in shapes)
    leaves = [x, gate_up.mT / hidden**0.5, down.mT / intermediate**0.5, shares]
    if activation == "swiglu_oai":
        leaves = [
            *(leaf.contiguous() for leaf in leaves),
            x.new_empty(experts, width).normal_(),
            x.new_empty(experts, hidden).normal_(),
        ]
    return leaves, torch.randint(-1, experts + 1, (tokens, top_k), device=DEVICE)


def ours(leaves, ids, activation="swiglu", call=lambda function, *args, **kwargs: function(*args, **kwargs)):
    biases = dict(zip(("gate_up_bias", "down_bias"), leaves[4:], strict=False))
    return call(dt.moe, *leaves[:3], ids, leaves[3], activation=activation, interleaved=bool(biases), **biases)


def expected(leaves, ids, activation="swiglu"):
    names = ("hidden", "gate_up", "down", "expert_weights", "gate_up_bias", "down_bias")
    return true_layer(dict(zip(names, leaves, strict=False)) | {"expert_ids": ids}, activation, len(leaves) > 4)


def kernels(function, *args, **kwargs):
    return {kernel.step: kernel.name for kernel in dt.explain(function, *args, **kwargs).kernels}


@pytest.mark.parametrize("hidden", [40, pytest.param(1024, marks=on_a_gpu)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_few_tokens_are_not_sorted(activation, hidden):
    leaves, ids = layer(2, 24, 3, hidden, 24, activation)
    leaves[1:3] = (weights.mT.contiguous().mT for weights in leaves[1:3])
    with dt.using("triton"):
        assert ours(leaves, ids, activation, dt.explain).impl == "triton:unsorted"
        assert set(ours(leaves, ids, activation, kernels).values()) == {"triton:vector"}
        assert_near(ours(leaves, ids, activation), expected(leaves, ids, activation))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "sizes",
    [
        (9, 3, 2, 40, 24),
        pytest.param((300, 12, 3, 208, 192), marks=on_a_gpu),
        pytest.param((3000, 12, 3, 208, 192), marks=on_a_gpu),
        pytest.param((2500, 3, 2, 1296, 1216), marks=on_a_gpu),
    ],
    ids=str,
)
def test_result_and_gradients(sizes, activation):
    leaves, ids = layer(*sizes, activation)
    with dt.using("triton:sorted"):
        inference = ours(leaves, ids, activation)
        result = ours([leaf.requires_grad_() for leaf in leaves], ids, activation)
        grad = torch.randn_like(result)
        gradients = torch.autograd.grad(result, leaves, grad, retain_graph=True)
        again = torch.autograd.grad(result, leaves, grad)
    wanted = expected(leaves, ids, activation)
    assert torch.equal(inference, result)
    assert all(map(torch.equal, gradients, again))
    for have, want in zip(
        (result, *gradients), (wanted, *torch.autograd.grad(wanted, leaves, grad.double().cpu())), strict=True
    ):
        assert_near(have.detach(), want.detach().double().cpu())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tokens", [1, *(pytest.param(many, marks=on_a_gpu) for many in (24, 300, 2000))])
def test_quantized_experts(scheme, tokens):
    (x, *weights, shares), ids = layer(tokens, 8, 2, *((384, 256) if DEVICE == "cuda" else (64, 128)))
    ids[0, 0] = 1
    grad, outcomes = torch.randn_like(x), {}
    rounds_tiles = scheme == "w4a8" and tokens > 24
    # The reference quantizes the activations alike, but for w4a8, where only large tiles do, and in deeper blocks.
    for family, name in (("triton", scheme), ("ref", scheme.replace("w4a8", "int4"))):
        packed = [dt.quantize(one, name) for one in weights]
        with dt.using(family):
            inferred = ours([x.detach(), *packed, shares.detach()], ids)
            result = ours([x.requires_grad_(), *packed, shares.requires_grad_()], ids)
            outcomes[family] = inferred, result.detach(), *torch.autograd.grad(result, (x, shares), grad)
    for have, want in zip(*outcomes.values(), strict=True):
        # Hopper adds fp8 products in fewer bits, so a few activations round to the next code, an eighth away.
        assert_near(have, want.double().cpu(), tolerance=4e-2 if scheme.startswith("fp8") or rounds_tiles else None)
        assert (have - want).float().norm() <= (3e-2 if rounds_tiles else 2e-2) * want.float().norm()


@on_hopper
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai"])
def test_the_gate_quantizes_its_results_for_a_second_product_in_fp8_block(activation):
    """The last block is half full, and a token of zeros has blocks of zeros."""
    leaves, ids = layer(2000, 8, 2, 384, 320, activation)
    leaves[1:3], leaves[0][7] = (dt.quantize(weights, "fp8_block") for weights in leaves[1:3]), 0
    assert "down's src" not in ours(leaves, ids, activation, kernels)
    result = ours(leaves, ids, activation)
    with dt.using("ref"):
        wanted = ours(leaves, ids, activation)
    assert_near(result, wanted.double().cpu(), tolerance=4e-2)
    assert (result - wanted).float().norm() <= 2e-2 * wanted.float().norm()
    leaves[0][5, 9], ids[5, 0] = torch.nan, 1
    assert ours(leaves, ids, activation).isnan().any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("product", ["triton:tiled", pytest.param("triton:gluon", marks=on_hopper)])
def test_explain_names_the_kernels_that_run_and_using_pins_the_products(product, monkeypatch):
    from dnnl_torch.backends.gpu.launch import Launch
    from dnnl_torch.backends.gpu.rehearsal import is_rehearsing

    leaves, ids = layer(70, 2, 2, 64, 64)
    launched, launch = [], Launch.__call__

    def noted(self, *arguments):
        if not is_rehearsing():
            launched.append(self._kernel.__name__)
        launch(self, *arguments)

    monkeypatch.setattr(Launch, "__call__", noted)
    with dt.using(product):
        assert ours(leaves, ids, call=kernels) == {
            "routing": "by_comparison",
            "gate_up": product,
            "down": product,
            "sum": "combine",
        }
        assert_near(ours(leaves, ids), expected(leaves, ids))
    multiplier = {"triton:tiled": "tiled", "triton:gluon": "warp_specialized"}[product]
    assert [name for name in launched if name != "clear"] == ["by_comparison", multiplier, multiplier, "combine"]


@pytest.mark.parametrize(
    ("tokens", "experts"), [(50, 5), (700, 130), pytest.param(50_000, 4096, marks=on_a_gpu)], ids=str
)
def test_routing_is_a_stable_sort(tokens, experts):
    leaves, ids = layer(tokens, experts, 3, 8, 8)
    saved = []
    leaves[0].requires_grad_()
    with dt.using("triton"), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ours(leaves, ids)
    (routing,) = (tensor for tensor in saved if tensor.dtype is torch.int32)
    keys = torch.where(ids < 0, experts, ids).flatten()
    slots = keys.argsort(stable=True)
    assert torch.equal(
        routing.long(), torch.cat((slots, slots.argsort(), keys.bincount(minlength=experts)[:experts].cumsum(0)))
    )


def test_a_gate_that_starts_within_a_block_of_scales_is_left_to_another_family():
    (x, gate_up, down, shares), ids = layer(4, 2, 2, 32, 48)
    scales, codes = torch.rand(2, 2, 3, device=DEVICE) + 0.5, gate_up.half().contiguous()
    buffer = codes.view(torch.uint8).flatten()
    packed = dt.Packed.from_buffer(
        buffer, codes.shape, "f16", "abc", dtype=torch.float32, scales=scales, block=(16, 32)
    )
    values = codes * scales.repeat_interleave(16, 1).repeat_interleave(32, 2)
    leaves = [x.float(), packed, down.float(), shares]
    with dt.using("triton"), pytest.raises(dt.Unimplemented, match="N fastest"):
        ours(leaves, ids)
    assert_near(ours(leaves, ids), expected([x, values, down, shares], ids))


@pytest.mark.parametrize(
    ("product", "scheme", "activation", "rank"),
    [
        ("triton:tiled", None, "swiglu", 4),
        ("triton:vector", None, "swiglu", 20),
        pytest.param("triton:vector", "int4", "swiglu", 16, marks=on_a_gpu),
        pytest.param("triton:gluon", None, "swiglu", 16, marks=on_hopper),
        pytest.param("triton:gluon", None, "swiglu_oai", 40, marks=on_hopper),
        pytest.param("triton:quantized", "int4", "swiglu", 8, marks=on_hopper),
    ],
)
def test_an_adapter_is_a_stage_of_each_kernel(product, scheme, activation, rank):
    sizes = (6000 if scheme else 700, 4, 2, 384, 256) if DEVICE == "cuda" else (9, 3, 2, 40, 24)
    is_trained = product != "triton:vector"
    leaves, ids = layer(*sizes, activation) if is_trained else layer(2, 24, 3, *sizes[3:], activation)
    x, sizes = leaves[0].requires_grad_(is_trained), [weights.shape for weights in leaves[1:3]]
    shapes = [shape for groups, k, n in sizes for shape in ((groups, k, rank), (groups, rank, n))]
    factors = [(torch.randn(shape, device=DEVICE) / shape[1] ** 0.5).requires_grad_(is_trained) for shape in shapes]
    if scheme:
        leaves[1:3] = (dt.quantize(weights, scheme) for weights in leaves[1:3])
    moe = functools.partial(dt.moe, gate_up_lora=(*factors[:2], 0.5), down_lora=(*factors[2:], 0.5))
    grad = torch.randn_like(x)

    def outcome(result):
        return result, *(torch.autograd.grad(result, [x, *factors], grad.to(result)) if is_trained else ())

    with dt.using("triton" if product in GLUON else product):  # They leave the narrow products to others.
        chosen = ours(leaves, ids, activation, lambda _, *args, **kwargs: kernels(moe, *args, **kwargs))
        actual = outcome(ours(leaves, ids, activation, lambda _, *args, **kwargs: moe(*args, **kwargs)))
    assert chosen["gate_up"] == chosen.get("down", product) == product

    triples = zip(leaves[1:3], factors[::2], factors[1::2], strict=True)
    leaves[1:3] = (dt.reorder(weights, out_dtype=torch.float32) + 0.5 * a @ b for weights, a, b in triples)
    for have, want in zip(actual, outcome(expected(leaves, ids, activation)), strict=True):
        assert_near(have.detach(), want.detach().double().cpu(), HALF)
