"""route on every family, against its definition in plain Python and float64."""

import math

import pytest
import torch
from torch.testing import assert_close

import dnnl_torch as dt


def best(merits, among, count):
    return sorted(among, key=lambda index: (-merits[index], index))[:count]


def defined(logits, top_k, scoring="softmax", normalize=True, bias=None, groups=1, top_groups=None, scale=1.0):
    scores = logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()
    experts, chosen = logits.shape[-1], []
    size = experts // groups
    for merits in (scores if bias is None else scores + bias).reshape(-1, experts).tolist():
        sums = [sum(sorted(merits[first : first + size])[-2:]) for first in range(0, experts, size)]
        kept = best(sums, range(groups), top_groups or groups)
        chosen.append(best(merits, [expert for expert in range(experts) if expert // size in kept], top_k))
    ids = torch.tensor(chosen, device=logits.device).view(*logits.shape[:-1], top_k)
    weights = scores.gather(-1, ids)
    return ids, scale * (weights / weights.sum(-1, keepdim=True) if normalize else weights)


def check(logits, top_k, **options):
    ids, weights = dt.route(logits.requires_grad_(), top_k, **options)
    exact_ids, exact = defined(logits, top_k, **options)
    assert_close(ids, exact_ids)
    assert_close(weights, exact.float(), rtol=2e-6, atol=0)
    grad = torch.randn_like(weights)
    assert_close(torch.autograd.grad(weights, logits, grad), torch.autograd.grad(exact, logits, grad.double()))


ROUTERS = {  # Experts, top k, whether there is a bias, and the other options.
    "Mixtral": (8, 2, False, {}),
    "Qwen2-MoE": (60, 4, False, {"normalize": False}),
    "Qwen3-Next": (512, 10, False, {}),
    "DeepSeek-V3": (256, 8, True, {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}),
    "GLM-4.5": (160, 8, True, {"scoring": "sigmoid", "groups": 1, "top_groups": 1}),
    "odd groups": (15, 10, True, {"groups": 3, "top_groups": 2, "normalize": False, "scale": -2}),
    "groups of one": (6, 2, False, {"scoring": "sigmoid", "groups": 6, "top_groups": 3, "normalize": False}),
    "every group": (12, 12, True, {"groups": 4}),
    "one expert": (1, 1, False, {}),
    "several warps": (1100, 3, False, {}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ROUTERS)
def test_values_and_gradients(target, name, dtype):
    experts, top_k, is_biased, options = ROUTERS[name]
    logits = torch.randn(2 if target.interpreted else 40, experts).to(target.device, dtype)
    bias = torch.randn(experts).to(target.device) / 8 - 1 if is_biased else None  # Most merits are then negative.
    if target.family != "ref":
        explanation = dt.explain(dt.route, logits, top_k, bias=bias, **options)
        assert (explanation.impl, explanation.kernels[0].name) == (f"{target.family}:rows", "choose_experts")
    check(logits, top_k, bias=bias, **options)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("groups", [{}, {"groups": 5, "top_groups": 2}], ids=["flat", "grouped"])
def test_ties_go_to_the_lower_index(target, scoring, groups):
    logits = torch.randint(3, (4, 35)) * torch.tensor([[0.7], [0.3], [1.1], [0]])
    check(logits.to(target.device), 9, scoring=scoring, **groups)


def test_views(target):
    logits, bias = torch.randn(2, 3, 40, device=target.device), torch.randn(24, device=target.device)
    check(logits.transpose(0, 1)[..., 1:13], 3, bias=bias[:12])
    check(logits[0, :, :24:2], 3, bias=bias[::2])
    check(logits[0, 0], 3)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("groups", [{}, {"groups": 3, "top_groups": 2}], ids=["flat", "grouped"])
def test_ids_are_valid_whatever_the_values(target, scoring, groups):
    logits = torch.randn(6, 21, device=target.device)
    options = {"scoring": scoring, **groups}
    expected = [result[5] for result in dt.route(logits, 5, **options)]
    logits[0], logits[1, 20], logits[2], logits[3], logits[4, ::2] = math.nan, -math.nan, math.inf, -math.inf, -math.inf
    ids, weights = dt.route(logits, 5, **options)
    assert weights[:2].isnan().all() and weights[4].sum().item() == pytest.approx(1)
    assert torch.equal(ids[5], expected[0]) and torch.equal(weights[5], expected[1])
    for value in (math.nan, -math.inf):
        ids = torch.cat((ids, dt.route(logits[4:], 5, bias=torch.full_like(logits[0], value), **options)[0]))
    assert all(len(set(row) & set(range(21))) == 5 for row in ids.tolist())


def test_tiny_scores_still_sum_to_one_and_zeros_stay_zero(target):
    logits = torch.tensor([[-60.0, -61, -62], [-200, -200, -200]], device=target.device, requires_grad=True)
    weights = dt.route(logits, 2, scoring="sigmoid")[1]
    assert_close(weights.cpu(), torch.tensor([[1 / (1 + math.exp(-1)), 1 / (1 + math.e)], [0, 0]]))
    assert torch.autograd.grad(weights[:, 0].sum(), logits)[0].isfinite().all()


def test_no_tokens(target):
    ids, weights = dt.route(torch.empty(0, 8, device=target.device), 2, groups=2, top_groups=1)
    assert ids.shape == weights.shape == (0, 2)


def test_the_bias_gets_no_gradient():
    logits, bias = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    dt.route(logits, 2, bias=bias)[1][:, 0].sum().backward()
    assert bias.grad is None and logits.grad.any()


def test_autocast_leaves_the_logits_alone(device):
    logits = torch.tensor([256, 256.25, 256.5, 256], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        ids, weights = torch.ops.dnnl_torch.route(logits, 2)
    assert ids.tolist() == [2, 1] and weights.dtype is torch.float32


X = torch.ones(2, 8)
REFUSED = {
    r"logits has shape \[\]": lambda: dt.route(X[0, 0], 1),
    "logits has type s64": lambda: dt.route(X.long(), 1),
    "top_k is 0; expected an integer, 1 or more": lambda: dt.route(X, 0),
    "top_k is 2.0": lambda: dt.route(X, 2.0),
    "top_k is 9; expected at most the number of experts, 8": lambda: dt.route(X, 9),
    "top_k is 3; expected at most the 2 experts": lambda: dt.route(X, 3, groups=4, top_groups=1),
    "groups is 3; expected a divisor": lambda: dt.route(X, 2, groups=3),
    "top_groups is 2; expected at most groups, 1": lambda: dt.route(X, 2, top_groups=2),
    "scoring is 'max'; expected one of softmax, sigmoid": lambda: dt.route(X, 2, scoring="max"),
    "normalize is 'no'": lambda: dt.route(X, 2, normalize="no"),
    r"bias has shape \[2, 8\]": lambda: dt.route(X, 2, bias=X),
    "scale is inf": lambda: dt.route(X, 2, scale=math.inf),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(dt.InvalidArguments, match=message):
        REFUSED[message]()
