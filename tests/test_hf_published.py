"""GPTQ, AWQ, compressed-tensors and ModelOpt: weights keep their codes and values, or the load is refused by name."""

import gc
import json
import re
import shutil

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.layout.packed import form_of
from tests import published
from tests.checkpoints import FIRST, assert_same_tensors, edit_config, edit_tensors, logits, safetensors, weights_of
from tests.published import FORMATS, compressed, write
from tests.targets import SHARED_DATA
from tests.tiny_models import some_tokens, tiny_config, transformers

hf = dt.hf
QUERY, UP = "model.layers.0.self_attn.q_proj", f"{FIRST}.1.up_proj"
SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 96}
FAMILIES = {
    "qwen3_moe": SIZES,
    "mixtral": {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96},
    "deepseek_v3": {"hidden_size": 64, "q_lora_rank": 32, "kv_lora_rank": 32},
}


def small(family="qwen3_moe", **settings):
    return transformers.AutoModelForCausalLM.from_config(tiny_config(family, **FAMILIES[family] | settings))


def packed_names(model):
    named = model.named_parameters(remove_duplicate=False)
    return {re.sub(r"\.weight$", "", name) for name, weights in named if isinstance(weights, dt.Packed)}


def assert_keeps_the_values(model, expected, tmp_path):
    hf.save(model, tmp_path / "again")
    again, tokens = hf.load(tmp_path / "again"), some_tokens()
    assert_same_tensors(model, expected)
    assert_same_tensors(again, expected)
    assert packed_names(again) == packed_names(model)
    assert torch.equal(logits(again, tokens), logits(model, tokens))


CASES = [
    *(("qwen3_moe", name) for name in FORMATS),
    *(
        pytest.param(family, name, marks=[] if name == "AWQ" else pytest.mark.slow)
        for family in ("mixtral", "deepseek_v3")
        for name in ("GPTQ with act-order", "AWQ", "W4A16 with zero points", "ModelOpt")
    ),
]


@pytest.mark.parametrize(("family", "name"), CASES)
def test_experts_and_dense_layers_keep_their_codes_and_values(family, name, tmp_path):
    expected, tokens = write(small(family), tmp_path, FORMATS[name]), some_tokens()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="dnnl")
    names = (name.removesuffix(".weight") for name, _ in model.named_parameters())
    assert packed_names(model) == {name for name in names if name.endswith(("_proj", "_mqa"))}
    bits = 8 if "8" in name else 4
    assert all(weights.buffer.nbytes * 8 == weights.numel() * bits for weights in weights_of(model))
    assert_keeps_the_values(model, expected, tmp_path)
    actual, wanted = logits(model, tokens), logits(expected, tokens)
    assert (actual - wanted).norm() < (0.3 if name.startswith(("W8A8", "FP8")) else 1e-3) * wanted.norm()


SAMPLES = {
    "gptq": published.gptq(size=128),
    "gptq_act_order": published.gptq(size=128),
    "awq": published.awq(128),
    "ct_w4a16": published.packed_integers(size=128),
    "ct_w8a8": FORMATS["W8A8"],
    "ct_fp8_dynamic": FORMATS["FP8"],
    "ct_nvfp4": FORMATS["NVFP4"],
    "modelopt_nvfp4": FORMATS["ModelOpt"],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_what_the_formats_own_tools_wrote(name, tmp_path):
    """All are of one model, so each must also be near the 8-bit one, whose layout leaves no room for doubt."""
    if not (folder := SHARED_DATA / "checkpoints" / name).exists():
        pytest.skip(f"no checkpoints/{name}; DNNL_TORCH_TEST_DATA names its folder")
    model, tensors = hf.load(folder, dtype=torch.float32), published.decoded(folder, SAMPLES[name])
    assert len(packed_names(model)) == 12
    assert_keeps_the_values(model, published.with_values(model.config, tensors), tmp_path)
    near = published.decoded(folder.with_name("ct_w8a8"), FORMATS["W8A8"])[f"{UP}.weight"]
    assert (tensors[f"{UP}.weight"] - near).norm() < 0.2 * near.norm()
    assert hf.load(folder).get_memory_footprint() < 1.3 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("GPTQ with act-order", None),
        ("W8A16", None),
        ("W8A8", "w8a8"),
        ("FP8", "fp8"),
        ("MXFP4", "mxfp4"),
        ("NVFP4", "nvfp4"),
    ],
)
def test_their_schemes_and_that_a_cpus_kernels_read_them(name, scheme, tmp_path):
    write(small(), tmp_path, FORMATS[name])
    gate_up, down = (weights.mT for weights in weights_of(hf.load(tmp_path)))
    assert form_of(gate_up).scheme == form_of(down).scheme == scheme
    explanation = dt.explain(dt.moe, torch.ones(1, 64), gate_up, down, torch.tensor([[0]]), torch.ones(1, 1))
    assert explanation.impl.endswith(":fused")


