"""Whole models: quantize, save and load, the stored format, and checkpoints that others quantized."""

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
from tests.layouts import F4_VALUES, spread
from tests.tiny_models import experts_of, some_tokens, tiny_pair, transformers

safetensors = pytest.importorskip("safetensors.torch")
hf = dt.hf
STORED = Path(__file__).parent / "data" / "checkpoint_v1"
FIRST = "model.layers.0.mlp.experts"


def weights_of(model):
    return [weights for module in experts_of(model) for weights in module.parameters() if weights.ndim == 3]


def values(weights):
    return dt.reorder(weights, out_dtype=torch.float32)


def with_values_of(quantized, eager):
    """`eager`, with the weights that the other's experts stand for."""
    for packed, plain in zip(sorted_weights(quantized), sorted_weights(eager), strict=True):
        plain.data = values(packed)
    return eager


def sorted_weights(model):
    return [weights for name, weights in sorted(model.named_parameters()) if re.search(r"experts\.\w+_proj$", name)]


def logits(model, tokens):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.cpu()


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    settings = changes.pop("settings", {})
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_tensors(folder, edit):
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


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

    monkeypatch.setattr(dt.quantization, "quantize", counting)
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
        ((model, "nf4"), "the schemes are int8, w8a8, int4, mxfp4, fp8, fp8_block"),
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
    "newer": (lambda f: edit_config(f, settings={"version": 2, "scheme": "int3"}), "version 2 .* install a newer one"),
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


def write_block_fp8(model, folder):
    """As DeepSeek and Qwen publish it: a tensor for each expert's matrix, and attention in fp8 too."""
    model.save_pretrained(folder)

    def quantize(tensors):
        for key in [key for key in tensors if re.search(r"(_proj|\.w\d)\.weight$", key)]:
            tensors[key] = (tensors[key].float() * 100).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = (1 + torch.rand([-(-size // 128) for size in tensors[key].shape])) / 400

    def dequantize(tensors):
        for key in [key for key in tensors if f"{key}_scale_inv" in tensors]:
            tensors[key] = tensors[key].float() * spread(
                tensors.pop(f"{key}_scale_inv"), tensors[key].shape, (128, 128)
            )

    edit_tensors(folder, quantize)
    plain = shutil.copytree(folder, folder.with_name("plain"))
    edit_tensors(plain, dequantize)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    edit_config(folder, settings=settings)
    return transformers.AutoModelForCausalLM.from_pretrained(plain, experts_implementation="eager", dtype=torch.float32)


def assert_same_model(ours, expected, tolerance, tmp_path):
    """The same weights to the bit, now and after a save in our format."""
    hf.save(ours, tmp_path / "again")
    tokens = some_tokens()
    for model in (ours, hf.load(tmp_path / "again")):
        assert all(isinstance(weights, dt.Packed) for weights in weights_of(model))
        state = model.state_dict()
        assert state.keys() == expected.state_dict().keys()
        assert all(torch.equal(values(state[key]).cpu(), tensor) for key, tensor in expected.state_dict().items())
    got, wanted = logits(ours, tokens), logits(expected, tokens)
    assert (got - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(
    ("family", "intermediate", "width"),
    [("qwen3_moe", 256, 128), ("mixtral", 128, 128), ("qwen3_moe", 160, 32), ("qwen3_moe", 96, 32)],
)
def test_block_fp8_experts_keep_their_codes_and_scales(family, intermediate, width, device, tmp_path):
    sizes = {
        "hidden_size": 192,
        "moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": intermediate,
    }
    expected = write_block_fp8(tiny_pair(family, num_hidden_layers=1, **sizes)[1].bfloat16(), tmp_path / "fp8")
    options = {"experts_implementation": "dnnl", "dtype": torch.float32}
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", **options).to(device)
    assert {(weights.data_type, weights.block) for weights in weights_of(ours)} == {("f8_e4m3", (width, 128))}
    assert_same_model(ours, expected, 0.1, tmp_path)  # The activations are rounded to e4m3.


def test_fp8_checkpoints_that_are_not_ours_to_read(tmp_path):
    folder, load = tmp_path / "fp8", transformers.AutoModelForCausalLM.from_pretrained
    write_block_fp8(tiny_pair("qwen3_moe", num_hidden_layers=1)[1], folder)
    dequantized = load(folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert not any(isinstance(weights, dt.Packed) for weights in weights_of(dequantized))
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.0.self_attn.q_proj.weight_scale_inv"))
    with pytest.raises(dt.InvalidArguments, match=r"lacks .*q_proj\.weight_scale_inv"):
        hf.load(folder)
    edit_config(folder, settings={"activation_scheme": "static"})
    with pytest.raises(dt.Unimplemented, match="static activation scales"):
        hf.load(folder)


def test_gpt_oss_mxfp4_experts_keep_their_codes_and_scales(device, tmp_path):
    expected, folder = (
        tiny_pair("gpt_oss", num_hidden_layers=1, hidden_size=64, intermediate_size=96)[1],
        tmp_path / "a",
    )
    expected.save_pretrained(folder)

    def quantize(tensors):
        for name in (f"{FIRST}.gate_up_proj", f"{FIRST}.down_proj"):
            groups, rows, columns = tensors.pop(name).shape
            blocks = torch.randint(256, (groups, columns, rows // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            numbers = F4_VALUES[torch.stack((blocks & 15, blocks >> 4), -1).flatten(3).long()]
            expected.get_parameter(name).data = (numbers * 2.0 ** (scales[..., None] - 127.0)).flatten(2).mT

    edit_tensors(folder, quantize)
    edit_config(folder, settings={"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    assert_same_model(hf.load(folder).to(device), expected, 0.02, tmp_path)
    theirs = transformers.GptOssForCausalLM.from_pretrained(
        folder, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert torch.equal(weights_of(theirs)[0].float(), weights_of(expected)[0])  # The files are in the real format.
