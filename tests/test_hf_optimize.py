"""hf.optimize: norms, rotary embedding and routers run on our operators, and only while they are unchanged."""

import collections
import copy
import gc
import importlib
import inspect
import logging
import pickle
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dnnl_torch as dt
from tests.tiny_models import VOCABULARY, families, some_tokens, tiny_config, tiny_pair, transformers

# isort: split
from dnnl_torch import hf
from dnnl_torch.hf import shortcuts

# Calls of rms_norm, rotate and route in a pass through the tiny model.
FUSED = {
    "qwen3_moe": (9, 2, 2),
    "mixtral": (5, 2, 2),
    "granitemoe": (5, 2, 2),
    "gpt_oss": (5, 2, 2),
    "glm4_moe": (5, 2, 1),
    "deepseek_v3": (9, 2, 1),
}

# A cache needs at least one layer of ordinary attention.
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
FOR_GENERATING = {
    **dict.fromkeys(("bailing_hybrid", "granitemoehybrid", "kimi_linear", "qwen3_5_moe", "qwen3_next"), HYBRID),
    **dict.fromkeys(("qwen4_exp", "qwen4_moe"), HYBRID | {f"indexer_{name}": size for name, size in INDEXER.items()}),
    **{family: {"unpadded_vocab_size": VOCABULARY} for family in ("inkling2", "inkling2_loop")},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
}


def pair(family="qwen3_moe", device="cpu", **settings):
    """An optimized model and a stock one. Norms and routers start as ones or zeros, which would hide mistakes."""
    _, stock = tiny_pair(family, **settings)
    for module in stock.modules():
        if any(finding.kernel in ("rms_norm", "route") for finding in shortcuts.inspect(module)):
            for tensor in (*module.parameters(), *module.buffers()):
                if tensor.is_floating_point():
                    tensor.data += 0.1 * torch.randn_like(tensor)
    return hf.optimize(copy.deepcopy(stock).to(device)), stock.to(device)


def fused_calls(function, *arguments):
    counts = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            if operator.namespace != "aten":
                counts[operator.overloadpacket.__name__.lstrip("_")] += 1
            return operator(*args, **kwargs or {})

    with Counting(), torch.no_grad():
        function(*arguments)
    return counts["rms_norm"], counts["rotate"], counts["route"]


def assert_same(ours, stock, **options):
    """Results and gradients."""
    tokens, found = some_tokens(stock.device), []
    for model in ours, stock:
        torch.manual_seed(1)
        output = model(tokens, use_cache=False, **options)
        result = output.logits if "logits" in output else output.last_hidden_state
        loss = (result * torch.randn_like(result)).sum() + 100 * output.get("aux_loss", 0)
        model.zero_grad()
        loss.backward()
        gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        found.append({"result": result, "loss": loss, **gradients})
    assert found[0].keys() == found[1].keys()
    for name, expected in found[1].items():
        assert (found[0][name] - expected).norm() <= 1e-3 * expected.norm() + 1e-3, name


def assert_same_tokens(ours, stock):
    tokens = some_tokens(stock.device)
    actual, expected = (model.generate(tokens, max_new_tokens=6, do_sample=False) for model in (ours, stock))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("family", FUSED)
def test_known_parts_are_fused_and_equal_stock(family, device):
    ours, stock = pair(family, device)
    assert fused_calls(ours, some_tokens(device)) == FUSED[family]
    assert fused_calls(stock, some_tokens(device)) == (0, 0, 0)
    assert list(ours.state_dict()) == list(stock.state_dict()) and repr(ours) == repr(stock)
    assert_same(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize("family", families())
def test_every_family_equals_stock(family, device):
    ours, stock = pair(family, device, **FOR_GENERATING.get(family, {}))
    assert_same(ours, stock)
    if stock.can_generate():
        assert_same_tokens(ours, stock)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("laguna", {"moe_router_logit_softcapping": 1.5}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("deepseek_v3", {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}),
        ("deepseek_v2", {"n_group": 2, "topk_method": "group_limited_greedy"}),
    ],
)
def test_routers_options(family, settings):
    assert_same(*pair(family, **settings))


def test_auxiliary_loss_with_gradient_checkpointing():
    ours, stock = pair()
    for model in ours, stock:
        model.train().gradient_checkpointing_enable()
    assert_same(ours, stock, output_router_logits=True)
    assert fused_calls(ours, some_tokens()) == FUSED["qwen3_moe"]  # The hooks that record the logits stay behind.


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("autocast", [False, True])
def test_modules_give_the_same_types_in_bf16(family, autocast):
    seen = []
    for model in pair(family):
        dtypes = []
        for module in (model if autocast else model.bfloat16()).modules():
            if shortcuts.inspect(module):
                module.register_forward_hook(
                    lambda _, __, result, dtypes=dtypes: dtypes.extend(
                        each.dtype for each in result if each is not None
                    )
                )
        with torch.autocast("cpu", enabled=autocast), torch.no_grad():
            model(some_tokens())
        seen.append(dtypes)
    assert seen[0] == seen[1] != []


