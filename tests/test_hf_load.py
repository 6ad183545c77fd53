"""Checkpoints that others wrote: each loads right, or is refused by name."""

import json
import re
import shutil

import pytest
import torch

import dnnl_torch as dt
from tests.checkpoints import FIRST, assert_same_tensors, edit_config, edit_tensors, logits, values, weights_of
from tests.layouts import F4_VALUES, spread
from tests.tiny_models import experts_of, some_tokens, tiny_config, tiny_pair, transformers

hf = dt.hf
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def from_pretrained(folder, kind=transformers.AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, experts_implementation="dnnl", **options)


both_ways = pytest.mark.parametrize("load", [hf.load, from_pretrained], ids=["load", "from_pretrained"])


def qwen(layers=1, **settings):
    return tiny_pair("qwen3_moe", num_hidden_layers=layers, **settings)[1]


def quantized_layers(model):
    return [isinstance(module.down_proj, dt.Packed) for module in experts_of(model)]


def write_block_fp8(model, folder, chosen=r"(_proj|\.w\d)\.weight$", arrange=None, powers_of_two=False):
    """As DeepSeek and Qwen publish it. The same values are written as floats to "plain", and returned as a model."""
    model.save_pretrained(folder)
    if arrange:
        edit_tensors(folder, arrange)

    def quantize(tensors):
        for key in [key for key in tensors if re.search(chosen, key) and tensors[key].ndim > 1]:
            tensors[key] = (tensors[key].float() * 100).to(torch.float8_e4m3fn)
            *stack, rows, columns = tensors[key].shape
            grid = *stack, -(-rows // 128), -(-columns // 128)
            scales = 2.0 ** torch.randint(-10, -6, grid) if powers_of_two else (1 + torch.rand(grid)) / 400
            tensors[f"{key}_scale_inv"] = scales

    def dequantize(tensors):
        for key in [key for key in tensors if f"{key}_scale_inv" in tensors]:
            tensors[key] = tensors[key].float() * spread(
                tensors.pop(f"{key}_scale_inv"), tensors[key].shape, (128, 128)
            )

    edit_tensors(folder, quantize)
    plain = shutil.copytree(folder, folder.with_name("plain"))
    edit_tensors(plain, dequantize)
    edit_config(folder, settings=BLOCK_FP8)
    return type(model).from_pretrained(plain, experts_implementation="eager", dtype=torch.float32)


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
    blocks = [(weights.data_type, weights.block) for weights in weights_of(ours)]
    assert blocks == [("f8_e4m3", (width, 128)), ("f8_e4m3", (128, 128))]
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


@pytest.mark.parametrize(("hidden", "intermediate"), [(384, 128), (256, 96), (256, 160)])
def test_stacked_fp8_experts_are_transposed_with_their_scales(hidden, intermediate, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    sizes = {"hidden_size": hidden, "moe_intermediate_size": intermediate, "num_hidden_layers": 1}
    text = tiny_config("qwen3_vl_moe", rope_parameters=rope, **sizes).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    vision |= {"num_position_embeddings": 4, "out_hidden_size": hidden, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)

    def inputs_first(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            is_so = tensors[key].shape[1] == (hidden if "gate_up" in key else intermediate)
            tensors[key] = tensors[key] if is_so else tensors[key].mT.contiguous()

    model, folder = transformers.Qwen3VLMoeForConditionalGeneration(config), tmp_path / "fp8"
    expected = write_block_fp8(model, folder, r"\.experts\.", inputs_first)
    settings = json.loads((folder / "config.json").read_text())
    settings["text_config"]["quantization_config"] = settings.pop("quantization_config")  # It may be here instead.
    (folder / "config.json").write_text(json.dumps(settings))
    assert_same_model(hf.load(folder), expected, 0.2, tmp_path)


@pytest.mark.parametrize(
    ("chosen", "quantized"),
    [
        (r"layers\.0\..*_proj", [True, False]),
        (r"layers\.1\..*_proj|down_proj", [False, True]),
        (r"experts\.[012]\.", [False, False]),
        (r"self_attn.*_proj", [False, False]),
    ],
    ids=["a layer", "a projection", "an expert", "all experts"],
)
def test_an_fp8_checkpoint_may_leave_experts_in_floats(chosen, quantized, tmp_path):
    expected = write_block_fp8(qwen(2), tmp_path / "fp8", chosen)
    hf.save(first := hf.load(tmp_path / "fp8"), tmp_path / "again")
    for model in (first, hf.load(tmp_path / "again")):
        assert quantized_layers(model) == quantized
        assert_same_tensors(model, expected)


SCALES = {
    "ue8m0 as bytes": lambda key, scales: (key, (scales.log2() + 127).to(torch.uint8)),
    "bfloat16": lambda key, scales: (key, scales.bfloat16()),
    "named scale": lambda key, scales: (key.replace("weight_scale_inv", "scale"), scales),
}


@pytest.mark.parametrize("form", SCALES)
def test_the_forms_of_fp8_scales(form, tmp_path):
    def rewrite(tensors):
        tensors.update([SCALES[form](key, tensors.pop(key)) for key in list(tensors) if key.endswith("_scale_inv")])

    expected = write_block_fp8(qwen(hidden_size=160), tmp_path / "fp8", powers_of_two=True)
    edit_tensors(tmp_path / "fp8", rewrite)
    model = hf.load(tmp_path / "fp8")
    assert quantized_layers(model) == [True]
    assert_same_tensors(model, expected)


def test_dequantizing_minds_a_partial_last_block(tmp_path):
    expected = write_block_fp8(qwen(hidden_size=192), tmp_path / "fp8")
    model = from_pretrained(tmp_path / "fp8", quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert quantized_layers(model) == [False]
    assert_same_tensors(model, expected)
    assert quantized_layers(hf.quantize(model, "int8")) == [True]


@pytest.mark.parametrize(("stored", "asked"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_renamed_tensors_take_the_type_that_was_asked_for(stored, asked, tmp_path):
    write_block_fp8(tiny_pair("mixtral", num_hidden_layers=1)[1].to(stored), tmp_path / "fp8")
    assert_same_tensors(hf.load(tmp_path / "fp8", dtype=asked), hf.load(tmp_path / "plain", dtype=asked))


@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m2"])
def test_a_routers_bias_stays_in_float32(family, tmp_path):
    bias = 5 + torch.rand(4) / 100

    def set_bias(tensors):
        tensors.update({key: bias.clone() for key in tensors if "e_score" in key})

    write_block_fp8(tiny_pair(family)[1].bfloat16(), tmp_path / "fp8", arrange=set_bias)
    hf.save(first := hf.load(tmp_path / "fp8"), tmp_path / "again")
    for model in (first, hf.load(tmp_path / "again"), hf.load(tmp_path / "again", dtype=torch.float16)):
        found = [tensor for key, tensor in model.state_dict().items() if "e_score" in key]
        assert found and all(torch.equal(tensor, bias) for tensor in found)


def test_offloaded_fp8_weights_are_decoded(tmp_path):
    write_block_fp8(qwen(2, mlp_only_layers=[0]), tmp_path / "fp8")
    in_memory, tokens = hf.load(tmp_path / "fp8"), some_tokens()
    parts = "model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"

    def with_offloaded(part):
        places = dict.fromkeys(parts, "cpu") | {part: "disk"}
        return hf.load(tmp_path / "fp8", device_map=places, offload_folder=tmp_path / "offloaded")

    model = with_offloaded("model.layers.0")
    assert torch.equal(logits(model, tokens), logits(in_memory, tokens))
    hf.save(model, tmp_path / "again")
    assert_same_tensors(hf.load(tmp_path / "again"), in_memory)
    assert torch.equal(logits(with_offloaded("model.layers.1"), tokens), logits(in_memory, tokens))


def test_a_device_map_counts_experts_at_their_quantized_size(tmp_path):
    write_block_fp8(qwen(2, hidden_size=128, moe_intermediate_size=128), tmp_path / "fp8")
    room = sum(parameter.nbytes for parameter in hf.load(tmp_path / "plain").parameters()) * 3 // 4
    assert quantized_layers(hf.load(tmp_path / "fp8", device_map="auto", max_memory={"cpu": room})) == [True, True]


def add(key):
    return lambda tensors: tensors.update({key: torch.ones(2)})


def remove(pattern):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if re.search(pattern, key)]


def renumber(old, new):
    return lambda tensors: tensors.update({key.replace(old, new): tensors.pop(key) for key in list(tensors)})


def change(key, function):
    return lambda tensors: tensors.update({key: function(tensors[key])})


ATTENTION = "model.layers.0.self_attn.q_proj.weight"
FAULTS = {  # The folder, what is done to it, and the message.
    "a further table": ("fp8", add(f"{FIRST}.1.up_proj.weight_zero"), r"no place .*experts\.1\.up_proj\.weight_zero"),
    "a further table in attention": ("fp8", add(f"{ATTENTION}_zero"), r"no place .*q_proj\.weight_zero"),
    "a table beside floats": ("plain", add(f"{ATTENTION}_scale"), r"no place .*q_proj\.weight_scale"),
    "codes without a format": ("plain", change(ATTENTION, torch.Tensor.char), r"q_proj\.weight is torch.int8"),
    "another fp8": ("fp8", change(ATTENTION, lambda codes: codes.view(torch.float8_e5m2)), "q_proj.weight is .*e5m2"),
    "too many scales": ("fp8", change(f"{ATTENTION}_scale_inv", lambda s: s.repeat(2, 1)), r"_inv has shape \[2, 1\]"),
    "an expert's scales lost": ("fp8", remove(r"2\.up_proj\.weight_"), r"lacks .*2\.up_proj\.weight_scale_inv"),
    "a matrix lost": ("fp8", remove(r"2\.up_proj"), r"lacks .*experts\.2\.up_proj"),
    "an expert lost": ("fp8", remove(r"experts\.2"), r"lacks .*experts\.2\.gate_proj"),
    "a float matrix lost": ("plain", remove(r"2\.up_proj"), r"lacks .*experts\.2\.up_proj"),
    "a float expert misnumbered": ("plain", renumber("experts.1.", "experts.7."), r"lacks .*experts\.1\.gate_proj"),
    "an expert misnumbered": ("fp8", renumber("experts.1.", "experts.7."), r"lacks .*experts\.1\.gate_proj"),
    "all experts lost": ("plain", remove("experts"), r"lacks 2 .*experts\.down_proj"),
    "a norm lost": ("fp8", remove(r"model\.norm"), r"lacks 1 .*model\.norm"),
}


@both_ways
@pytest.mark.parametrize("name", FAULTS)
def test_every_tensor_is_accounted_for(name, load, tmp_path):
    folder, fault, message = FAULTS[name]
    write_block_fp8(qwen(), tmp_path / "fp8")
    edit_tensors(tmp_path / folder, fault)
    with pytest.raises(dt.InvalidArguments, match=message):
        load(tmp_path / folder)


def test_a_truncated_shard_of_floats_is_named(tmp_path):
    qwen().save_pretrained(tmp_path, max_shard_size="40KB")
    (file := max(tmp_path.glob("*.safetensors"))).write_bytes(file.read_bytes()[:-1])
    with pytest.raises(dt.InvalidArguments, match=f"{file.name} is truncated"):
        hf.load(tmp_path)


def test_a_draft_layer_and_the_scales_of_activations_stay_left_out(tmp_path):
    folder = tmp_path / "fp8"
    write_block_fp8(qwen(2), folder)
    edit_config(folder, num_hidden_layers=1)
    with pytest.raises(dt.InvalidArguments, match=r"no place .* model\.layers\.1\."):
        hf.load(folder)
    edit_config(folder, num_nextn_predict_layers=1)
    for name in ("k_proj.k_scale", "k_proj.output_scale", "q_scale", "kv_scale", "v_zero_point"):
        edit_tensors(folder, add(f"model.layers.0.self_attn.{name}"))
    assert_same_tensors(hf.load(folder), from_pretrained(tmp_path / "plain", num_hidden_layers=1))


def test_what_a_class_ignores_stays_left_out(tmp_path):
    expected = write_block_fp8(tiny_pair("exaone_moe")[1], tmp_path / "fp8")
    edit_tensors(tmp_path / "fp8", lambda t: t.update({"mtp.fc.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}))
    assert_same_tensors(hf.load(tmp_path / "fp8"), expected)


def test_another_head_may_be_put_on_a_checkpoint(tmp_path):
    expected = write_block_fp8(qwen(), tmp_path / "fp8")
    classifier = from_pretrained(tmp_path / "fp8", transformers.AutoModelForSequenceClassification)
    assert_same_tensors(classifier.model, expected.model)


def test_a_model_that_did_not_ask_for_us_is_untouched(tmp_path):
    qwen().save_pretrained(tmp_path)
    edit_tensors(tmp_path, add(f"{ATTENTION}_scale"))
    _, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert info["unexpected_keys"] == {f"{ATTENTION}_scale"}
