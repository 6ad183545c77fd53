"""An optimized model generates what the stock one does, on the fused step or on its own step as a graph."""

# ruff: noqa: F811 (pytest finds the imported fixture by its name)

import copy
import pickle

import pytest
import torch

from dnnl_torch.runtime.operator import Operator
from tests.decoding import (
    CACHE,
    SETTINGS,
    Counts,
    assert_close,
    assert_generates_alike,
    cache_of,
    count_steps,
    counts,  # noqa: F401
    generate,
    hf,
    optimized_pair,
    prompt,
    slots,
    tensors_of,
)
from tests.tiny_models import families, tiny_config, transformers

from dnnl_torch.hf import decode  # isort: skip

FUSED_AND_OWN = ["qwen3_moe", "deepseek_v2"]
WINDOWS = {
    "mixtral": {"sliding_window": 4},
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 9},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "gpt_oss": {},
    "minimax_m2": {},
    "dots1": {"sliding_window": 4, "max_window_layers": 1},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_fused_step_without_a_graph(name, monkeypatch):
    counts, (ours, stock) = count_steps(monkeypatch), optimized_pair(name, "cpu")
    actual, expected = assert_generates_alike(ours, stock, prompt("cpu", padded=True))
    assert counts.steps == 5 and decode.describe(ours)[0] == "decode step: fused"
    assert type(cache_of(actual)) is transformers.DynamicCache
    assert_close(tensors_of(cache_of(actual)), tensors_of(cache_of(expected)))


def test_a_tape_dispatches_nothing_again(monkeypatch):
    ours, _ = optimized_pair("qwen3_moe", "cpu")
    inputs, calls, call = prompt("cpu"), [], Operator.__call__
    monkeypatch.setattr(Operator, "__call__", lambda self, *args: calls.append(self) or call(self, *args))
    totals = []
    for count in 2, 2, 9:
        calls.clear()
        generate(ours, inputs, count)
        totals.append(len(calls))
    assert totals[1] == totals[2] > 0


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}], ids=str)
@pytest.mark.parametrize("settings", [{}, {"hidden_act": "laplace"}], ids=["known gate", "unfused gate"])
def test_a_tape_outlives_reordered_and_outgrown_buffers(settings, options, monkeypatch):
    monkeypatch.setattr(slots, "_GRAIN", 4)
    ours, stock = optimized_pair("qwen2_moe", "cpu", **settings)
    assert_generates_alike(ours, stock, prompt("cpu", padded=True), 12, **options)


@pytest.mark.parametrize("name", [*SETTINGS, "deepseek_v2"])
def test_the_step_is_captured_once_for_many_prompts(name, device, counts):
    ours, stock = optimized_pair(name, device)
    for length, padded in (7, True), (12, False):
        assert_generates_alike(ours, stock, prompt(device, length=length, padded=padded))
    assert counts == Counts(steps=10, captures=1, replays=9), decode.describe(ours)


@pytest.mark.slow
@pytest.mark.parametrize("name", families())
def test_every_family_generates_the_same(name, device, counts):
    if type(tiny_config(name)) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        pytest.skip("its text model does not generate")
    (ours, stock), inputs = optimized_pair(name, device), prompt(device, padded=True)
    try:
        generate(stock, inputs, 5)
    except (IndexError, ValueError) as error:
        pytest.skip(f"transformers itself does not generate with this tiny configuration: {error}")
    assert_generates_alike(ours, stock, inputs, 5)
    assert bool(counts.replays) == ("replays" in decode.describe(ours)[1]), decode.describe(ours)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_model_with_no_experts_gets_a_graph(attention, device, counts):
    config = tiny_config("llama", eos_token_id=None)
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device).eval()
    assert_generates_alike(hf.optimize(copy.deepcopy(stock)), stock, prompt(device, padded=True))
    assert counts.replays == 4


@pytest.mark.parametrize("beams", [1, 2])
def test_a_hybrid_model_gets_a_graph(beams, device, counts):
    ours, stock = optimized_pair("qwen3_next", device)
    for _ in range(2):
        assert_generates_alike(ours, stock, prompt(device, padded=True), 4, num_beams=beams)
    assert counts == Counts(steps=6, captures=1, replays=5), decode.describe(ours)


@pytest.mark.parametrize("name", WINDOWS)
def test_a_text_that_outgrows_its_buffers_and_its_window(name, device, counts, monkeypatch):
    monkeypatch.setattr(slots, "_GRAIN", 4)
    ours, stock = optimized_pair(name, device, **WINDOWS[name])
    actual, expected = assert_generates_alike(ours, stock, prompt(device, length=5, padded=True), 20)
    assert counts.steps == 19 and counts.captures > 1
    assert_close(tensors_of(cache_of(actual)), tensors_of(cache_of(expected)))


def test_a_cache_made_without_the_configuration_still_slides(device, counts):
    inputs = prompt(device)
    actual, expected = (
        generate(model, inputs, **{CACHE: transformers.DynamicCache()}) for model in optimized_pair("gpt_oss", device)
    )
    assert_close(actual.logits, expected.logits)
    assert counts.steps == 5


@pytest.mark.parametrize("name", FUSED_AND_OWN)
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "temperature": 1.5, "num_return_sequences": 2},
        {"num_beams": 2},
        {"repetition_penalty": 1.5, "eos_token_id": list(range(3, 9)), "min_new_tokens": 4},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_of_generating(name, options, device, counts):
    assert_generates_alike(*optimized_pair(name, device), prompt(device, padded=True), **options)
    assert counts.captures == 1 and counts.replays == counts.steps - 1


