"""moe's values and gradients, on every implementation."""

import math

import pytest
import torch

import dnnl_torch as dt
from tests.products import (
    BF16,
    EMULATED,
    F16,
    F32,
    GATES,
    UNGATED,
    assert_near,
    dirty_allocator,
    is_slow,
    layer,
    name_of,
    require,
    true_layer,
    wide,
)

pytestmark = pytest.mark.sampled(5)

SHAPES = {  # T, k, G, H, I
    "one token": (1, 2, 4, 64, 48),
    "few tokens": (7, 2, 4, 64, 48),
    "many tokens": (290, 2, 4, 64, 48),
    "wide": (150, 2, 2, 272, 144),
    "odd sizes": (19, 3, 5, 33, 21),
    "many experts": (9, 6, 70, 16, 16),
    "one expert": (5, 1, 1, 16, 16),
    "no tokens": (0, 2, 4, 64, 48),
    "no choices": (3, 0, 4, 64, 48),
    "no intermediate": (3, 2, 4, 16, 0),
}
SMALLER = SHAPES | {
    "one token": (1, 2, 3, 32, 16),
    "few tokens": (4, 2, 3, 32, 16),
    "many tokens": (40, 2, 3, 32, 16),
    "wide": (12, 2, 2, 80, 40),
    "many experts": (3, 4, 12, 16, 16),
}
REGIMES = ("one token", "few tokens", "many tokens")
DIFFERENTIABLE = ("hidden", "gate_up", "down", "expert_weights", "gate_up_bias", "down_bias")


def problem(target, shape, dtype=F16, **options):
    require(target, dtype)
    return layer(*(SMALLER if is_slow(target) else SHAPES)[shape], dtype=dtype, device=target.device, **options)


def check_forward(tensors, gate="swiglu", interleaved=False):
    hidden = tensors["hidden"]
    dirty_allocator(*hidden.shape, dtype=hidden.dtype, device=hidden.device)
    result = dt.moe(**tensors, activation=GATES[gate][0], interleaved=interleaved)
    assert result.dtype is hidden.dtype
    assert_near(result, true_layer(tensors, gate, interleaved))
    return result


def check_backward(tensors, gate="swiglu", interleaved=False, trained=DIFFERENTIABLE, grad=None):
    ours = {name: tensors[name].requires_grad_() for name in trained if name in tensors}
    true = {name: wide(tensor.detach()).requires_grad_() for name, tensor in ours.items()}
    result = check_forward(tensors, gate, interleaved)
    grad = torch.randn_like(result) if grad is None else grad
    for tensor in ours.values():
        dirty_allocator(*tensor.shape, dtype=tensor.dtype, device=tensor.device)
    gradients = dict(zip(ours, torch.autograd.grad(result, list(ours.values()), grad), strict=True))
    true_layer(tensors | true, gate, interleaved).backward(wide(grad), inputs=list(true.values()))
    for name, gradient in gradients.items():
        assert gradient.dtype is ours[name].dtype
        assert_near(gradient, true[name].grad, result.dtype)
    return gradients


def variants(*quick):
    """Each is a set of kernels to compile on a GPU, so few shapes meet every type and order."""
    return [
        pytest.param(shape, dtype, tag, id=f"{shape}-{name_of(dtype)}-{tag}", marks=[pytest.mark.slow] * (not chosen))
        for shape in SHAPES
        for dtype in (F32, BF16, F16)
        for tag in ("abc", "acb")
        for chosen in [
            (dtype, tag) == (F16, "acb") or (shape in quick and (dtype, tag) in ((F32, "abc"), (BF16, "acb")))
        ]
    ]


@pytest.mark.parametrize(("shape", "dtype", "tag"), variants(*REGIMES, "wide"))
def test_forward(target, shape, dtype, tag):
    check_forward(problem(target, shape, dtype, tag=tag))


@pytest.mark.parametrize(("shape", "dtype", "tag"), variants("many tokens"))
def test_backward(target, shape, dtype, tag):
    tensors = problem(target, shape, dtype, tag=tag)
    gradients = check_backward(tensors)
    for name in ("gate_up", "down"):
        assert gradients[name].stride() == tensors[name].stride() or gradients[name].numel() == 0


@pytest.mark.parametrize("gate", GATES)
def test_every_gate_for_one_token(target, gate):
    check_forward(problem(target, "one token", gate=gate), gate)


@pytest.mark.parametrize("gate", GATES)
def test_every_gate_in_training(target, gate):
    check_backward(problem(target, "few tokens", gate=gate), gate)


@pytest.mark.parametrize("shape", ["one token", "many tokens", "odd sizes"])
@pytest.mark.parametrize(
    ("gate", "tag", "interleaved"),
    [("swiglu_oai", "abc", True), ("limited", "acb", True), ("limited", "abc", False), ("relu2", "acb", False)],
)
def test_biases_and_interleaving(target, shape, gate, tag, interleaved):
    tensors = problem(target, shape, gate=gate, tag=tag, bias=True)
    tensors["expert_ids"], tensors["expert_weights"] = tensors["expert_ids"].int(), tensors["expert_weights"].half()
    check_forward(tensors, gate, interleaved)
    if shape != "one token":
        check_backward(tensors, gate, interleaved)


