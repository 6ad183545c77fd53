"""Nothing that is done to an optimized model is ignored, and what we keep for it is bounded and goes with it."""

# ruff: noqa: F811 (pytest finds the imported fixture by its name)

import functools
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.decoding import (
    CACHE,
    assert_close,
    assert_generates_alike,
    cache_of,
    count_steps,
    counts,  # noqa: F401
    generate,
    graphs,
    hf,
    optimized_pair,
    prompt,
    slots,
)

from dnnl_torch.hf import decode  # isort: skip
from dnnl_torch.hf.decode.decoder import decoder_of  # isort: skip
from dnnl_torch.hf.decode.stock import Declined  # isort: skip

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def _output(model):
    return model.model.layers[1].self_attn.o_proj


def _replace_forward(model):
    module = _output(model)
    module.forward = lambda x: -nn.Linear.forward(module, x)


def _replace_module(model):
    attention = model.model.layers[1].self_attn
    attention.o_proj = nn.Sequential(attention.o_proj, nn.Tanh()).eval()


CHANGES = {
    "hook": lambda model: _output(model).register_forward_hook(lambda module, args, output: -output),
    "pre-hook": lambda model: model.model.norm.register_forward_pre_hook(lambda module, args: -args[0]),
    "forward": _replace_forward,
    "class": lambda model: setattr(_output(model), "__class__", Doubled),
    "module": _replace_module,
    "weight": lambda model: setattr(_output(model), "weight", nn.Parameter(-_output(model).weight)),
    "data": lambda model: setattr(_output(model).weight, "data", -_output(model).weight),
    "values": lambda model: _output(model).weight.data.neg_(),
    "bias": lambda model: setattr(_output(model), "bias", nn.Parameter(_output(model).weight[:, 0] * 9)),
    "attribute": lambda model: vars(model.model.layers[1].self_attn).update(scaling=9.0),
    "setting": lambda model: setattr(model.model.layers[1].mlp.gate, "top_k", 1),
}


@pytest.mark.parametrize(("name", "change"), [*(("qwen3_moe", each) for each in CHANGES), ("deepseek_v2", "hook")])
def test_a_change_in_the_middle_of_a_generation(name, change, device, counts):
    assert_change_is_seen(name, change, device)
    assert counts.replays >= 2


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_taped_generation(change, monkeypatch):
    counts = count_steps(monkeypatch)
    assert_change_is_seen("qwen3_moe", change, "cpu")
    assert counts.steps >= 3


def assert_change_is_seen(name, change, device):
    inputs, (ours, stock) = prompt(device), optimized_pair(name, device)
    unchanged = generate(stock, inputs)

    def run(model):
        def meddle(tokens, scores):
            if tokens.shape[1] == 10:
                CHANGES[change](model)
            return scores

        return generate(model, inputs, logits_processor=[meddle]).logits

    actual, expected = run(ours), run(stock)
    assert_close(actual, expected)
    assert not torch.allclose(expected[4], unchanged.logits[4], atol=0.01)


@pytest.mark.parametrize("where", ["class", "function", "all modules"])
def test_a_patch_of_transformers_or_pytorch_is_run(where, device, counts, monkeypatch, request):
    ours, stock = optimized_pair("qwen3_moe", device)
    generate(ours, prompt(device))
    if where == "all modules":
        hook = nn.modules.module.register_module_forward_hook(lambda m, _, y: -y if type(m) is nn.Linear else y)
        request.addfinalizer(hook.remove)
    else:
        modeling = sys.modules[type(stock).__module__]
        owner, name = (modeling.Qwen3MoeRMSNorm, "forward") if where == "class" else (modeling, "rotate_half")
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *args: 0.5 * original(*args)))
    assert_generates_alike(ours, stock, prompt(device))
    assert counts.steps == 5


def test_a_removed_hook_and_recorded_outputs_leave_it_fast(device, counts):
    ours, stock = optimized_pair("qwen3_moe", device)
    seen = []
    with _output(ours).register_forward_hook(lambda *arguments: seen.append(1)):
        generate(ours, prompt(device))
        assert len(seen) == 6 and "model.layers.1.self_attn.o_proj has a hook" in decode.describe(ours)[0]
    actual, expected = assert_generates_alike(ours, stock, prompt(device), output_hidden_states=True)
    assert_close(actual.hidden_states, expected.hidden_states)
    assert counts.steps == 0
    assert_generates_alike(ours, stock, prompt(device))
    assert counts.steps == 5


def with_adapters(name, device, **options):
    peft, models = pytest.importorskip("peft"), []
    for model in optimized_pair(name, device):
        torch.manual_seed(0)
        config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **options)
        models.append(peft.get_peft_model(model, config).eval())
    return models


