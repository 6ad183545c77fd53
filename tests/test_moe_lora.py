"""moe with low-rank adapters, on every implementation. The true layer has them merged into its weights."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import dnnl_torch as dt
from dnnl_torch.formats.schemes import SCHEMES
from tests.products import (
    BF16,
    EMULATED,
    F16,
    F32,
    GATES,
    assert_near,
    dirty_allocator,
    layer,
    name_of,
    true_layer,
    wide,
)
from tests.test_moe import REGIMES, SHAPES, problem

pytestmark = pytest.mark.sampled(5)

FACTORS = ("gate_up_a", "gate_up_b", "down_a", "down_b")
USUAL = ("hidden", "expert_weights", *FACTORS)
SCALES = {"gate_up": 0.75, "down": -1.5}
ORDERS = {  # Of A's dimensions in memory, and of B's.
    "dense": ((0, 1, 2), (0, 1, 2)),
    "linear": ((0, 2, 1), (0, 2, 1)),
    "peft": ((0, 2, 1), (2, 1, 0)),
    "peft transposed": ((1, 2, 0), (0, 1, 2)),
}


def adapted(tensors, ranks=(8, 8), dtype=None, order="peft"):
    """The layer's tensors with factors. A rank of 0 leaves those weights alone."""
    hidden, factors = tensors["hidden"], {}
    for name, rank in zip(SCALES, ranks, strict=True):
        groups, k, n = tensors[name].shape
        for letter, shape, dims in zip("ab", ((groups, k, rank), (groups, rank, n)), ORDERS[order], strict=True):
            if rank:
                factor = torch.empty_permuted(shape, dims, dtype=dtype or hidden.dtype, device=hidden.device)
                factors[f"{name}_{letter}"] = factor.copy_(torch.randn(shape) / max(shape[1], 1) ** 0.5)
    return tensors | factors


def arguments(tensors):
    loras = {f"{w}_lora": (tensors[f"{w}_a"], tensors[f"{w}_b"], s) for w, s in SCALES.items() if f"{w}_a" in tensors}
    return {name: tensor for name, tensor in tensors.items() if name not in FACTORS} | loras


def merged(tensors):
    def weights(name):
        with dt.using("ref"):
            base = wide(dt.reorder(w, out_dtype=F32) if isinstance(w := tensors[name], dt.Packed) else w)
        if f"{name}_a" not in tensors:
            return base
        return base + SCALES[name] * (wide(tensors[f"{name}_a"])[..., None] * wide(tensors[f"{name}_b"])[:, None]).sum(
            2
        )

    return tensors | {name: weights(name) for name in SCALES}


def check(tensors, gate="swiglu", interleaved=False, trained=USUAL, tolerance=None):
    hidden = tensors["hidden"]
    ours = {name: tensors[name].detach().requires_grad_() for name in trained if name in tensors}
    true = {name: wide(tensor.detach()).requires_grad_() for name, tensor in ours.items()}
    result = dt.moe(**arguments(tensors | ours), activation=GATES[gate][0], interleaved=interleaved)
    expected = true_layer(merged(tensors | true), gate, interleaved)
    assert result.dtype is hidden.dtype
    assert_near(result, expected, tolerance=tolerance)
    if not ours:
        return {"result": result}
    grad = torch.randn_like(result)
    for tensor in ours.values():
        dirty_allocator(*tensor.shape, dtype=tensor.dtype, device=tensor.device)
    gradients = dict(zip(ours, torch.autograd.grad(result, list(ours.values()), grad), strict=True))
    expected.backward(wide(grad), inputs=list(true.values()))
    for name, gradient in gradients.items():
        assert gradient.dtype is ours[name].dtype
        assert_near(gradient, true[name].grad, hidden.dtype, tolerance)
    return gradients | {"result": result}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape(target, shape):
    tensors = adapted(problem(target, shape))
    check(tensors, trained=())
    check(tensors)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("dtype", "factors"), [(F32, F32), (BF16, BF16), (BF16, F32), (F16, F32)], ids=name_of)
def test_types_and_orders(target, dtype, factors, order):
    for shape in ("one token", "many tokens"):
        tensors = adapted(
            problem(target, shape, dtype, tag="abc" if order == "dense" else "acb"), (16, 16), factors, order
        )
        check(tensors, trained=() if shape == "one token" else USUAL)


