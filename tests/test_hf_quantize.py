"""Whole models: quantize, and the stored format."""

import copy
import gc
import json
import re
import shutil
import weakref
from pathlib import Path

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.formats.schemes import SCHEMES
from tests.checkpoints import FIRST, edit_config, edit_tensors, logits, safetensors, values, weights_of
from tests.layouts import spread
from tests.tiny_models import experts_of, some_tokens, tiny_pair, transformers

hf = dt.hf
STORED = Path(__file__).parent / "data" / "checkpoint_v1"


def with_values_of(quantized, eager):
    """`eager`, with the weights that the other's experts stand for."""
    for packed, plain in zip(sorted_weights(quantized), sorted_weights(eager), strict=True):
        plain.data = values(packed)
    return eager


def sorted_weights(model):
    return [weights for name, weights in sorted(model.named_parameters()) if re.search(r"experts\.\w+_proj$", name)]


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "model"))


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen3_moe", "int4"), ("granitemoe", "int8"), ("gpt_oss", "mxfp4"), ("nemotron_h", "int4")],
)
def test_a_quantized_model_computes_with_the_stored_values(family, scheme, device):
    ours, eager = tiny_pair(family, device, **{"num_hidden_layers": 1} if family != "nemotron_h" else {})
    shapes, tokens = [weights.shape for weights in sorted_weights(ours)], some_tokens()
    ours.set_experts_implementation("eager")
    assert hf.quantize(ours, scheme) is ours
    assert all(isinstance(weights, dt.Packed) and not weights.requires_grad for weights in weights_of(ours))
    assert [weights.shape for weights in sorted_weights(ours)] == shapes
    torch.testing.assert_close(logits(ours, tokens), logits(with_values_of(ours, eager), tokens), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(("family", "scheme"), [*(("mixtral", name) for name in SCHEMES), ("gpt_oss", "int4")])
def test_save_and_load_keep_every_bit(family, scheme, device, tmp_path):
    if device.type == "cuda" and (family, scheme) not in (("mixtral", "int4"), ("mixtral", "fp8_block")):
        pytest.skip("these two have every kind of table, and each scheme costs a GPU its compilations")
    model, tokens = hf.quantize(tiny_pair(family, device, num_hidden_layers=1)[0], scheme), some_tokens()
    hf.save(model, tmp_path)
    loaded = hf.load(tmp_path).to(device)
    assert type(loaded) is type(model) and loaded.state_dict().keys() == model.state_dict().keys()
    for before, after in zip(sorted_weights(model), sorted_weights(loaded), strict=True):
        assert repr(before) == repr(after) and torch.equal(before.buffer, after.buffer)
    assert torch.equal(logits(loaded, tokens), logits(model, tokens))
    on_cpu = sorted_weights(hf.load(tmp_path))[0]
    assert torch.equal(values(on_cpu), values(sorted_weights(model)[0]).cpu())


def test_gradients_reach_the_layers_below_quantized_experts():
    ours, eager = tiny_pair("qwen3_moe", num_hidden_layers=1)
    tokens = some_tokens()
    for model in (hf.quantize(ours, "int4"), with_values_of(ours, eager)):
        model(tokens, labels=tokens).loss.backward()
    for name in ("model.embed_tokens.weight", "model.layers.0.mlp.gate.weight"):
        torch.testing.assert_close(ours.get_parameter(name).grad, eager.get_parameter(name).grad, atol=1e-2, rtol=2e-2)


def test_each_layer_is_freed_before_the_next_is_begun(monkeypatch, capsys):
    model = tiny_pair("qwen3_moe")[0]
    originals, alive, quantize = [weakref.ref(weights) for weights in weights_of(model)], [], dt.quantize

    def counting(weights, scheme):
        alive.append(sum(original() is not None for original in originals))
        return quantize(weights, scheme)

    monkeypatch.setattr(hf.models.quantization, "quantize", counting)
    gc.disable()
    try:
        hf.quantize(model, "int8")
    finally:
        gc.enable()
    assert alive == [4, 4, 2, 2] and not any(original() is not None for original in originals)
    assert "Quantizing experts to int8: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_bad_weight_in_the_last_layer_leaves_the_model_as_it_was(value):
    model = tiny_pair("qwen3_moe")[1]
    before = weights_of(model)
    before[-1].data[2, 5, 7] = value
    with pytest.raises(dt.InvalidArguments, match=r"layers\.1\.mlp\.experts\.down_proj holds .* in expert 2"):
        hf.quantize(model, "int4")
    assert all(old is new for old, new in zip(before, weights_of(model), strict=True))
    assert model.config._experts_implementation == "eager" and not hasattr(model.config, "quantization_config")


def test_what_quantize_refuses():
    model = tiny_pair("qwen3_moe", num_hidden_layers=1)[0]
    dense = tiny_pair("qwen3_moe", num_hidden_layers=1)[0]
    dense.model.layers[0].mlp = torch.nn.Identity()
    for arguments, message in [
        ((model, "nf4"), "the schemes are int8, w8a8, int4, w4a8, mxfp4, nvfp4, fp8, fp8_block"),
        ((torch.nn.Linear(2, 2), "int8"), "expected a transformers model"),
        ((dense, "int8"), "has no experts"),
        ((copy.deepcopy(model).to("meta"), "int8"), "offloaded or on the meta device"),
        ((hf.quantize(copy.deepcopy(model), "int4"), "int8"), "already int4"),
    ]:
        with pytest.raises(dt.InvalidArguments, match=message):
            hf.quantize(*arguments)


def test_a_second_call_in_another_letter_case_changes_nothing(stored):
    model = hf.load(stored)
    before = weights_of(model)
    assert all(old is new for old, new in zip(before, weights_of(hf.quantize(model, " INT4")), strict=True))


def test_version_1_is_read_as_the_manual_specifies_it():
    tensors = safetensors.load_file(STORED / "model.safetensors")
    settings = json.loads((STORED / "config.json").read_text())["quantization_config"]
    assert settings == {"quant_method": "dnnl", "version": 1, "scheme": "int4", "block": [32, 1]}
    model = hf.load(STORED)
    for name in (f"{FIRST}.gate_up_proj", f"{FIRST}.down_proj"):
        shape = model.get_parameter(name).shape
        codes = torch.stack((tensors[name] & 15, tensors[name] >> 4), 1).view(shape)
        scales, zero_points = (
            spread(tensors[name + end].float(), shape, (1, 32)) for end in ("_scales", "_zero_points")
        )
        assert torch.equal(values(model.get_parameter(name)), scales * (codes - zero_points))
    assert logits(model, some_tokens()).isfinite().all()


def test_version_1_is_what_save_still_writes(stored):
    hf.save(hf.load(stored), stored)  # Over the very files that the model was read from.
    old, new = (safetensors.load_file(folder / "model.safetensors") for folder in (STORED, stored))
    assert old.keys() == new.keys() and all(torch.equal(old[key], new[key]) for key in old)
    assert all(old[key].dtype == new[key].dtype for key in old)


def test_from_pretrained_and_save_pretrained_serve_too(tmp_path):
    model, tokens = hf.load(STORED), some_tokens()
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert torch.equal(
        logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens), logits(model, tokens)
    )
    (tmp_path / "tokenizer.json").write_text("{}")
    hf.save(model, tmp_path)
    files = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {file.name for file in tmp_path.iterdir()} == files


