"""One transformers experts module: which gates are recognised, and what happens to the rest."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import dnnl_torch as dt
from tests.tiny_models import transformers  # Skips this file where transformers is missing.

# isort: split
import dnnl_torch.hf
from dnnl_torch.hf.gates import recognise

G, H, WIDTH, K = 4, 32, 32, 2


def module(gate=None, activation="silu", **layout):
    """Experts as transformers' decorator leaves them."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit, self.act_fn = G, 3.0, transformers.activations.ACT2FN[activation]
            gated = layout.get("has_gate", True)
            for name, shape in {"gate_up" if gated else "up": (WIDTH * (1 + gated), H), "down": (H, WIDTH)}.items():
                setattr(self, f"{name}_proj", nn.Parameter(torch.randn(G, *shape) * 0.3))
                if layout.get("has_bias"):
                    setattr(self, f"{name}_proj_bias", nn.Parameter(torch.randn(G, shape[0])))

    if gate:
        Experts._apply_gate = lambda self, x: gate(self, *x.chunk(2, -1))
    experts_class = transformers.integrations.moe.use_experts_implementation(Experts, **layout)
    return experts_class(transformers.PreTrainedConfig(experts_implementation="dnnl"))


def inputs(tokens=16, device="cpu"):
    return torch.randn(tokens, H).to(device), torch.randint(G, (tokens, K)).to(device), torch.rand(tokens, K).to(device)


def by_transformers(experts, *arguments):
    return transformers.integrations.moe.batched_mm_experts_forward(experts, *arguments)


def clamped(self, gate, up):
    return functional.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


RECOGNISED = {
    "silu": ({}, dt.Activation("swish", 1.0)),
    "gelu": ({"activation": "gelu"}, dt.Activation("gelu_erf")),
    **{name: ({"activation": name}, dt.Activation("gelu_tanh")) for name in ("gelu_new", "gelu_fast")},
    "quick_gelu": ({"activation": "quick_gelu"}, dt.Activation("swish", 1.702)),
    "relu": ({"activation": "relu"}, dt.Activation("relu", 0.0)),
    "leaky_relu": ({"activation": "leaky_relu"}, dt.Activation("relu", 0.01)),
    "sigmoid": ({"activation": "sigmoid"}, dt.Activation("logistic")),
    "mish": ({"activation": "mish"}, dt.Activation("mish")),
    "clamped": ({"gate": clamped}, dt.Activation("swish", 1.0, limit=3.0)),
    "offset": ({"gate": lambda _, g, u: g.tanh() * (u - 0.25)}, dt.Activation("tanh", up_offset=-0.25)),
    "in float32": ({"gate": lambda _, g, u: (functional.gelu(g.float()) * u).to(g.dtype)}, dt.Activation("gelu_erf")),
    "ungated relu2": ({"activation": "relu2", "has_gate": False}, dt.Activation("relu2", gated=False)),
    "ungated, biased": ({"has_gate": False, "has_bias": True}, dt.Activation("swish", 1.0, gated=False)),
}

# Each is close to something that `moe` has.
UNKNOWN = {
    "relu6": {"activation": "relu6"},
    "gelu_10": {"activation": "gelu_10"},
    "gated relu2": {"activation": "relu2", "has_bias": True},
    "ungated laplace": {"activation": "laplace", "has_gate": False},
    "trained slope": {"activation": "prelu"},
    "halves swapped": {"gate": lambda _, g, u: functional.silu(u) * g},
    "clamp after silu": {"gate": lambda _, g, u: functional.silu(g).clamp(max=7) * u.clamp(-7, 7)},
    "only the gate clamped": {"gate": lambda _, g, u: functional.silu(g.clamp(max=1000)) * u},
    "only up clamped": {"gate": lambda _, g, u: functional.silu(g) * u.clamp(-100, 100)},
    "scaled": {"gate": lambda _, g, u: functional.silu(g) * u * 1.001},
    "columns mixed": {"gate": lambda _, g, u: functional.silu(g) * u.roll(1, -1)},
    "normalized": {"gate": lambda _, g, u: functional.rms_norm(functional.silu(g) * u, (WIDTH,))},
    "halves said to be interleaved": {"is_concatenated": False},
}


@pytest.mark.parametrize("case", [*RECOGNISED, *UNKNOWN])
def test_gate(case):
    settings, activation = RECOGNISED.get(case) or (UNKNOWN[case], None)
    experts, arguments = module(**settings), inputs()
    assert recognise(experts, WIDTH) == activation
    torch.testing.assert_close(experts(*arguments), by_transformers(experts, *arguments), rtol=1e-4, atol=1e-4)


def test_a_gate_is_probed_once_and_again_when_it_changes():
    calls = []
    experts, arguments = module(lambda *given: calls.append(1) or clamped(*given)), inputs()
    for _ in range(3):
        experts(*arguments)
    assert len(calls) == 1
    changes = {"limit": 0.75, "_apply_gate": lambda x: experts.act_fn(x[:, :WIDTH]) * x[:, WIDTH:], "act_fn": nn.GELU()}
    for name, value in changes.items():
        setattr(experts, name, value)
        torch.testing.assert_close(experts(*arguments), by_transformers(experts, *arguments), rtol=1e-4, atol=1e-4)


