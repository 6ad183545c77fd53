"""Quantizing while loading, loading by a Hub name, and the way back to floats."""

import copy
import gc
import weakref

import pytest
import torch

import dnnl_torch as dt
from tests.checkpoints import FIRST, assert_same_tensors, edit_config, edit_tensors, logits, safetensors
from tests.tiny_models import some_tokens, tiny_config, tiny_pair, transformers

hf = dt.hf
Auto = transformers.AutoModelForCausalLM


def saved(folder, family="qwen3_moe", **settings):
    model = Auto.from_config(tiny_config(family, **settings))
    model.save_pretrained(folder)
    return model


def described(model):
    return {name: repr(each) for name, each in model.state_dict().items() if isinstance(each, dt.Packed)}


@pytest.mark.parametrize(
    ("family", "dense", "tied"),
    [("qwen3_moe", None, False), ("mixtral", "int4", True), ("gpt_oss", "int8", False), ("llama", "int8", False)],
)
def test_it_gives_what_quantize_gives(family, dense, tied, tmp_path):
    saved(tmp_path, family, tie_word_embeddings=tied)
    expected = hf.quantize(Auto.from_pretrained(tmp_path, dtype=torch.bfloat16), "int4", dense)
    model = Auto.from_pretrained(tmp_path, dtype="bfloat16", quantization_config=hf.QuantizationConfig("int4", dense))
    hf.save(model, tmp_path / "again")
    for each in model, hf.load(tmp_path / "again"):
        assert described(each) == described(expected)
        assert_same_tensors(each, expected)
        assert torch.equal(logits(each, tokens := some_tokens()), logits(expected, tokens))
        assert (each.lm_head.weight is each.model.embed_tokens.weight) == tied


def test_one_projection_at_a_time_is_in_floats(tmp_path, monkeypatch, capsys):
    saved(tmp_path)
    seen, alive, quantize = [], [], dt.quantize

    def counting(weights, scheme):
        seen.append(weakref.ref(weights.untyped_storage()))
        alive.append(sum(each() is not None for each in seen))
        return quantize(weights, scheme)

    monkeypatch.setattr(hf.models.quantization, "quantize", counting)
    gc.disable()
    try:
        hf.load(tmp_path, quantization_config=hf.QuantizationConfig("int8"))
    finally:
        gc.enable()
    assert alive == [1] * 4 and "Quantizing to int8: 100%" in capsys.readouterr().err


def test_a_device_map_counts_the_quantized_size(tmp_path):
    pytest.importorskip("accelerate")
    room = saved(tmp_path, moe_intermediate_size=256).get_memory_footprint() * 3 // 4
    options = {"device_map": "auto", "max_memory": {"cpu": room}}
    assert len(described(hf.load(tmp_path, quantization_config=hf.QuantizationConfig("int4"), **options))) == 4


FAULTS = {
    "NaN": (lambda f: edit_tensors(f, lambda t: t[f"{FIRST}.2.up_proj.weight"].fill_(torch.nan)), "NaN in expert 2"),
    "a matrix lost": (lambda f: edit_tensors(f, lambda t: t.pop(f"{FIRST}.2.up_proj.weight")), r"lacks .*2\.up_proj"),
    "an expert lost": (
        lambda f: edit_tensors(f, lambda t: t.pop(f"{FIRST}.2.down_proj.weight")),
        r"lacks .*2\.down_proj",
    ),
    "quantized": (lambda f: edit_config(f, settings={"quant_method": "gptq"}), "already in gptq"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_it_refuses(name, tmp_path):
    fault, message = FAULTS[name]
    saved(tmp_path)
    fault(tmp_path)
    with pytest.raises(dt.InvalidArguments, match=message):
        Auto.from_pretrained(tmp_path, quantization_config=hf.QuantizationConfig("int4"))


def test_the_config_may_be_given_as_its_dict_and_as_nothing_else(tmp_path):
    (model := tiny_pair("qwen3_moe")[0]).save_pretrained(tmp_path)
    settings = hf.QuantizationConfig("int4", "int8").to_dict()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings)
    assert_same_tensors(loaded, hf.quantize(model, "int4", "int8"))
    with pytest.raises(dt.InvalidArguments, match="quantization_config is 'int4'; expected"):
        hf.load(tmp_path, quantization_config="int4")
    with pytest.raises(dt.InvalidArguments, match=r"asks to dequantize, and .* names no format"):
        hf.load(tmp_path, quantization_config={"dequantize": True})
    hf.save(model, tmp_path)
    with pytest.raises(dt.Unimplemented, match=r"call model\.dequantize"):
        hf.load(tmp_path, quantization_config={"dequantize": True})


def test_a_scheme_is_checked_at_once():
    with pytest.raises(dt.InvalidArguments, match="the schemes are"):
        hf.QuantizationConfig("int4", dense="nf4")


def test_a_hub_name_is_found_in_the_hubs_cache(tmp_path):
    commit, repository = "0" * 40, tmp_path / "models--someone--tiny"
    expected = saved(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "older").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    assert_same_tensors(hf.load("someone/tiny", revision="older", **options), expected)
    with pytest.raises(dt.InvalidArguments, match="someone/tiny"):
        hf.load("someone/tiny", **options)
    with pytest.raises(dt.InvalidArguments, match="not a folder"):
        hf.load("./someone/tiny", **options)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_dequantize_gives_a_float_model_that_trains_and_saves(family, tmp_path):
    original, tokens = saved(tmp_path / "original", family, tie_word_embeddings=True), some_tokens()
    quantized = hf.quantize(copy.deepcopy(original), "int4", dense="int4")
    assert quantized.get_memory_footprint(return_buffers=False) == sum(p.nbytes for p in quantized.parameters())
    model = copy.deepcopy(quantized).dequantize()
    assert not described(model) and model.get_memory_footprint() == original.get_memory_footprint()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_tensors(model, quantized)
    model(tokens, labels=tokens).loss.backward()
    assert all(each.grad is not None and each.is_contiguous() for each in model.parameters())
    model.save_pretrained(tmp_path / "floats")
    files = [safetensors.load_file(tmp_path / name / "model.safetensors") for name in ("original", "floats")]
    assert files[0].keys() == files[1].keys()
    assert_same_tensors(Auto.from_pretrained(tmp_path / "floats"), quantized)