def test_training_resumes_from_the_tensors_of_a_file():
    model, tensors = hf.load(STORED), safetensors.load_file(STORED / "model.safetensors")
    model.model.norm.weight.data = torch.zeros_like(model.model.norm.weight)
    assert model.load_state_dict(tensors, strict=False) == (["lm_head.weight"], [])  # That one is tied.
    assert torch.equal(logits(model, tokens := some_tokens()), logits(hf.load(STORED), tokens))
    with pytest.raises(dt.InvalidArguments, match="down_proj holds other quantized weights"):
        model.load_state_dict(tensors | {f"{FIRST}.down_proj": ~tensors[f"{FIRST}.down_proj"]})


def test_a_quantized_model_compiles_to_one_graph():
    model, tokens = hf.load(STORED, dtype=torch.float32), some_tokens()
    expected = logits(model, tokens)
    model.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(logits(model, tokens), expected)


def test_another_dtype_changes_only_what_the_codes_stand_for():
    stored = weights_of(hf.load(STORED))[0]
    for model in (hf.load(STORED, dtype=torch.float32), hf.load(STORED).float()):
        weights = weights_of(model)[0]
        assert weights.dtype == torch.float32 and weights.scales.dtype == torch.bfloat16
        assert torch.equal(values(weights), values(stored)) and logits(model, some_tokens()).dtype == torch.float32


