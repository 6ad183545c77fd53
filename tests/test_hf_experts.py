"""One transformers experts module: which gates are recognised, and what happens to the rest."""

import copy
import functools
import gc
import io
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import dnnl_torch as dt
from tests.tiny_models import tiny_config, transformers  # Skips this file where transformers is missing.

# isort: split
import dnnl_torch.hf
from dnnl_torch.hf import gates
from dnnl_torch.hf.gates import recognise

G, H, WIDTH, K = 4, 32, 32, 2


def module(gate=None, activation="silu", **layout):
    """Experts as transformers' decorator leaves them. `activation` is a name of transformers', or makes an act_fn."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit = G, 3.0
            self.act_fn = transformers.activations.ACT2FN[activation] if isinstance(activation, str) else activation()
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


def assert_same_with_gradients(experts, arguments):
    leaves = [parameter for parameter in experts.parameters() if parameter.ndim == 3]
    results = experts(*arguments), by_transformers(experts, *arguments)
    actual, expected = ((y, *torch.autograd.grad(y.sum(), leaves)) for y in results)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class SiluWithHalfItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return functional.silu(x)

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class DoubledWhenCalled(nn.SiLU):
    def __call__(self, x):
        return 2 * super().__call__(x)


def partly_without_gradient(_, gate, up):
    with torch.no_grad():
        gate = functional.silu(gate)
    return gate * up


def with_a_fallback(_, gate, up):
    try:
        return gate.sin() * up
    except Exception:
        return functional.silu(gate) * up


def by_dtype(_, gate, up):
    return (functional.relu(gate) if gate.dtype is torch.float32 else functional.silu(gate)) * up


def clamped(self, gate, up):
    return functional.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


RECOGNISED = {
    "silu": ({}, dt.Activation("swish", 1.0)),
    "gelu": ({"activation": "gelu"}, dt.Activation("gelu_erf")),
    "gelu_python": ({"activation": "gelu_python"}, dt.Activation("gelu_erf")),
    **{
        name: ({"activation": name}, dt.Activation("gelu_tanh"))
        for name in ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
    },
    **{name: ({"activation": name}, dt.Activation(name)) for name in ("hardswish", "linear", "tanh")},
    "a function": ({"activation": lambda: functional.silu}, dt.Activation("swish", 1.0)),
    "in another order": ({"gate": lambda _, g, u: g.sigmoid() * u * g}, dt.Activation("swish", 1.0)),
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
    "a threshold near zero": {"activation": lambda: nn.Threshold(0.1, 0.0)},
    "hardshrink": {"activation": lambda: nn.Hardshrink(0.15)},
    "clamped, with relu's values but not its slope at zero": {"gate": lambda _, g, u: g.clamp(min=0) * u},
    "rounded by a large number": {"gate": lambda _, g, u: functional.silu(g) * (u + 2.0**23 - 2.0**23)},
    "rounded by a cast": {"gate": lambda _, g, u: functional.silu(g.to(torch.bfloat16).to(g.dtype)) * u},
    "straight through": {"activation": lambda: lambda x: functional.silu(x) + (x.relu() - functional.silu(x)).detach()},
    "its own derivative": {"activation": lambda: SiluWithHalfItsGradient.apply},
    "no derivative": {"gate": partly_without_gradient},
    "its own __call__": {"activation": DoubledWhenCalled},
    "catches exceptions": {"gate": with_a_fallback},
    "depends on the type": {"gate": by_dtype},
    "depends on the rows": {"gate": lambda _, g, u: (g.relu() if g.shape[0] > 4 else g.tanh()) * u},
    "halves said to be interleaved": {"is_concatenated": False},
}


@pytest.mark.parametrize("case", [*RECOGNISED, *UNKNOWN])
def test_gate(case):
    settings, activation = RECOGNISED.get(case) or (UNKNOWN[case], None)
    experts, arguments = module(**settings), inputs()
    assert recognise(experts, WIDTH) == activation
    assert_same_with_gradients(experts, arguments)


@pytest.mark.parametrize("case", ["clamped", "gelu_python", "its own derivative", "trained slope"])
def test_an_unchanged_gate_is_traced_once(case, monkeypatch):
    experts = module(**(RECOGNISED[case][0] if case in RECOGNISED else UNKNOWN[case]))
    first = recognise(experts, WIDTH)
    monkeypatch.delattr(gates, "trace")
    assert recognise(experts, WIDTH) == first


SCALE = 1.0


def scaled(self, gate, up):
    gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
    return self.act_fn(gate) * (up * SCALE if self.training else up + 1)


def relu_gate(self, x):
    return x[:, :WIDTH].relu() * x[:, WIDTH:]


# Each takes the module and `patch`, which is monkeypatch.setattr. True marks those that leave a gate which `moe` has.
CHANGES = {
    "an attribute": (lambda m, patch: patch(m, "limit", 0.75), True),
    "an attribute of act_fn": (lambda m, patch: patch(m.act_fn, "negative_slope", 0.5), True),
    "the mode": (lambda m, patch: patch(m, "training", False), True),
    "act_fn": (lambda m, patch: patch(m, "act_fn", nn.GELU()), True),
    "act_fn's forward": (lambda m, patch: patch(m.act_fn, "forward", torch.tanh), True),
    "act_fn's class": (lambda m, patch: patch(m.act_fn, "__class__", nn.Tanh), True),
    "a method of act_fn's class": (lambda m, patch: patch(nn.LeakyReLU, "forward", lambda _, x: x.sin()), False),
    "the gate of the instance": (lambda m, patch: patch(m, "_apply_gate", functools.partial(relu_gate, m)), True),
    "the gate of the class": (lambda m, patch: patch(type(m), "_apply_gate", relu_gate), True),
    "the code of a function": (lambda m, patch: patch(scaled, "__code__", clamped.__code__), True),
    "a global variable": (lambda m, patch: patch(f"{__name__}.SCALE", 2.0), False),
    "a function of PyTorch's": (lambda m, patch: patch(functional, "leaky_relu", lambda x, *_: x.sin()), False),
    "a number for a tensor": (lambda m, patch: patch(m, "limit", torch.tensor(0.5)), False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_seen(change, monkeypatch):
    experts, arguments, (make, stays_fused) = module(scaled, "leaky_relu"), inputs(), CHANGES[change]
    before = experts(*arguments)
    assert recognise(experts, WIDTH) == dt.Activation("relu", 0.01, limit=3.0)
    make(experts, monkeypatch.setattr)
    assert (recognise(experts, WIDTH) is not None) == stays_fused
    assert not torch.allclose(experts(*arguments), before)
    assert_same_with_gradients(experts, arguments)


HOOKS = {
    "forward_pre_hook": lambda _, given: (2 * given[0],),
    "forward_hook": lambda _, given, result: 2 * result,
    "full_backward_pre_hook": lambda _, grads: (2 * grads[0],),
    "full_backward_hook": lambda _, grads, given: (2 * grads[0],),
}


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_runs_until_it_is_removed(kind, is_global, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # Removing a hook leaves it set.
    experts, arguments = module(), inputs()
    arguments[0].requires_grad_()
    assert recognise(experts, WIDTH)
    owner, name = (nn.modules.module, f"module_{kind}") if is_global else (experts.act_fn, kind)
    with getattr(owner, f"register_{name}")(lambda m, *rest: HOOKS[kind](m, *rest) if m is experts.act_fn else None):
        assert recognise(experts, WIDTH) is None
        assert_same_with_gradients(experts, arguments)
    assert recognise(experts, WIDTH)


def test_a_gate_with_effects_runs_once_for_each_call():
    calls = []
    experts = module(lambda *given: calls.append(len(given[1])) or clamped(*given))
    for tokens in (3, 5):
        experts(*inputs(tokens))
    assert calls == [3 * K, 5 * K]


def test_a_fault_in_a_gate_is_raised():
    experts = module(clamped)
    experts.limit = "7"
    with pytest.raises(TypeError):
        experts(*inputs())


def test_what_is_remembered_stays_out_of_copies_and_keeps_no_module_alive():
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    experts = MixtralExperts(tiny_config("mixtral", hidden_act="leaky_relu"))
    assert recognise(experts, WIDTH).alpha == 0.01
    torch.save(experts, file := io.BytesIO())
    assert b"dnnl_torch" not in file.getvalue()
    duplicate = copy.deepcopy(experts)
    duplicate.act_fn.negative_slope = 0.5
    assert recognise(duplicate, WIDTH).alpha == 0.5 and recognise(experts, WIDTH).alpha == 0.01
    reference = weakref.ref(experts)
    gc.disable()
    try:
        del experts
        assert reference() is None
    finally:
        gc.enable()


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


@pytest.mark.parametrize("change", ["an attribute of act_fn", "act_fn", "a global variable"])
def test_compiled_code_follows_other_changes(change, monkeypatch):
    gate = scaled if change == "a global variable" else None
    experts, arguments = module(gate, "leaky_relu").requires_grad_(False), inputs()
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="eager")
    compiled(*arguments)
    CHANGES[change][0](experts, monkeypatch.setattr)
    torch.testing.assert_close(compiled(*arguments), by_transformers(experts, *arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "value"), [("limit", 0.5), ("act_fn", nn.Tanh())], ids=["limit", "act_fn"])
def test_compiled_code_may_change_the_gate_itself(name, value):
    experts, arguments = module(lambda m, g, u: m.act_fn(g.clamp(max=m.limit)) * u.clamp(-m.limit, m.limit)), inputs()

    def change_and_call():
        setattr(experts, name, value)
        return experts(*arguments)

    torch.compiler.reset()
    actual = torch.compile(change_and_call, fullgraph=True, backend="eager")()
    torch.testing.assert_close(actual, by_transformers(experts, *arguments), rtol=1e-4, atol=1e-4)


def test_layers_that_are_alike_share_a_fused_graph():
    first, arguments, graphs = module(clamped).requires_grad_(False), inputs(), []
    torch.compiler.reset()
    call = torch.compile(lambda m: m(*arguments), fullgraph=True, backend=lambda g, _: graphs.append(g) or g.forward)
    for experts in (first, copy.deepcopy(first)):
        torch.testing.assert_close(call(experts), first(*arguments))
    assert len(graphs) == 1 and "dnnl_torch.moe" in graphs[0].code