@pytest.mark.parametrize("trained", [*([name] for name in DIFFERENTIABLE), ["hidden", "expert_weights"]], ids="+".join)
def test_frozen_subsets(target, trained):
    check_backward(problem(target, "few tokens", bias=True), trained=trained)


def test_any_strides(target):
    tensors = problem(target, "few tokens", bias=True)
    check_forward(tensors := {name: torch.stack((t, t), dim=-1)[..., 1] for name, t in tensors.items()})
    check_backward(tensors)


def test_gradient_of_a_sum_and_shared_weights(target):
    tensors = problem(target, "few tokens")
    tensors["down"] = tensors["down"][:1].expand_as(tensors["down"])
    check_backward(tensors, grad=tensors["hidden"].new_ones(()).expand_as(tensors["hidden"]))


def test_float64(device):
    tensors = layer(*SHAPES["odd sizes"], dtype=torch.float64, device=device, bias=True)
    check_backward(tensors | {"expert_weights": tensors["expert_weights"].double()})


@pytest.mark.parametrize("shape", REGIMES)
def test_no_expert_adds_nothing_and_gets_no_gradient(target, shape):
    tensors = problem(target, shape, bias=True)
    ids, groups = tensors["expert_ids"], len(tensors["down"])
    ids[::2, 0], ids[1::3] = -1, groups
    unused = (ids == -1) | (ids == groups)
    tensors["expert_weights"][unused] = tensors["hidden"][1::3] = math.nan
    assert not check_forward(tensors)[1::3].any()
    assert not check_backward(tensors)["expert_weights"][unused].any()


@pytest.mark.parametrize("shape", REGIMES)
def test_repeated_ids_count_each_time_and_idle_experts_get_zeros(target, shape):
    tensors = problem(target, shape)
    tensors["expert_ids"].fill_(1)
    tensors["gate_up"][0] = tensors["down"][2] = math.nan
    check_forward(tensors)
    gradients = check_backward(tensors)
    assert not gradients["gate_up"][0].any() and not gradients["down"][2].any()


@pytest.mark.parametrize("shape", REGIMES[1:])
@pytest.mark.parametrize("gate", ["swiglu", "limited"])
def test_nan_stays_in_its_token(target, shape, gate):
    tensors = problem(target, shape, gate=gate)
    tensors["hidden"][2, 5] = math.nan
    poisoned = check_forward(tensors, gate).isnan()
    assert poisoned[2].all() and poisoned.sum() == poisoned.shape[1]


@pytest.mark.parametrize("shape", REGIMES)
@pytest.mark.parametrize("bad", [-2, 5, 2**32 + 1])
def test_a_bad_id_is_named(target, shape, bad):
    tensors = problem(target, shape)
    tensors["expert_ids"][-1, -1] = bad
    position, shown = tensors["expert_ids"].numel() - 1, bad if bad < 2**31 else r"\d+"
    with pytest.raises(dt.InvalidArguments, match=f"expert_ids has {shown} at flat position {position};"):
        dt.moe(**tensors)
        dt.synchronize()


