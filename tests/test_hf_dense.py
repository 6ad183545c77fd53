"""hf.quantize with `dense`: which layers it takes, and version 2 of the stored format."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.layout.packed import form_of
from tests.checkpoints import assert_same_tensors, edit_config, edit_tensors, logits, safetensors, values
from tests.layouts import spread
from tests.tiny_models import families, some_tokens, tiny_config, tiny_pair, transformers

hf = dt.hf
STORED = Path(__file__).parent / "data" / "checkpoint_v2"
QUERY, EMBEDDING = "model.layers.0.self_attn.q_proj.weight", "model.embed_tokens.weight"


def small(family="qwen3_moe", device="cpu", **settings):
    return tiny_pair(family, device, **{"num_hidden_layers": 1} | settings)[1]


def schemes(model):
    """Of the quantized matrices, by the name of their module."""
    named = model.named_parameters(remove_duplicate=False)
    return {name.split(".")[-2]: form_of(each).scheme for name, each in named if isinstance(each, dt.Packed)}


def dequantized(quantized, original):
    for name, weights in quantized.named_parameters():
        if isinstance(weights, dt.Packed):
            original.get_parameter(name).data = values(weights)
    return original


def assert_computes_with_the_stored_values(model, scheme="int4"):
    original, tokens = copy.deepcopy(model), some_tokens(model.device)
    hf.quantize(model, scheme, dense=scheme)
    with torch.no_grad():
        actual, expected = (each(tokens, use_cache=False)[0] for each in (model, dequantized(model, original)))
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("dense", "head"), [("int4", "int8"), ("mxfp4", "int8"), ("w4a8", "w8a8"), ("fp8_block", "fp8_block")]
)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_which_layers_are_quantized_and_that_they_are_saved(dense, head, tied, tmp_path):
    model = hf.quantize(small("qwen2_moe", tie_word_embeddings=tied), "int8", dense=dense)
    expected = {f"{name}_proj": dense for name in ("q", "k", "v", "o", "gate", "up", "down")}
    expected |= {"experts": "int8", "lm_head": head} | ({"embed_tokens": head} if tied else {})
    hf.save(model, tmp_path)
    loaded, tokens = hf.load(tmp_path), some_tokens()
    for each in model, loaded, copy.deepcopy(loaded).bfloat16():
        assert schemes(each) == expected and type(each.lm_head) is torch.nn.Linear
        assert (each.lm_head.weight is each.model.embed_tokens.weight) == tied
    assert_same_tensors(loaded, model)
    assert torch.equal(logits(loaded, tokens), logits(model, tokens))


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_it_computes_with_the_stored_values(family, device):
    assert_computes_with_the_stored_values(small(family, device, tie_word_embeddings=family == "granitemoe"))


@pytest.mark.slow
@pytest.mark.parametrize("family", families())
def test_every_family_computes_with_the_stored_values(family):
    assert_computes_with_the_stored_values(tiny_pair(family)[1], "int8")


@pytest.mark.parametrize(
    ("family", "left"), [("phimoe", "router"), ("hunyuan_v1_moe", "wg"), ("jamba", "router"), ("jamba", "dt_proj")]
)
def test_routers_and_weights_that_the_model_reads_stay(family, left):
    model = hf.quantize(tiny_pair(family)[1], "int8", dense="int8")
    assert any(name.endswith(left) for name, _ in model.named_modules()) and left not in schemes(model)


def test_optimize_before_or_after():
    model, tokens = small(tie_word_embeddings=True), some_tokens()
    plain = hf.quantize(copy.deepcopy(model), "int4", dense="int4")
    expected = plain.generate(tokens, max_new_tokens=4, do_sample=False)
    for each in hf.quantize(hf.optimize(model), "int4", dense="int4"), hf.optimize(plain):
        assert torch.equal(each.generate(tokens, max_new_tokens=4, do_sample=False), expected)


@pytest.mark.parametrize("first", [False, True], ids=["after", "before"])
def test_lora_trains_beside_it(first):
    peft = pytest.importorskip("peft")
    model, tokens = small(), some_tokens()
    if not first:
        hf.quantize(model, "int8", dense="int8")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    hf.quantize(model, "int8", dense="int8")
    adapted(tokens, labels=tokens).loss.backward()
    query = model.model.layers[0].self_attn.q_proj
    assert isinstance(query.base_layer.weight, dt.Packed) and query.lora_A.default.weight.grad.any()


def test_a_model_without_experts(tmp_path):
    model, tokens = transformers.AutoModelForCausalLM.from_config(tiny_config("llama")).eval(), some_tokens()
    hf.quantize(model, "int4", dense="int4").save_pretrained(tmp_path)
    for loaded in hf.load(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path):
        assert schemes(loaded)["q_proj"] == "int4" and torch.equal(logits(loaded, tokens), logits(model, tokens))


def test_dense_may_follow_in_a_second_call_or_on_a_part(tmp_path):
    model = hf.quantize(small(), "int4")
    hf.quantize(model.model, "int4", dense="int8")
    hf.quantize(model.model, "int4")
    with pytest.raises(dt.InvalidArguments, match=r"q_proj\.weight is already int8"):
        hf.quantize(model, "int4", dense="int4")
    hf.save(model, tmp_path)
    assert_same_tensors(hf.load(tmp_path), model)


def test_a_bad_weight_or_scheme_leaves_the_model_as_it_was():
    model = small()
    with pytest.raises(dt.InvalidArguments, match="the schemes are"):
        hf.quantize(model, "int4", dense=True)
    model.lm_head.weight.data[3, 4] = float("nan")
    with pytest.raises(dt.InvalidArguments, match=r"lm_head\.weight holds NaN"):
        hf.quantize(model, "int4", dense="int4")
    assert not schemes(model) and model.config._experts_implementation == "eager"


def test_version_2_is_read_as_the_manual_specifies_it():
    tensors, model = safetensors.load_file(STORED / "model.safetensors"), hf.load(STORED)
    settings = json.loads((STORED / "config.json").read_text())["quantization_config"]
    common = {"quant_method": "dnnl", "scheme": "int4", "block": [32, 1]}
    assert settings == common | {"version": 2, "dense": "int4", "head": "int8"}
    shape = model.get_parameter(QUERY).shape
    codes = torch.stack((tensors[QUERY] & 15, tensors[QUERY] >> 4), 1).view(shape)
    scales, zero_points = (spread(tensors[QUERY + end].float(), shape, (1, 32)) for end in ("_scales", "_zero_points"))
    assert torch.equal(values(model.get_parameter(QUERY)), scales * (codes - zero_points))
    head = tensors[EMBEDDING].view(torch.int8).view(model.lm_head.weight.shape) * tensors[f"{EMBEDDING}_scales"]
    assert torch.equal(values(model.lm_head.weight), head) and "lm_head.weight" not in tensors


def test_version_2_is_what_save_still_writes(tmp_path):
    hf.save(hf.load(STORED), tmp_path)
    old, new = (safetensors.load_file(folder / "model.safetensors") for folder in (STORED, tmp_path))
    torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_other_ways_to_open_it():
    model, tokens = hf.load(STORED), some_tokens()
    body = transformers.AutoModel.from_pretrained(STORED)
    assert torch.equal(body(tokens)[0], model.model(tokens)[0])
    assert logits(hf.load(STORED, dtype=torch.float32), tokens).dtype == torch.float32
    tensors = safetensors.load_file(STORED / "model.safetensors")
    assert model.load_state_dict(tensors, strict=False) == (["lm_head.weight"], [])  # As Trainer resumes.
    pytest.importorskip("accelerate")
    assert torch.equal(logits(hf.load(STORED, device_map="cpu"), tokens), logits(model, tokens))


DAMAGE = {
    "no scales": (lambda f: edit_tensors(f, lambda t: t.pop(f"{QUERY}_scales")), "lacks .*q_proj.weight_scales"),
    "another scheme": (lambda f: edit_config(f, settings={"dense": "w4a8"}), "holds .*int4.* says .*w4a8"),
    "no scheme": (
        lambda f: (edit_tensors(f, lambda t: None), edit_config(f, settings={"version": 1})),
        "is quantized, and the config has no head scheme",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_is_refused(name, tmp_path):
    damage, message = DAMAGE[name]
    damage(folder := shutil.copytree(STORED, tmp_path / "model"))
    with pytest.raises(dt.InvalidArguments, match=message):
        hf.load(folder)


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8_block"])
def test_a_chunked_loss_reads_rows_of_a_quantized_head_and_cannot_write_them(scheme, device):
    head = dt.quantize(torch.randn(300, 64, device=device).mT, scheme).mT
    assert torch.equal(head[120:260], dt.reorder(head, out_dtype=head.dtype)[120:260])
    with pytest.raises(RuntimeError, match="Inplace update"):
        head[:8].zero_()