def test_gradients_flow_through_them(tmp_path):
    expected, tokens = write(small(), tmp_path, FORMATS["GPTQ with act-order"]), some_tokens()
    for each in (model := hf.load(tmp_path), expected):
        each(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(*(m.model.embed_tokens.weight.grad for m in (model, expected)), atol=1e-3, rtol=1e-3)


EXPERTS = {f"{FIRST}.gate_up_proj", f"{FIRST}.down_proj"}
EIGHT_BITS = published.gptq(8, 16)
MIXTURES = {  # What is in GPTQ with act-order, what takes its pick first, and what stays quantized.
    "experts alone": (r"experts.*weight", [], EXPERTS),
    "a float expert": (r"experts\.[012]\.|q_proj", [], {QUERY}),
    "a wider down": (r"experts.*weight", [(EIGHT_BITS, "down_proj")], EXPERTS),
    "an expert with no order": (r"experts.*weight", [(FORMATS["GPTQ"], r"experts\.2")], EXPERTS),
    "the router and the head": (r"mlp\.gate\.|lm_head", [], {"lm_head"}),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_checkpoint_may_mix_formats_and_floats(name, tmp_path):
    chosen, others, kept = MIXTURES[name]
    expected = write(small(num_experts=8), tmp_path, FORMATS["GPTQ with act-order"], chosen, others)
    edit_config(tmp_path, settings={"dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 16}, "-:.*attn.*": {}}})
    model = hf.load(tmp_path)
    assert packed_names(model) == kept
    assert_keeps_the_values(model, expected, tmp_path)


@pytest.mark.parametrize("other", [EIGHT_BITS, published.gptq(act_order=True)], ids=["format", "order"])
def test_a_projection_that_one_packed_cannot_hold_is_dequantized_with_a_warning(other, tmp_path):
    expected = write(small(), tmp_path, FORMATS["GPTQ with act-order"], others=[(other, UP)])
    edit_config(tmp_path, settings={"dynamic": {"+:.*": {"bits": 8, "group_size": 16}}})
    with pytest.warns(UserWarning, match=f"dequantizing 1 .* {FIRST}"):
        model = hf.load(tmp_path)
    assert QUERY in packed_names(model) and not EXPERTS & packed_names(model)
    assert_same_tensors(model, expected)


def test_groups_of_compressed_tensors_in_shards_under_a_multimodal_prefix(tmp_path):
    text = tiny_config("qwen3_moe", **SIZES)
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 4, "patch_size": 2}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    attention, whole = FORMATS["FP8 in blocks"], transformers.LlavaForConditionalGeneration(config)
    expected = write(whole, tmp_path, FORMATS["NVFP4"], r"experts.*weight", [(attention, r"language.*_attn.*_proj")])
    groups = {
        str(at): each.settings["config_groups"]["group_0"] | {"format": each.settings["format"]}
        for at, each in enumerate((attention, FORMATS["NVFP4"]))
    }
    edit_config(tmp_path, settings={"format": "mixed-precision", "config_groups": groups})
    tensors = safetensors.load((tmp_path / "model.safetensors").read_bytes())
    (tmp_path / "model.safetensors").unlink()
    files = {key: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        safetensors.save_file({key: tensors[key] for key in files if files[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    model = hf.load(tmp_path)
    assert len(packed_names(model)) == 6
    assert_keeps_the_values(model, expected, tmp_path)


@pytest.mark.parametrize("batch_bytes", [1, 16000])
@pytest.mark.parametrize("name", ["GPTQ with act-order", "AWQ", "NVFP4"])
def test_experts_keep_their_places_in_batches_of_any_size(name, batch_bytes, tmp_path, monkeypatch):
    """Expert 10 comes before expert 2 in a file. The first experts have no act-order."""
    monkeypatch.setattr("dnnl_torch.hf.stacking._BATCH_BYTES", batch_bytes)
    others = [(FORMATS["GPTQ"], r"experts\.[012]\.")] if "GPTQ" in name else []
    expected = write(small(num_experts=12), tmp_path, FORMATS[name], others=others)
    model = hf.load(tmp_path)
    assert packed_names(model) > EXPERTS
    assert_same_tensors(model, expected)


def test_a_file_whose_tensors_are_not_aligned(tmp_path):
    expected, data = write(small(), tmp_path, FORMATS["GPTQ"]), (file := tmp_path / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    file.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    assert_same_tensors(hf.load(tmp_path), expected)


def test_a_pickled_checkpoint(tmp_path):
    expected, file = write(small(), tmp_path, FORMATS["GPTQ with act-order"]), tmp_path / "model.safetensors"
    torch.save(safetensors.load(file.read_bytes()), tmp_path / "pytorch_model.bin")
    file.unlink()
    assert_same_tensors(hf.load(tmp_path, use_safetensors=False), expected)


def test_a_load_leaves_the_collector_as_it_was(tmp_path):
    write(small(), tmp_path, FORMATS["AWQ"])
    gc.disable()
    try:
        hf.load(tmp_path)
        assert not gc.isenabled()
    finally:
        gc.enable()
    edit_tensors(tmp_path, lose(f"{UP}.scales"))
    with pytest.raises(dt.InvalidArguments):
        hf.load(tmp_path)
    assert gc.isenabled()


SPELLINGS = {
    "GPTQ": {"quant_method": "GPTQ", "bits": "4", "group_size": "32", "pack_dtype": "torch.int32"},
    "AWQ": {"quant_method": "AWQ", "pack_dtype": None},
    "W8A8": {"quant_method": "compressed_tensors", "format": "INT-QUANTIZED", "sparsity_config": {"format": None}},
    "W4A16": {"transform_config": {"config_groups": {}}},
    "ModelOpt": {"quant_method": None, "quant_algo": "nvfp4"},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_settings_may_be_spelled_in_other_ways(name, tmp_path):
    expected = write(small(), tmp_path, FORMATS[name])
    edit_config(tmp_path, settings=SPELLINGS[name])
    assert_same_tensors(hf.load(tmp_path), expected)


def test_compressed_tensors_under_its_old_key(tmp_path):
    expected = write(small(), tmp_path, FORMATS["W4A16"])
    edit_config(tmp_path, quantization_config=None, compression_config=FORMATS["W4A16"].settings)
    assert_keeps_the_values(hf.load(tmp_path), expected, tmp_path)
    assert "compression_config" not in (tmp_path / "again" / "config.json").read_text()


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("ModelOpt", "hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "NVFP4"}}),
        ("GPTQ", "quantize_config.json", {"bits": 4, "group_size": 32}),
    ],
)
def test_settings_in_a_file_of_their_own_count_only_where_codes_need_them(name, file, settings, tmp_path):
    expected = write(small(), tmp_path, FORMATS[name])
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(dt.InvalidArguments, match=f"names no format .*{file}"):
        hf.load(tmp_path)
    (tmp_path / file).write_text(json.dumps(settings))
    model = hf.load(tmp_path)
    assert packed_names(model) > EXPERTS
    assert_same_tensors(model, expected)
    assert_same_tensors(floats := hf.load(tmp_path, quantization_config={"dequantize": True}), expected)
    hf.save(floats, tmp_path)
    (tmp_path / file).write_text(json.dumps({"bits": 3}))
    assert_same_tensors(hf.load(tmp_path), expected)


def test_linear_experts_are_refused_for_a_model_that_holds_them_transposed(tmp_path):
    transformers.AutoModelForCausalLM.from_config(tiny_config("gpt_oss")).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{UP}.{k}": v for k, v in EIGHT_BITS.draw(32, 32).items()}))
    edit_config(tmp_path, settings=EIGHT_BITS.settings)
    with pytest.raises(dt.Unimplemented, match="splits GptOssForCausalLM's experts into linear layers"):
        hf.load(tmp_path)


def change(key, function):
    return lambda tensors: tensors.update({key: function(tensors[key]).contiguous()})


def lose(key):
    return lambda tensors: tensors.pop(key)


def test_a_bias_that_the_model_lacks_must_be_zero(tmp_path):
    expected = write(small(), tmp_path, FORMATS["GPTQ"])
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{name}.bias": torch.zeros(96) for name in (UP, QUERY)}))
    assert_same_tensors(hf.load(tmp_path), expected)
    edit_tensors(tmp_path, change(f"{UP}.bias", lambda bias: bias + 1))
    with pytest.raises(dt.InvalidArguments, match=r"no place .*up_proj\.bias"):
        hf.load(tmp_path)


FAULTS = {  # The format, what is done to it, and the message.
    "no scales": ("GPTQ", lose(f"{UP}.scales"), r"lacks .*1\.up_proj\.scales"),
    "no codes": ("GPTQ", lose(f"{QUERY}.qweight"), r"no place .*q_proj\.g_idx"),
    "no zeros": ("AWQ", lose(f"{QUERY}.qzeros"), r"lacks .*q_proj\.qzeros"),
    "no order": ("GPTQ with act-order", lose(f"{UP}.g_idx"), r"lacks .*1\.up_proj\.g_idx"),
    "no group index": ("W4A16 with act-order", lose(f"{QUERY}.weight_g_idx"), r"lacks .*q_proj\.weight_g_idx"),
    "no zero points": ("W4A16 with zero points", lose(f"{UP}.weight_zero_point"), r"lacks .*weight_zero_point"),
    "no global scale": ("NVFP4", lose(f"{UP}.weight_global_scale"), r"lacks .*up_proj\.weight_global_scale"),
    "no second scale": ("ModelOpt", lose(f"{UP}.weight_scale_2"), r"lacks .*up_proj\.weight_scale_2"),
    "a high group": ("GPTQ", change(f"{UP}.g_idx", lambda g: g + 1), r"1\.up_proj\.g_idx names group 2; .* 0 to 1"),
    "a negative group": ("GPTQ", change(f"{QUERY}.g_idx", lambda g: g - 1), r"q_proj\.g_idx names group -1"),
    "uneven groups": ("GPTQ", change(f"{UP}.g_idx", torch.zeros_like), r"g_idx makes groups of unequal sizes"),
    "too many groups": ("AWQ", change(f"{UP}.scales", lambda s: s.repeat(2, 1)), "scales has 4 groups for 64 inputs"),
    "flat codes": ("GPTQ", change(f"{UP}.qweight", torch.flatten), r"qweight has shape \[768\]"),
    "float codes": ("AWQ", change(f"{UP}.qweight", torch.Tensor.float), "qweight is torch.float32"),
    "another shape": ("W4A16", change(f"{UP}.weight_shape", lambda s: s * 3), r"weight_shape says \[288, 192\]"),
    "a short layer": ("W8A8", change(f"{QUERY}.weight", lambda w: w[:, :32]), r"q_proj\.weight make up \[64, 32\]"),
    "floats too": ("GPTQ", lambda t: t.update({f"{UP}.weight": torch.ones(96, 64)}), r"both .*weight and .*qweight"),
    "smoothing": ("ModelOpt", lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(64)}), "no place .*pre_quant"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_damaged_checkpoint_is_refused_by_name(name, tmp_path):
    format, fault, message = FAULTS[name]
    write(small(), tmp_path, FORMATS[format])
    edit_tensors(tmp_path, fault)
    with pytest.raises(dt.InvalidArguments, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="dnnl")


def test_a_truncated_file_is_refused_by_name(tmp_path):
    write(small(), tmp_path, FORMATS["GPTQ"])
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-1])
    with pytest.raises(dt.InvalidArguments, match=r"model\.safetensors is truncated"):
        hf.load(tmp_path)


GPTQ, W4A16 = FORMATS["GPTQ"].settings, FORMATS["W4A16"].settings
REFUSED = {
    "GPTQ of 3 bits": GPTQ | {"bits": 3},
    "GPTQ of 2 bits": GPTQ | {"dynamic": {"+:.*experts.*": {"bits": 2}}},
    "GPTQ's marlin": GPTQ | {"checkpoint_format": "marlin"},
    "packed into int16": GPTQ | {"pack_dtype": "int16"},
    "GPTQ with rotation": GPTQ | {"rotation": "hadamard"},
    "AWQ's gemv": FORMATS["AWQ"].settings | {"version": "gemv"},
    "compressed-tensors of 2 bits": compressed("pack-quantized", num_bits=2),
    "rotations": W4A16 | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "sparse-24-bitmask": W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "marlin-24": compressed("marlin-24"),
    "ModelOpt's W4A8_AWQ": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
    "auto-round": {"quant_method": "auto-round", "bits": 4},
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_form_that_is_not_read_is_refused_before_any_weights_are_fetched(name, tmp_path):
    tiny_config("qwen3_moe", quantization_config=REFUSED[name], architectures=["Qwen3MoeForCausalLM"]).save_pretrained(
        tmp_path
    )
    with pytest.raises(dt.Unimplemented, match=f"{name}.* use dnnl_torch.hf.quantize"):
        hf.load(tmp_path)


DOWN = f"{FIRST}.down_proj"
DAMAGE = {
    "no table": (lose(f"{DOWN}_permutation"), "lacks .*down_proj_permutation"),
    "no description": (lose(f"{DOWN}_format"), "lacks .*down_proj_format"),
    "a cut description": (change(f"{DOWN}_format", lambda text: text[:-3]), "down_proj_format is damaged"),
    "a short table": (change(f"{DOWN}_scales", lambda table: table[:, :9]), "down_proj do not fit together: scales"),
    "short codes": (change(DOWN, lambda codes: codes[1:]), "down_proj do not fit together: buffer has"),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    write(small(), source := tmp_path_factory.mktemp("gptq"), FORMATS["GPTQ with act-order"])
    hf.save(hf.load(source), folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_version_3_is_refused(name, saved, tmp_path):
    damage, message = DAMAGE[name]
    edit_tensors(folder := shutil.copytree(saved, tmp_path / "model"), damage)
    with pytest.raises(dt.InvalidArguments, match=message):
        hf.load(folder)


def test_version_3_is_as_the_manual_specifies_it(saved):
    tensors, model = safetensors.load_file(saved / "model.safetensors"), hf.load(saved)
    settings = json.loads((saved / "config.json").read_text())["quantization_config"]
    assert settings == {"quant_method": "dnnl", "version": 3}
    form = {"version": 1, "shape": [4, 96, 64], "type": "u4", "tag": "acb", "block": [32, 1]}
    tables = {"scales": (4, 64, 3), "zero_points": (4, 64, 3), "permutation": (4, 1, 96)}
    assert json.loads(bytes(tensors[f"{DOWN}_format"].tolist())) == {"form": form, "tables": list(tables)}
    assert {name: tensors[f"{DOWN}_{name}"].shape for name in tables} == tables
    assert model.load_state_dict(tensors, strict=False) == ([], [])  # As Trainer resumes.
    with pytest.raises(dt.InvalidArguments, match="is already quantized"):
        hf.quantize(model, "int4")