@pytest.mark.parametrize("ranks", [(1, 1), (4, 0), (0, 4), (33, 7), (64, 130), (512, 512)], ids=str)
def test_each_adapter_has_its_own_rank_or_is_absent(target, ranks):
    tensors = adapted(problem(target, "few tokens"), ranks)
    check(tensors, trained=())
    check(tensors)


@pytest.mark.parametrize("shape", ["one token", "many tokens", "odd sizes"])
@pytest.mark.parametrize(("gate", "interleaved"), [("geglu", True), ("silu", False)])
def test_with_biases_other_gates_and_trained_weights(target, shape, gate, interleaved):
    tensors = adapted(problem(target, shape, gate=gate, bias=True))
    check(tensors, gate, interleaved, trained=())
    if shape != "one token":  # Its two routing weights' gradients may both be small beside what was rounded.
        check(tensors, gate, interleaved, trained=(*USUAL, "gate_up", "down", "gate_up_bias", "down_bias"))


@pytest.mark.parametrize("trained", [*([name] for name in USUAL), FACTORS], ids="+".join)
def test_frozen_subsets(target, trained):
    check(adapted(problem(target, "few tokens")), trained=trained)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tokens", [1, 40])
def test_on_quantized_weights(target, scheme, tokens):
    tensors = adapted(layer(tokens, 2, 2, 128, 128, dtype=F16, device=target.device), dtype=F32)
    with dt.using("ref"):
        tensors |= {name: dt.quantize(tensors[name], scheme) for name in SCALES}
    tolerance = 0.1 if SCHEMES[scheme].activations else None
    check(tensors, trained=USUAL if tokens > 1 else (), tolerance=tolerance)


def test_the_cpu_names_the_kernels_of_the_low_rank_term(family):
    explanation = dt.explain(dt.moe, **arguments(adapted(layer(*SHAPES["few tokens"]), (8, 0))))
    steps = list(dict.fromkeys(kernel.step for kernel in explanation.kernels))
    assert (explanation.impl, steps) == (
        f"{family}:fused",
        ["gate_up thin rows", "gate_up low-rank term", "gate_up", "down"],
    )


def test_a_batch_of_several_waves(family):
    if EMULATED:
        pytest.skip("it takes minutes there")
    tensors = adapted(layer(300, 2, 3, 4096, 8), (2, 2))
    check(tensors, tolerance=1e-4)


def test_any_strides(target):
    tensors = adapted(problem(target, "few tokens"))
    tensors = {name: torch.stack((t, t), dim=-1)[..., 1] for name, t in tensors.items()}
    check(tensors | {"down_b": tensors["down_b"][:1].expand_as(tensors["down_b"])})


@pytest.mark.parametrize("shape", REGIMES)
def test_idle_experts_and_slots_read_nothing_and_get_zeros(target, shape):
    tensors = adapted(problem(target, shape))
    tensors["expert_ids"][:, 0], tensors["expert_ids"][:, 1], tensors["expert_weights"][:, 1] = 1, -1, math.nan
    grad, clean = torch.randn_like(tensors["hidden"]), {name: tensors[name].clone() for name in FACTORS}

    def outcome(factors):
        result = dt.moe(**arguments(tensors | {name: factor.requires_grad_() for name, factor in factors.items()}))
        return result, *torch.autograd.grad(result, list(factors.values()), grad)

    poisoned = {
        name: tensors[name].index_fill_(0, torch.tensor([0, 2], device=target.device), math.nan) for name in FACTORS
    }
    result, *gradients = outcome(poisoned)
    torch.testing.assert_close((result, *gradients), outcome(clean), rtol=0, atol=0)
    assert all(gradient[1].any() and not gradient[0].any() and not gradient[2:].any() for gradient in gradients)


def test_the_same_bits_every_run_and_thread_count(target):
    if target.interpreted or target.family == "ref":
        pytest.skip("promised of our own kernels, and the interpreter runs one program at a time")
    tensors, threads, runs = adapted(problem(target, "wide"), dtype=F32), torch.get_num_threads(), []
    leaves, grad = [tensors[name].requires_grad_() for name in USUAL], torch.randn_like(tensors["hidden"])
    try:
        for count in (1, 2, 3, threads):
            torch.set_num_threads(count)
            result = dt.moe(**arguments(tensors))
            runs.append((result, *torch.autograd.grad(result, leaves, grad)))
    finally:
        torch.set_num_threads(threads)
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