def test_an_adapter_runs_from_a_graph_that_follows_its_changes(device, counts):
    models = with_adapters("granitemoe", device, target_modules=["q_proj"], target_parameters=["experts.down_proj"])

    def rescale(model):
        for module in model.modules():
            if isinstance(getattr(module, "scaling", None), dict):
                module.scaling["default"] *= 2

    def retrain(model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.detach().neg_()

    def check():
        before = counts.replays
        assert_generates_alike(*models, prompt(device))
        assert counts.replays > before

    check()
    for change in (rescale, retrain, lambda model: model.merge_adapter(), lambda model: model.unmerge_adapter()):
        for model in models:
            change(model)
        check()
    with models[0].disable_adapter(), models[1].disable_adapter():
        check()
    check()
    models[0] = models[0].merge_and_unload()
    check()
    assert decode.describe(models[0])[0] == "decode step: fused"


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"target_modules": "all-linear"}, 5),
        ({"target_modules": ["lm_head"]}, 5),
        ({"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}, 5),
        ({"target_modules": ["q_proj"], "use_dora": True}, 0),
    ],
)
def test_only_plain_lora_is_captured(options, steps, device, counts):
    assert_generates_alike(*with_adapters("qwen3_moe", device, **options), prompt(device))
    assert counts.steps == steps


def test_a_one_token_call_has_gradients(device, counts):
    tokens = prompt(device)["input_ids"]

    def gradient(model):
        model(tokens[:, :1], **{CACHE: cache_of(model(tokens))}).logits.sum().backward()
        return _output(model).weight.grad

    assert_close(*map(gradient, optimized_pair("qwen3_moe", device)))


@pytest.mark.parametrize(("name", "steps"), [("qwen3_moe", 11), ("deepseek_v2", 0)])
def test_a_step_that_reads_values_on_the_host_is_not_captured(name, steps, device, counts):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    ours, stock = optimized_pair(name, device, rope_parameters=rope, max_position_embeddings=16)
    with torch.inference_mode():
        assert_generates_alike(ours, stock, prompt(device), 12)
    assert (counts.steps, counts.captures) == (steps, 0)


def test_threads_share_a_model_and_none_captures_meanwhile(device, counts, monkeypatch):
    monkeypatch.setattr(graphs, "_QUIET_SECONDS", 1e3)
    ours, stock = optimized_pair("qwen3_moe", device)
    prompts, barrier = [prompt(device) for _ in range(3)], threading.Barrier(3, timeout=60)
    generate(ours, prompts[0])

    def in_step(tokens, scores):
        barrier.wait()
        return scores

    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda inputs: generate(ours, inputs, logits_processor=[in_step]), prompts))
    assert_close([output.logits for output in outputs], [generate(stock, inputs).logits for inputs in prompts])
    assert counts.captures == 1


def test_idle_buffers_are_bounded(device, counts, monkeypatch):
    monkeypatch.setattr(slots, "IDLE_BYTES", limit := 400_000 if device.type == "cpu" else 128 << 20)
    ours, _ = optimized_pair("qwen3_moe", device)
    for batch in 1, 2, 3, 4:
        generate(ours, prompt(device, batch), 3)
        kept = decoder_of(ours).state.slots.all
        assert sum(slot.nbytes + slot.graph.nbytes for slot in kept) <= limit
    assert kept and counts.captures == 4


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v2"])
def test_everything_goes_with_the_model(name, device, counts, no_collector):
    ours, _ = optimized_pair(name, device)
    output = generate(ours, prompt(device))
    [slot] = decoder_of(ours).state.slots.all
    references = [weakref.ref(each) for each in (ours, slot, _output(ours).weight.untyped_storage())]
    del ours, slot
    assert [reference() for reference in references] == [None] * 3 and cache_of(output).get_seq_length() == 12


@pytest.mark.parametrize("has_graphs", [True, False])
def test_a_replaced_weight_is_freed_at_once(has_graphs, device, counts, no_collector, monkeypatch):
    monkeypatch.setattr(graphs, "has_graphs", lambda device: has_graphs)
    ours, _ = optimized_pair("qwen3_moe", device)
    generate(ours, prompt(device))
    storage = weakref.ref(_output(ours).weight.untyped_storage())
    ours.bfloat16()
    assert storage() is None and decoder_of(ours).state is None


@needs_gpu
def test_the_gpu_is_usable_after_a_failed_capture():
    x = torch.ones(8, device="cuda")
    with pytest.raises(Declined, match="capture failed"):
        graphs.capture(lambda: x * (x + 1).sum().item(), x.device)
    assert torch.multinomial(x, 8).sort().values.tolist() == list(range(8))
    graph = graphs.capture(lambda: x + 1, x.device)
    x.fill_(2)
    graph.replay()
    assert graph.result.tolist() == [3] * 8
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - (1 << 28)


def test_a_tape_lets_go_of_replaced_weights_at_the_next_call(no_collector):
    ours, _ = optimized_pair("qwen3_moe", "cpu")
    held = generate(ours, prompt("cpu"))
    storage = weakref.ref(ours.model.layers[0].mlp.experts.down_proj.untyped_storage())
    with torch.no_grad():
        hf.quantize(ours, "int8")(**prompt("cpu"))
    assert storage() is None and cache_of(held).get_seq_length() == 12