def test_what_training_saves(target):
    tensors = problem(target, "few tokens", bias=True)
    ids, groups = tensors["expert_ids"], len(tensors["down"])
    ids[0, 1], ids[2, 0] = groups, -1
    _, pre_activation, routing = torch.ops.dnnl_torch._moe_training(**tensors)
    experts = [groups if expert < 0 else expert for expert in ids.flatten().tolist()]
    slots = sorted(range(len(experts)), key=experts.__getitem__)
    rows = [slots.index(slot) for slot in range(len(slots))]
    assert routing.tolist() == slots + rows + [sum(expert <= g for expert in experts) for g in range(groups)]
    hidden, gate_up, bias = (wide(tensors[name]) for name in ("hidden", "gate_up", "gate_up_bias"))
    live = [(hidden[slot // 2, :, None] * gate_up[experts[slot]]).sum(0) + bias[experts[slot]] for slot in slots[:-2]]
    assert_near(pre_activation[:-2], torch.stack(live))
    assert not pre_activation[-2:].any()


@pytest.mark.parametrize("gate", ["swiglu", UNGATED[0]])
def test_backward_keeps_only_the_pre_activation_and_the_routing(device, gate):
    tokens, top_k, groups, _, _ = SHAPES["few tokens"]
    tensors = layer(*SHAPES["few tokens"], dtype=F16, device=device, gate=gate)
    tensors["hidden"].requires_grad_(), tensors["down"].requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor), lambda _: None):
        dt.moe(**tensors, activation=gate)
    inputs = {tensor.data_ptr() for tensor in tensors.values()}
    extra = sum(tensor.untyped_storage().nbytes() for tensor in kept if tensor.data_ptr() not in inputs)
    assert extra == 2 * tokens * top_k * tensors["gate_up"].shape[2] + 4 * (2 * tokens * top_k + groups)


def test_the_same_bits_every_run_and_thread_count(target):
    if target.interpreted or target.family in ("ref", "aten"):
        pytest.skip("promised of our own kernels, and the interpreter runs one program at a time")
    tensors = layer(*((12, 4, 6, 32, 16) if EMULATED else (64, 8, 16, 64, 48)), dtype=F16, device=target.device)
    leaves = [tensors[name].normal_().requires_grad_() for name in DIFFERENTIABLE[:4]]
    grad, threads, runs = torch.randn_like(tensors["hidden"]), torch.get_num_threads(), []
    try:
        for run in range(3 if EMULATED else 100):
            torch.set_num_threads(1 + run if run < 3 else threads)
            result = dt.moe(**tensors)
            runs.append((result, *torch.autograd.grad(result, leaves, grad)))
    finally:
        torch.set_num_threads(threads)
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


def test_changed_weights_are_seen(target):
    tensors = problem(target, "few tokens")
    check_forward(tensors)
    tensors["gate_up"].data.neg_(), tensors["down"].data.mul_(2)
    check_forward(tensors)


def test_a_fused_optimizer_step_is_seen(device):
    tensors = layer(*SHAPES["few tokens"], device=device, tag="abc")
    optimizer = torch.optim.AdamW([tensors[name].requires_grad_() for name in ("gate_up", "down")], 0.1, fused=True)
    before = check_forward(tensors)
    before.sum().backward()
    optimizer.step()
    assert not torch.allclose(check_forward(tensors), before)


def test_experts_more_than_32_bits_apart(target):
    if is_slow(target):
        pytest.skip("the emulator and the interpreter would touch all 4 GiB")
    tensors = layer(5, 2, 3, 32, 32, dtype=F16, device=target.device)
    tensors["expert_ids"][0, 0] = 2
    memory = torch.empty(2**31 + 3 * 32 * 32, dtype=F16, device=target.device)
    for name, start in (("down", 0), ("gate_up", 32 * 32)):
        tensors[name] = memory.as_strided(tensors[name].shape, (2**30, 1, 32), start).copy_(tensors[name])
    hidden = wide(tensors["hidden"]).requires_grad_()
    expected = true_layer(tensors | {"hidden": hidden})
    assert_near(dt.moe(**tensors), expected)
    tensors["hidden"].requires_grad_()
    dt.moe(**tensors).sum().backward(), expected.sum().backward()
    assert_near(tensors["hidden"].grad, hidden.grad)


@pytest.mark.parametrize("scheme", [None, "int4", "w8a8"])
@pytest.mark.parametrize("tokens", [1, 70])
def test_f16_holds_a_result_whose_unweighted_parts_would_overflow(target, tokens, scheme):
    like = {"dtype": torch.float16, "device": target.device}
    gate_up, down = torch.full((2, 128, 64), 0.25, **like).mT, torch.full((2, 64, 64), 6.0, **like).mT
    down[1] = 2**-8  # The first expert gives 64 * 6 * 256, which is past 65504.
    with dt.using("ref"):
        weights = [dt.quantize(each, scheme) if scheme else each for each in (gate_up, down)]
    ids, routing = (torch.tensor([row] * tokens, device=target.device) for row in ([0, 1], [0.125, 0.875]))
    result = dt.moe(torch.ones(tokens, 64, **like), *weights, ids, routing)
    assert_near(result, torch.full((tokens, 64), 64 * 256 * (6 * 0.125 + 2**-8 * 0.875)), tolerance=1e-2)


def test_f16_holds_a_gradient_whose_unweighted_parts_would_overflow(target):
    tensors = layer(40, 2, 2, 64, 64, dtype=torch.float16, device=target.device)
    tensors["down"], tensors["expert_weights"] = tensors["down"].abs() + 1, tensors["expert_weights"] / 4096
    leaves = [tensors[name].requires_grad_() for name in ("hidden", "gate_up")]
    grad = torch.full_like(tensors["hidden"], 2048)  # As under a GradScaler. Times down, it is past 65504.
    expected = torch.autograd.grad(true_layer(tensors), leaves, grad.double().cpu())
    for gradient, true in zip(torch.autograd.grad(dt.moe(**tensors), leaves, grad), expected, strict=True):
        assert_near(gradient, true)


@pytest.mark.parametrize("schemes", [("w8a8", "int8"), ("int8", "w8a8"), ("w4a8", "w8a8")], ids="-".join)
def test_each_product_quantizes_its_activations_as_its_own_scheme_says(target, schemes):
    tensors = layer(5, 1, 1, 64, 64, device=target.device, gate="relu")
    tensors["hidden"] = torch.randn_like(tensors["hidden"])
    with dt.using("ref"):
        gate_up, down = (
            dt.quantize(tensors[name], scheme) for name, scheme in zip(("gate_up", "down"), schemes, strict=True)
        )
        expected = dt.matmul(tensors["hidden"], dt.quantize(tensors["gate_up"][0], target.runs_as(schemes[0]))).relu()
        expected = dt.matmul(expected, dt.quantize(tensors["down"][0], schemes[1])) * tensors["expert_weights"]
    result = dt.moe(**tensors | {"gate_up": gate_up, "down": down}, activation="relu")
    assert_near(result, expected, tolerance=1e-4)
