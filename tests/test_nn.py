"""dt.nn against plain PyTorch, and against the transformers blocks whose parameters it can load."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnl_torch as dt


def assert_same_with_gradients(actual, expected, leaves, expected_leaves=None):
    grad = torch.randn_like(expected)
    actual = actual, *torch.autograd.grad(actual, leaves, grad)
    expected = expected, *torch.autograd.grad(expected, expected_leaves or leaves, grad)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bias", [True, False])
def test_grouped_linear_is_a_linear_for_each_group(bias, device):
    layer = dt.nn.GroupedLinear(3, 32, 16, bias, device=device)
    x = torch.randn(7, 32, device=device, requires_grad=True)
    biases = layer.bias if bias else [None] * 3
    expected = torch.cat(list(map(functional.linear, x.split([2, 0, 5]), layer.weight, biases)))
    assert_same_with_gradients(layer(x, torch.tensor([2, 2, 7], device=device)), expected, (x, *layer.parameters()))
    assert layer.weight.shape == (3, 16, 32) and 0.9 < layer.weight.abs().max() * 32**0.5 <= 1


ACTIVATIONS = {
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "GeGLU": lambda gate, up: functional.gelu(gate) * up,
    "swiglu_oai": lambda gate, up: (g := gate.clamp(max=7)) * (1.702 * g).sigmoid() * (up.clamp(-7, 7) + 1),
    "relu2": lambda up: up.relu().square(),
    dt.Activation("tanh", gated=False): torch.tanh,
}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize(("scoring", "normalize"), [("softmax", False), ("Sigmoid", True)])
def test_moe_matches_running_every_expert(activation, scoring, normalize):
    options = {"activation": activation, "scoring": scoring, "normalize": normalize}
    layer = dt.nn.MoE(8, 6, 4, 2, shared_intermediate=5, bias=True, dtype=torch.float64, **options)
    x = (8 * torch.randn(2, 5, 8, dtype=torch.float64)).requires_grad_()
    up, up_bias, down, down_bias = layer.experts.parameters()
    *shared_ups, shared_down = layer.shared_experts.children()
    scores = layer.gate(x).softmax(-1) if scoring == "softmax" else layer.gate(x).sigmoid()
    scores = scores * (scores >= scores.topk(2).values[..., -1:])
    scores = scores / scores.sum(-1, keepdim=True) if normalize else scores
    inner = ACTIVATIONS[activation](*(torch.einsum("bth,gih->btgi", x, up) + up_bias).chunk(len(shared_ups), -1))
    expected = ((torch.einsum("btgi,ghi->btgh", inner, down) + down_bias) * scores[..., None]).sum(2)
    expected = expected + shared_down(ACTIVATIONS[activation](*(linear(x) for linear in shared_ups)))
    assert_same_with_gradients(layer(x), expected, (x, *layer.parameters()))


DEEPSEEK = {"scoring": "sigmoid", "router_bias": True, "groups": 4, "top_groups": 2, "scale": 2.5}


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("mixtral", {}, {}),
        ("olmoe", {}, {"normalize": False}),
        ("qwen2_moe", {}, {"normalize": False, "shared_intermediate": 16, "shared_gate": True}),
        (
            "deepseek_v3",
            {"n_routed_experts": 12, "n_group": 4, "topk_group": 2},
            DEEPSEEK | {"shared_intermediate": 32},
        ),
    ],
)
def test_moe_loads_a_transformers_block(family, settings, options, device):
    from tests.tiny_models import tiny_pair

    block = tiny_pair(family, device, **settings)[1].model.layers[1].mlp
    for bias in block.buffers():
        bias.normal_(std=0.3)
    layer = dt.nn.MoE(32, 32, len(block.gate.weight), 2, device=device, **options)
    layer.load_state_dict(block.state_dict())
    x = torch.randn(2, 8, 32, device=device) * 0.3
    theirs = [block.get_parameter(name) for name, _ in layer.named_parameters()]
    assert_same_with_gradients(layer(x), block(x), list(layer.parameters()), theirs)


@pytest.mark.parametrize("mask", [None, torch.tensor([[0] * 7 + [1] * 13, [1] * 20])], ids=["all", "padded"])
def test_the_balancing_loss_is_transformers(mask):
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    layer, x = dt.nn.MoE(8, 8, 6, 2), torch.randn(2, 20, 8)
    expected = mixtral.load_balancing_loss_func((layer.gate(x.flatten(0, 1)),), 6, 2, mask)
    assert_same_with_gradients(layer(x, return_aux_loss=True, mask=mask)[1], expected, [layer.gate.weight])


def test_padding_has_no_say_in_the_loss():
    layer, x, mask = dt.nn.MoE(8, 8, 12, 2, **DEEPSEEK), torch.randn(9, 8), torch.arange(9) < 5
    assert torch.equal(layer(x, mask=mask), layer(x))
    x[5:] = torch.nan
    torch.testing.assert_close(layer(x, True, mask=mask)[1], layer(x[:5], True)[1])
    assert layer(x, True, mask=torch.zeros_like(mask))[1] == 0


def test_the_routers_bias_is_saved_not_trained_and_never_rounded(device):
    layer = dt.nn.MoE(8, 8, 4, 2, router_bias=True, dtype=torch.float16)
    bias = layer.gate.e_score_correction_bias.copy_(5 + 1e-4 * torch.arange(4)).clone()
    saved = layer.to(device, torch.bfloat16).state_dict()["gate.e_score_correction_bias"]
    torch.testing.assert_close(saved, bias.to(device), rtol=0, atol=0)
    assert [parameter.dtype for parameter in layer.gate.parameters()] == [torch.bfloat16]
    assert "gate.e_score_correction_bias" not in dt.nn.MoE(8, 8, 4, 2).state_dict()


@pytest.mark.parametrize(("scoring", "scale"), [("softmax", 1), ("sigmoid", 1), ("sigmoid", 2)])
def test_a_lone_expert_has_weight_one_and_the_router_gets_its_scores_gradient(scoring, scale):
    layer, x = dt.nn.MoE(8, 8, 4, 1, scoring=scoring, scale=scale), torch.randn(20, 8)
    logits = functional.linear(x, layer.gate.weight)
    scores, ids = (logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()).topk(1)
    unweighted, actual = layer.experts(x, ids, scale * torch.ones(20, 1)).detach(), layer(x)
    assert torch.equal(actual, unweighted)
    actual, expected = (torch.autograd.grad(y.sum(), layer.gate.weight) for y in (actual, scores * unweighted))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_logits_are_not_rounded_before_the_choice(autocast, device):
    dtype, chosen = torch.float32 if autocast else torch.bfloat16, []
    layer = dt.nn.MoE(32, 32, 4, 1, device=device, dtype=dtype)
    with torch.no_grad():  # The logits of a row of ones are 256 + [0, 0.25, 0.5, 0], which are all 256 in bfloat16.
        layer.gate.weight.zero_()[:, :2] = torch.tensor([[256, 0], [256, 0.25], [256, 0.5], [256, 0]])
    layer.gate.register_forward_hook(lambda _, given, logits: chosen.append(logits.tolist()))
    layer.experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1].tolist()))
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        result = layer(torch.ones(1, 32, device=device, dtype=dtype))
    assert chosen == [[[256, 256.25, 256.5, 256]], [[2]]] and result.dtype == torch.bfloat16


def test_no_tokens():
    result, loss = dt.nn.MoE(8, 8, 4, 2, shared_intermediate=8)(torch.empty(3, 0, 8), return_aux_loss=True)
    assert result.shape == (3, 0, 8) and loss == 0


def test_sizes_may_come_from_numpy():
    assert dt.nn.MoE(*np.array([8, 6, 4, 2]))(torch.ones(3, 8)).shape == (3, 8)


def test_moe_compiles_whole():
    layer = dt.nn.MoE(8, 8, 12, 2, shared_intermediate=8, shared_gate=True, **DEEPSEEK)
    x, mask = torch.randn(5, 8), torch.arange(5) > 1
    result, loss = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, True, mask=mask)
    assert_same_with_gradients(result + loss, sum(layer(x, True, mask=mask)), list(layer.parameters()))


def test_moe_can_be_built_on_meta_and_filled_later():
    layer = dt.nn.MoE(16, 16, 4, 2, bias=True, router_bias=True, device="meta")
    assert layer(torch.empty(3, 16, device="meta")).shape == (3, 16)
    layer.to_empty(device="cpu").gate.e_score_correction_bias.fill_(7)
    for child in layer.children():
        child.reset_parameters()
    assert all(0 < parameter.abs().max() <= 0.25 for parameter in layer.parameters())
    assert not layer.gate.e_score_correction_bias.any()


REFUSED = {
    "top_k is 5; expected at most": lambda: dt.nn.MoE(8, 8, 4, 5),
    "hidden is 0": lambda: dt.nn.MoE(0, 8, 4, 2),
    "intermediate is 8.0": lambda: dt.nn.MoE(8, 8.0, 4, 2),
    "shared_intermediate is -1": lambda: dt.nn.MoE(8, 8, 4, 2, shared_intermediate=-1),
    "scoring is 'max'; expected one of softmax, sigmoid": lambda: dt.nn.MoE(8, 8, 4, 2, scoring="max"),
    "activation is 'glu'; expected one of swiglu": lambda: dt.nn.MoE(8, 8, 4, 2, activation="glu"),
    r"x has shape \[2, 16\]": lambda: dt.nn.MoE(8, 8, 4, 2)(torch.ones(2, 16)),
    "groups is 3; expected a divisor": lambda: dt.nn.MoE(8, 8, 4, 2, groups=3),
    "shared_gate is set, and shared_intermediate is 0": lambda: dt.nn.MoE(8, 8, 4, 2, shared_gate=True),
    r"mask has shape \[3\]": lambda: dt.nn.MoE(8, 8, 4, 2)(torch.ones(2, 8), mask=torch.ones(3).bool()),
    "mask has type torch.float32": lambda: dt.nn.MoE(8, 8, 4, 2)(torch.ones(2, 8), mask=torch.ones(2)),
    "x is a list": lambda: dt.nn.MoE(8, 8, 4, 2)([1.0] * 8),
    "65536 groups; expected from 1 to the limit": lambda: dt.nn.MoE(8, 8, 2**16, 2),
    "70000 groups; expected from 1 to the limit": lambda: dt.nn.GroupedLinear(70_000, 8, 8),
    "groups is 0": lambda: dt.nn.GroupedLinear(0, 8, 8),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(dt.InvalidArguments, match=message):
        REFUSED[message]()