def test_a_reader_without_the_format_fails_rather_than_misreads(stored):
    edit_config(stored, settings={"quant_method": "unheard_of"})
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(stored)


def truncate(file, keep):
    file.write_bytes(file.read_bytes()[:keep])


DAMAGE = {
    "newer": (lambda f: edit_config(f, settings={"version": 4, "scheme": "int3"}), "version 4 .* install a newer one"),
    "unknown scheme": (lambda f: edit_config(f, settings={"scheme": "int3"}), "the schemes are"),
    "another scheme": (lambda f: edit_config(f, settings={"scheme": "mxfp4"}), "holds .*int4.* says .*mxfp4"),
    "no block": (lambda f: edit_config(f, settings={"block": None}), "block is None"),
    "another size": (lambda f: edit_config(f, vocab_size=65), r"embed_tokens.* \[64, 32\]; config.json calls for"),
    "no class": (lambda f: edit_config(f, architectures=["pipeline"]), "architectures is"),
    "a number as text": (lambda f: edit_config(f, vocab_size="64"), "'vocab_size' expected int"),
    "an unknown activation": (lambda f: edit_config(f, hidden_act="SILU"), "names 'SILU'"),
    "last byte lost": (lambda f: truncate(f / "model.safetensors", -1), "model.safetensors is truncated"),
    "header cut": (lambda f: truncate(f / "model.safetensors", 100), "model.safetensors is truncated"),
    "empty": (lambda f: truncate(f / "model.safetensors", 0), "model.safetensors is truncated"),
    "config cut": (lambda f: truncate(f / "config.json", 100), "not a valid JSON"),
    "config marked": (lambda f: (f / "config.json").write_text("{}", "utf-8-sig"), "config.json.* UTF-8 BOM"),
    "generation config cut": (lambda f: truncate(f / "generation_config.json", 20), "generation_config.json.* line"),
    "no config": (lambda f: (f / "config.json").unlink(), "not a folder with a config.json"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "model.safetensors"),
    "no scales": (lambda f: edit_tensors(f, lambda t: t.pop(f"{FIRST}.down_proj_scales")), "lacks .*down_proj_scales"),
    "no norm": (lambda f: edit_tensors(f, lambda t: t.pop("model.norm.weight")), "lacks 1 .* model.norm.weight"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_is_refused(name, stored):
    damage, message = DAMAGE[name]
    damage(stored)
    with pytest.raises(dt.InvalidArguments, match=message):
        hf.load(stored)


def test_a_save_that_fails_loses_nothing(stored):
    before, model = {file.name: file.read_bytes() for file in stored.iterdir()}, hf.load(stored)
    with pytest.raises(dt.InvalidArguments, match="is a file; expected a folder"):
        hf.save(model, stored / "config.json")
    experts = experts_of(model)[0]
    experts.down_proj = torch.nn.Parameter(values(experts.down_proj))
    with pytest.raises(dt.InvalidArguments, match="down_proj is not in the scheme of the model, int4"):
        hf.save(model, stored)
    assert {file.name: file.read_bytes() for file in stored.iterdir()} == before


def test_save_goes_by_the_experts_whichever_model_was_quantized(tmp_path):
    model, tokens = tiny_pair("mixtral", num_hidden_layers=1)[0], some_tokens()
    twin = type(model)(model.config)
    hf.quantize(model.model, "int4")
    hf.save(model, tmp_path)
    with pytest.raises(dt.InvalidArguments, match="the experts are not quantized"):
        hf.save(twin, tmp_path)
    assert torch.equal(logits(hf.load(tmp_path), tokens), logits(model, tokens))