def _layer(model):
    return model.model.layers[0]


def _wrap_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


CHANGES = {
    "hook on a norm": lambda layer: layer.self_attn.q_norm.register_forward_hook(lambda _, __, y: 2 * y),
    "hook on a projection": lambda layer: layer.self_attn.k_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "hook on a router": lambda layer: layer.mlp.gate.register_forward_hook(lambda _, __, y: (y[0], 2 * y[1], y[2])),
    "new weight": lambda layer: setattr(layer.input_layernorm, "weight", nn.Parameter(torch.linspace(0, 2, 32))),
    "weight to broadcast": lambda layer: setattr(layer.input_layernorm, "weight", nn.Parameter(torch.ones(1, 1))),
    "new epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    "new top_k": lambda layer: setattr(layer.mlp.gate, "top_k", 3),
    "new child": lambda layer: setattr(layer.self_attn, "k_norm", nn.Tanh()),
    "wrapped forward": lambda layer: _wrap_forward(layer.input_layernorm),
    "parametrization": lambda layer: nn.utils.parametrize.register_parametrization(layer.mlp.gate, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("first", [False, True], ids=["after", "before"])
def test_a_change_to_a_module_is_honoured(change, first):
    ours, stock = pair()
    ours(some_tokens())
    if first:
        ours = copy.deepcopy(stock)
    for model in ours, stock:
        CHANGES[change](_layer(model))
    assert_same(hf.optimize(ours) if first else ours, stock)


def _reversed(x):
    return x.flip(-1)


def _halved(self, hidden_states):
    return hidden_states / 2


@pytest.mark.parametrize(
    ("name", "value", "calls"),
    [
        ("rotate_half", _reversed, (9, 0, 2)),
        ("apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k), (9, 0, 2)),
        ("Qwen3MoeRMSNorm.forward", _halved, (0, 2, 2)),
        ("Qwen3MoeRMSNorm.forward.__code__", _halved.__code__, (0, 2, 2)),
        ("Qwen3MoeAttention.forward", lambda self, hidden_states, **_: (hidden_states, None), (5, 0, 2)),
        ("eager_attention_forward", lambda module, q, *_, **__: (q.transpose(1, 2), None), (9, 2, 2)),
    ],
)
def test_a_patch_of_the_family_is_honoured(name, value, calls, monkeypatch):
    ours, stock = pair(attn_implementation="eager")
    ours(some_tokens())
    monkeypatch.setattr(f"{type(stock).__module__}.{name}", value)
    assert fused_calls(ours, some_tokens()) == calls
    tokens = some_tokens()
    torch.testing.assert_close(ours(tokens).logits, stock(tokens).logits, rtol=1e-4, atol=1e-4)
    monkeypatch.undo()
    assert fused_calls(ours, some_tokens()) == FUSED["qwen3_moe"]


def test_a_rotary_kernel_from_the_hub_is_honoured():
    pytest.importorskip("kernels")
    ours, _ = pair()
    assert fused_calls(ours, some_tokens()) == (9, 2, 2)
    for wrapper in _layer(ours).self_attn._kernel_funcs.values():
        wrapper.forward = types.MethodType(lambda self, q, k, cos, sin: (q, k), wrapper)  # As kernelize does.
    assert fused_calls(ours, some_tokens()) == (9, 1, 2)


def test_code_is_not_known_by_a_file_that_has_changed(tmp_path, monkeypatch):
    original = sys.modules[type(pair()[1]).__module__].Qwen3MoeRMSNorm
    source = "import torch\nfrom torch import nn\n" + inspect.getsource(original)
    source = "\n".join(line for line in source.splitlines() if not line.startswith("@"))
    monkeypatch.syspath_prepend(tmp_path)
    for name, imported, is_known in ("same_norm", source, True), ("other_norm", source.replace("(2)", "(4)"), False):
        (tmp_path / f"{name}.py").write_text(imported)
        importlib.invalidate_caches()
        norm = importlib.import_module(name).Qwen3MoeRMSNorm(8)
        (tmp_path / f"{name}.py").write_text(source)
        assert shortcuts.can_install(norm) == is_known


@pytest.mark.parametrize("again", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), hf.optimize])
def test_a_copy_or_a_second_call_gives_the_same_model(again):
    ours, stock = pair()
    ours(some_tokens())
    ours = again(ours)
    assert fused_calls(ours, some_tokens()) == FUSED["qwen3_moe"]
    assert_same(ours, stock)
    assert_same_tokens(ours, stock)


def test_a_shallow_copy_uses_its_own_weights():
    norm, x = _layer(pair()[0]).input_layernorm, torch.randn(3, 32)
    expected, replica = 2 * norm(x), norm._replicate_for_data_parallel()
    replica.weight = 2 * norm.weight
    torch.testing.assert_close(replica(x), expected)


def test_modules_are_freed_without_the_garbage_collector():
    ours, _ = pair()
    ours(some_tokens())
    attention = weakref.ref(_layer(ours).self_attn)
    gc.disable()
    try:
        del _layer(ours).self_attn
        assert attention() is None
    finally:
        gc.enable()


def test_save_pretrained_writes_the_same_checkpoint(tmp_path):
    for name, model in zip("ab", pair(), strict=True):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "b").iterdir():
        assert (tmp_path / "a" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("first", [False, True], ids=["after", "before"])
def test_peft(first):
    peft = pytest.importorskip("peft")
    ours, stock = pair()
    models = []
    for model in copy.deepcopy(stock) if first else ours, stock:
        torch.manual_seed(2)
        models.append(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)))
    if first:
        assert hf.optimize(models[0]) is models[0]
    assert fused_calls(models[0], some_tokens()) == FUSED["qwen3_moe"]
    assert_same(*models)