def test_an_option_of_a_later_transformers_is_refused_where_it_is_set(monkeypatch):
    assert dnnl_torch.hf.experts._NEWER_OPTIONS == []
    monkeypatch.setattr(dnnl_torch.hf.experts, "_NEWER_OPTIONS", [("has_spin", False)])
    experts, arguments = module(), inputs()
    experts.has_spin = False
    experts(*arguments)
    experts.has_spin = True
    with pytest.raises(dt.Unimplemented, match="Experts has has_spin=True"):
        experts(*arguments)


def test_changed_weights_are_seen():
    experts, arguments = module(), inputs()
    before = experts(*arguments)
    experts.down_proj.data *= 2
    torch.testing.assert_close(experts(*arguments), 2 * before)


@pytest.mark.parametrize("activation", ["silu", "laplace"])
class TestFusedAndNot:
    def test_slots_with_no_expert_add_nothing(self, activation, device):
        experts = module(activation=activation, has_bias=True).to(device)
        hidden, ids, weights = inputs(device=device)
        ids[0], ids[1, 0], ids[2, 1] = G, -1, G
        used = (ids >= 0) & (ids < G)
        leaves = hidden.requires_grad_(), weights.requires_grad_(), *experts.parameters()
        actual = experts(hidden, ids, weights + torch.where(used, 0, math.nan))
        expected = by_transformers(experts, hidden, ids.where(used, 0), weights * used)
        actual, expected = ((y, *torch.autograd.grad(y.sum(), leaves)) for y in (actual, expected))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

    def test_a_norm_after_each_expert(self, activation):
        experts, (hidden, ids, weights) = module(activation=activation), inputs()
        rows = torch.stack([by_transformers(experts, hidden, slot, torch.ones(16, 1)) for slot in ids.split(1, 1)], 1)
        experts.post_expert_norm = nn.Embedding(G, H)
        experts._apply_post_expert_norm = norm = lambda x, e: functional.rms_norm(x, (H,)) * experts.post_expert_norm(e)
        experts.has_post_expert_norm, used = True, torch.rand(16, K) < 0.8
        expected = (norm(rows, ids) * (weights * used)[..., None]).sum(1)
        actual = experts(hidden, ids.where(used, G), weights)
        actual, expected = ((y, *torch.autograd.grad(y.sum(), list(experts.parameters()))) for y in (actual, expected))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        assert (recognise(experts, WIDTH) is None) == (activation == "laplace")

    def test_a_bad_id_is_named(self, activation):
        hidden, ids, weights = inputs()
        ids[3, 1] = G + 1
        with pytest.raises(dt.InvalidArguments, match=f"{G + 1} at flat position 7"):
            module(activation=activation)(hidden, ids, weights)

    def test_no_tokens(self, activation):
        assert module(activation=activation)(*inputs(0)).shape == (0, H)

    @pytest.mark.parametrize("hidden_type", [torch.bfloat16, torch.float32])
    def test_the_result_has_the_type_of_hidden(self, activation, hidden_type):
        experts, (hidden, ids, weights) = module(activation=activation), inputs()
        expected = by_transformers(experts, hidden, ids, weights)
        actual = experts.bfloat16()(hidden.to(hidden_type), ids, weights)
        assert actual.dtype == hidden_type and (actual - expected).norm() < 0.02 * expected.norm()

    def test_packed_weights(self, activation):
        experts, arguments = module(activation=activation).requires_grad_(False), inputs()
        rounded = copy.deepcopy(experts)
        for name, weights in rounded.named_parameters():
            packed = dt.quantize(weights.mT, "int4").mT
            setattr(experts, name, nn.Parameter(packed, requires_grad=False))
            weights.copy_(dt.reorder(packed, out_dtype=torch.float32))
        torch.testing.assert_close(experts(*arguments), by_transformers(rounded, *arguments), rtol=1e-4, atol=1e-4)

    def test_compile_with_changing_token_counts(self, activation):
        experts = module(activation=activation)
        torch.compiler.reset()
        compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
        with torch.no_grad():
            for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
                arguments = inputs(tokens)
                with torch.compiler.set_stance(stance):
                    actual = compiled(*arguments)
                torch.testing.assert_close(actual, by_transformers(experts, *arguments), rtol=1e-4, atol=1e-4)

    def test_export(self, activation):
        experts, arguments = module(activation=activation), inputs()
        program = torch.export.export(experts, arguments, strict=False)
        assert ("dnnl_torch.moe" in str(program.graph)) == (activation == "silu")
        torch.testing.assert_close(program.module()(*arguments), experts(*arguments))


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled_code_follows_a_changed_limit(dynamic):
    experts, arguments = module(clamped).requires_grad_(False), inputs()
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for experts.limit in (3.0, 1.0, 2.0):
        torch.testing.assert_close(compiled(*arguments), by_transformers(experts, *arguments), rtol=1e-4, atol=1e-4)