def test_a_warm_call_sees_another_scale_and_no_adapter(target):
    tensors = adapted(problem(target, "few tokens"), (4, 0))
    check(tensors, trained=())
    plain = {name: tensor for name, tensor in tensors.items() if name not in FACTORS}
    assert_near(dt.moe(**plain, gate_up_lora=(tensors["gate_up_a"], tensors["gate_up_b"], 0)), true_layer(plain))
    assert_near(dt.moe(**plain), true_layer(plain))


@pytest.mark.parametrize("dtype", [F32, F16], ids=name_of)
def test_autocast(device, dtype):
    tensors = adapted(layer(*SHAPES["few tokens"], dtype=dtype, device=device))
    with torch.autocast(device.type, BF16):
        result = dt.moe(**arguments(tensors | {"down_a": tensors["down_a"].requires_grad_()}))
    assert result.dtype is BF16 and torch.autograd.grad(result.sum(), tensors["down_a"])[0].dtype is dtype
    assert_near(result, true_layer(merged(tensors)))


def test_the_registered_operator_takes_the_factors_by_name():
    tensors = adapted(layer(*SHAPES["few tokens"]), (0, 4))
    base = {name: tensor for name, tensor in tensors.items() if name not in FACTORS}
    lora = {"down_lora_a": tensors["down_a"], "down_lora_b": tensors["down_b"], "down_lora_scale": SCALES["down"]}
    assert_near(torch.ops.dnnl_torch.moe(**base, **lora), true_layer(merged(tensors)))


def test_a_released_program_asks_for_six_gradients():
    tensors = layer(*SHAPES["few tokens"])
    result, *saved = torch.ops.dnnl_torch._moe_training(**tensors)
    (gradient,) = torch.ops.dnnl_torch._moe_backward(torch.ones_like(result), *saved, [True] + [False] * 5, **tensors)
    assert_near(
        gradient,
        torch.autograd.grad(true_layer(tensors | {"hidden": (x := tensors["hidden"].requires_grad_())}).sum(), x)[0],
    )


def test_flops_and_what_is_kept():
    tokens, top_k, _, width, inner = SHAPES["few tokens"]
    tensors, kept = adapted(layer(*SHAPES["few tokens"]), (8, 4)), []
    leaves = [tensors[name].requires_grad_() for name in USUAL]
    frozen, factors = 3 * width * inner, 8 * (width + 2 * inner) + 4 * (inner + width)
    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda t: t):
            result = dt.moe(**arguments(tensors))
        assert counter.get_total_flops() == 2 * tokens * top_k * (frozen + factors)
        torch.autograd.grad(result.sum(), leaves)
    assert counter.get_total_flops() == 2 * tokens * top_k * (2 * frozen + 3 * factors)
    assert len(kept) == len(tensors) + 2


A, B = torch.zeros(4, 64, 8), torch.zeros(4, 8, 96)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (A, r"gate_up_lora is a Tensor; expected \(A, B, scale\)"),
        ((A, B), "gate_up_lora has 2 items"),
        ((A, None, 1), "gate_up_lora's B is None; expected a tensor"),
        ((A[0], B, 1), r"gate_up_lora's A has shape \[64, 8\]; expected \[G, K, r\]"),
        ((A.mT, B, 1), r"gate_up_lora's A has shape \[4, 8, 64\]; expected \[G, K, r\] = \[4, 64, 8\]"),
        ((A[:3], B, 1), r"gate_up_lora's A has shape \[3, 64, 8\]"),
        ((A, B[:, :4], 1), r"gate_up_lora's B has shape \[4, 4, 96\]; expected \[G, r, N\] = \[4, 8, 96\]"),
        ((A[..., :0], B[:, :0], 1), "gate_up_lora has rank 0"),
        ((torch.zeros(4, 64, 513), torch.zeros(4, 513, 96), 1), "rank 513; expected from 1 to the limit of 512"),
        ((A, B.half(), 1), "gate_up_lora's B has type f16; expected f32, or hidden's type"),
        ((A.to("meta"), B, 1), "gate_up_lora's A is on meta"),
        ((A, B, math.inf), "gate_up_lora's scale is inf; expected a finite number"),
        ((A, B, torch.ones(())), "gate_up_lora's scale is a tensor"),
    ],
)
def test_refusals(lora, message):
    with pytest.raises(dt.InvalidArguments, match=message):
        dt.moe(**layer(*SHAPES["few tokens"]), gate_up_lora=lora)