@pytest.mark.parametrize("first", [False, True], ids=["after", "before"])
def test_offloading(first):
    accelerate = pytest.importorskip("accelerate")
    ours, stock = pair()
    ours = accelerate.cpu_offload(copy.deepcopy(stock) if first else ours, torch.device("cpu"))
    assert_same_tokens(hf.optimize(ours) if first else ours, stock)


def test_quantizing_before_or_after():
    ours, stock = pair()
    tokens = some_tokens()
    after, before = hf.quantize(ours, "int8"), hf.optimize(hf.quantize(stock, "int8"))
    assert torch.equal(after(tokens).logits, before(tokens).logits)


def test_compiles_as_one_graph():
    ours, stock = pair()
    tokens = some_tokens()
    with torch.no_grad():
        compiled = torch.compile(ours, fullgraph=True, backend="eager")(tokens, use_cache=False)
        torch.testing.assert_close(compiled.logits, stock(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_model_without_experts():
    stock = transformers.AutoModelForCausalLM.from_config(tiny_config("llama")).eval()
    ours = hf.optimize(copy.deepcopy(stock))
    assert fused_calls(ours, some_tokens()) == (5, 2, 0)
    assert_same(ours, stock)


@pytest.mark.parametrize("given", [nn.Linear(2, 2), "Qwen/Qwen3-30B-A3B", None])
def test_refuses_what_is_no_transformers_model(given):
    with pytest.raises(dt.InvalidArguments, match=f"model is a {type(given).__name__}; expected a transformers model"):
        hf.optimize(given)


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    _, model = pair()
    classes, install = [type(module) for module in model.modules()], shortcuts.install

    def fail_at_the_last(module):
        if module is model.model.norm:
            raise KeyboardInterrupt
        install(module)

    monkeypatch.setattr(shortcuts, "install", fail_at_the_last)
    with pytest.raises(KeyboardInterrupt):
        hf.optimize(model)
    assert [type(module) for module in model.modules()] == classes
    assert model.config._experts_implementation == "eager"


def test_explain_and_the_log_say_what_is_fused_and_left(caplog):
    _, model = pair(attn_implementation="eager")
    _wrap_forward(model.model.norm)
    explanation = dt.explain(hf.optimize, model)
    assert fused_calls(model, some_tokens()) == (0, 0, 0)
    assert set(explanation.kernels) == {
        ("Qwen3MoeExperts", "moe", "(2)"),
        ("Qwen3MoeRMSNorm", "rms_norm", "(8)"),
        ("Qwen3MoeAttention", "rotate", "(2)"),
        ("Qwen3MoeTopKRouter", "route", "(2)"),
    }
    assert explanation.declined == {
        "Qwen3MoeAttention": ["prompts: its attention is 'eager', which also gives the weights (2)"],
        "Qwen3MoeRMSNorm": ["its forward was replaced, as offloading does (1)"],
    }
    with caplog.at_level(logging.INFO, "dnnl_torch.hf"):
        hf.optimize(model)
    assert repr(explanation) in caplog.text
