"""Whole transformers models on experts_implementation="dnnl", against their eager experts."""

import pytest
import torch

import dnnl_torch as dt
from tests.targets import DEVICES
from tests.tiny_models import experts_of, families, some_tokens, tiny_pair, transformers

DISTINCT = {
    "mixtral": "SwiGLU",
    "gemma4": "GeGLU with the tanh form",
    "gpt_oss": "clamped, interleaved, transposed and biased",
    "openai_privacy_filter": "the same in halves",
    "minimax_m3_vl": "the same, neither transposed nor biased",
    "deepseek_v4": "clamped SwiGLU",
    "nemotron_h": "no gate",
}
UNFUSED = ("inkling2", "inkling2_loop", "step3p7")  # Newer than transformers 5.17, with gates that `moe` lacks.


@pytest.fixture
def fused_only(monkeypatch):
    monkeypatch.delattr("dnnl_torch.hf.experts._unfused")


def assert_near(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item() + 1e-6)


def logits_and_gradients(model, tokens, call=None):
    logits = (model if call is None else call)(tokens, use_cache=False)[0]
    model.zero_grad()
    logits.float().sin().mean().backward()
    return {"logits": logits, **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def assert_same_training(ours, eager, device, call=None):
    tokens = some_tokens(device)
    actual, expected = logits_and_gradients(ours, tokens, call), logits_and_gradients(eager, tokens)
    assert actual.keys() == expected.keys() and any("experts" in name for name in expected)
    for name in expected:
        assert_near(actual[name], expected[name])


def on_each_device(names, quick_on_gpu):
    """A GPU compiles kernels for each gate, so most are slow there."""
    return [
        pytest.param(device, name, marks=[] if device == "cpu" or name in quick_on_gpu else [pytest.mark.slow])
        for device in DEVICES
        for name in names
    ]


@pytest.mark.parametrize(("device", "family"), on_each_device(DISTINCT, ("mixtral", "gpt_oss")))
def test_each_kind_of_expert_is_fused_and_matches_eager(family, device, fused_only):
    assert_same_training(*tiny_pair(family, device), device)


@pytest.mark.slow
@pytest.mark.parametrize("family", families())
def test_every_family_is_fused_and_matches_eager(family, request):
    if family not in UNFUSED:
        request.getfixturevalue("fused_only")
    assert_same_training(*tiny_pair(family), "cpu")


@pytest.mark.parametrize("activation", ["laplace", "prelu"])
def test_a_model_with_an_unknown_gate_matches_eager(activation, device):
    assert_same_training(*tiny_pair("mixtral", device, hidden_act=activation), device)


def test_from_pretrained_takes_the_name(tmp_path, fused_only):
    _, eager = tiny_pair("mixtral")
    eager.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="dnnl")
    tokens = some_tokens()
    assert_near(loaded(tokens).logits, eager(tokens).logits)
    assert dt.explain(loaded, tokens).impl


@pytest.mark.parametrize(("device", "family"), on_each_device(("mixtral", "gpt_oss"), ("mixtral",)))
def test_peft_lora_trains_the_experts(family, device, fused_only):
    peft = pytest.importorskip("peft")
    models = []
    for model in tiny_pair(family, device):
        torch.manual_seed(1)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
    for _ in range(2):  # PEFT hands over new weights at every step.
        assert_same_training(*models, device)
        for model in models:
            torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device, fused_only):
    ours, eager = tiny_pair("mixtral", device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(ours.train(), eager, device)


@pytest.mark.parametrize(("device", "activation"), on_each_device(("silu", "laplace"), ("silu",)))
def test_autocast(activation, device):
    # With every expert chosen, rounding cannot change the routing.
    ours, eager = tiny_pair("mixtral", device, hidden_act=activation, num_experts_per_tok=4, initializer_range=0.1)
    tokens = some_tokens(device)
    actual = logits_and_gradients(ours, tokens, torch.autocast(device, torch.bfloat16)(ours.forward))
    assert actual["logits"].dtype == torch.bfloat16
    for name, expected in logits_and_gradients(eager, tokens).items():
        assert name == "logits" or actual[name].dtype == torch.float32
        assert (actual[name] - expected).norm() < 0.1 * expected.norm(), name


def test_generate_with_a_static_cache(device, fused_only):
    ours, eager = tiny_pair("mixtral", device)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "disable_compile": True}
    tokens = some_tokens(device)
    assert torch.equal(
        ours.generate(tokens, cache_implementation="static", **options), eager.generate(tokens, **options)
    )


@pytest.mark.slow
def test_generate_with_a_compiled_step(device, fused_only):
    ours, eager = tiny_pair("mixtral", device)
    compiling = transformers.CompileConfig(fullgraph=True)  # On a GPU, the step becomes a CUDA graph.
    compiling._compile_all_devices = True
    options, tokens = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}, some_tokens(device)
    actual = ours.generate(tokens, cache_implementation="static", compile_config=compiling, **options)
    assert hasattr(ours, "_compiled_call") and torch.equal(actual, eager.generate(tokens, **options))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_with_no_call_before(backend, device, fused_only):
    ours, eager = tiny_pair("gpt_oss", device)
    for model in (ours, eager):
        experts_of(model)[1].limit = 1.5  # Each layer has a gate of its own.
    torch.compiler.reset()
    assert_same_training(ours, eager, device, torch.compile(ours, fullgraph=True, backend=backend))


@pytest.mark.slow
@pytest.mark.granite
def test_granite_gives_the_same_greedy_tokens_as_the_default():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The three largest oceans are", return_tensors="pt")
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
    expected = model.generate(**inputs, **options)
    model.set_experts_implementation("dnnl")
    assert not dt.explain(model, **inputs).impl.startswith("ref")
    assert torch.equal(model.generate(**inputs, **options), expected)