def test_guidance_alternates_between_two_caches(device, counts):
    assert_generates_alike(*optimized_pair("qwen3_moe", device), prompt(device, batch=1), guidance_scale=2.0)
    assert counts.captures == 2 and counts.steps == 10


def test_an_assistant_has_its_cache_cropped(device, counts):
    ours, _ = optimized_pair("qwen3_moe", device)
    _, stock = optimized_pair("qwen3_moe", device)
    ours.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=4)
    inputs = prompt(device, batch=1)
    assert torch.equal(generate(stock, inputs, assistant_model=ours).sequences, generate(stock, inputs).sequences)
    assert counts.replays


@pytest.mark.parametrize("name", [*FUSED_AND_OWN, "gpt_oss"])
def test_the_next_turn_of_an_earlier_cache(name, device, counts):
    ours, stock = optimized_pair(name, device)
    first = assert_generates_alike(ours, stock, prompt(device))
    assert_generates_alike(ours, stock, prompt(device))
    tokens = torch.cat([first[0].sequences, prompt(device, length=3)["input_ids"]], 1)
    turn = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    actual, expected = (
        generate(model, turn, **{CACHE: cache_of(output)}) for model, output in zip((ours, stock), first, strict=True)
    )
    assert_close(actual.logits, expected.logits)
    assert counts.steps == 15


def test_a_tensor_kept_from_a_cache_is_never_overwritten(device, counts):
    ours, _ = optimized_pair("qwen3_moe", device)
    kept = cache_of(generate(ours, prompt(device))).layers[1].values[0, 0]
    before = kept.clone()
    generate(ours, prompt(device))
    assert torch.equal(kept, before)


def _cropped(cache):
    cache.crop(-2)
    return cache


def _edited(cache):
    cache.layers[0].values.mul_(2)
    cache.layers[1].keys = -cache.layers[1].keys
    return cache


def _shallow_copy(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other


@pytest.mark.parametrize("change", [_cropped, _edited, _shallow_copy, copy.deepcopy], ids=lambda f: f.__name__)
@torch.no_grad()
def test_a_loop_of_ones_own_that_changes_the_cache(change, device, counts):
    tokens = prompt(device, length=12)["input_ids"]

    def run(model):
        cache = cache_of(model(tokens[:, :5]))
        logits = [model(token, **{CACHE: cache}).logits for token in tokens[:, 5:9].split(1, 1)]
        earlier, other = tensors_of(cache), change(cache)
        for index, token in enumerate(tokens[:, 9:].split(1, 1)):
            logits += [model(token, **{CACHE: other}).logits, model(token + index % 2 - 1, **{CACHE: cache}).logits]
        return logits, earlier, tensors_of(other)

    assert_close(*map(run, optimized_pair("qwen3_moe", device)))
    assert counts.steps == 10


@pytest.mark.parametrize("name", [*SETTINGS, "deepseek_v2"])
@torch.no_grad()
def test_the_output_is_of_the_models_own_kind(name, device, counts):
    tokens = prompt(device)["input_ids"]

    def run(model):
        cache = cache_of(model(tokens))
        output, plain = (model(tokens[:, :1], return_dict=flag, **{CACHE: cache}) for flag in (True, False))
        return type(output), list(output), output.logits.shape, output.logits.dtype, [type(each) for each in plain]

    assert len({str(run(model)) for model in optimized_pair(name, device)}) == 1 and counts.steps == 2


@pytest.mark.parametrize("name", FUSED_AND_OWN)
def test_inference_mode_and_no_grad_in_turn(name, device, counts):
    ours, stock = optimized_pair(name, device)
    for is_on in True, False, True:
        with torch.inference_mode(is_on):
            assert_generates_alike(ours, stock, prompt(device), 4)
    assert counts.captures == 2


def test_a_nan_in_one_text_does_not_reach_the_next(device, counts):
    ours, stock = optimized_pair("deepseek_v2", device)
    for tensor in tensors_of(cache_of(generate(ours, prompt(device, length=20)))):
        tensor.fill_(torch.nan)
    del tensor
    assert_generates_alike(ours, stock, prompt(device))
    assert counts.captures == 1


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "glm4_moe", "deepseek_v2"])
@torch.no_grad()
def test_quantized_bf16_agrees_with_the_models_own_path(name, device, counts):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.05}
    sizes |= {} if name == "gpt_oss" else {"moe_intermediate_size": 128}
    ours, _ = optimized_pair(name, device, **sizes)
    hf.quantize(ours.bfloat16(), "int4")
    tokens = prompt(device, length=12)["input_ids"]

    def run():
        cache = cache_of(ours(tokens[:, :6]))
        return torch.cat([ours(token, **{CACHE: cache}).logits for token in tokens[:, 6:].split(1, 1)]).float()

    actual = run()
    decode.uninstall(ours)
    expected = run()
    # Rounding may tip a token to another expert, so the median is judged.
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05 and counts.replays == 5


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_is_optimized_and_uses_its_own_weights(duplicate, device, counts):
    ours, stock = optimized_pair("qwen3_moe", device)
    generate(ours, prompt(device))
    other = duplicate(ours)
    ours.lm_head.weight.data.zero_()
    assert_generates_alike(other, stock, prompt(device))
    assert counts.captures == 2
