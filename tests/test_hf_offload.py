"""A device_map may offload quantized weights. They keep their codes, and the model its results."""

import gc
from pathlib import Path

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.layout.packed import tensors_of
from tests import gguf_samples
from tests.checkpoints import assert_same_tensors, logits, values
from tests.published import FORMATS, write
from tests.tiny_models import some_tokens, tiny_config, transformers

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded modules")

hf = dt.hf
LAYER = "model.layers.0"
PARTS = ("model.embed_tokens", LAYER, "model.norm", "model.rotary_emb", "lm_head")


def floats(family="qwen3_moe", **settings):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, num_hidden_layers=1, **settings))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model


def published(folder):
    write(floats(hidden_size=64), folder, FORMATS["GPTQ with act-order"])
    return folder, {}


def own_with_biases(folder):
    hf.save(hf.quantize(floats("gpt_oss"), "mxfp4", dense="int8"), folder)
    return folder, {}


def tied_gguf(folder):
    return gguf_samples.FOLDER / "granitemoe.gguf", {"dtype": torch.float32}


def quantizing_tied(folder):
    floats(tie_word_embeddings=True).save_pretrained(folder)
    return folder, {"quantization_config": hf.QuantizationConfig("int4", dense="int4")}


SOURCES = [published, own_with_biases, tied_gguf, quantizing_tied]


def packed(model):
    return {name: each for name, each in model.named_parameters(remove_duplicate=False) if isinstance(each, dt.Packed)}


def mapped_from(folder):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


def names_on_disk(model, folder):
    spans = mapped_from(folder)
    return {
        name
        for name, weights in packed(model).items()
        if all(any(part.data_ptr() in span for span in spans) for part in tensors_of(weights))
    }


@pytest.mark.parametrize("offloaded", [(LAYER,), PARTS], ids=["a layer", "everything"])
@pytest.mark.parametrize("make", SOURCES)
def test_weights_on_the_disk_keep_their_codes_and_are_saved(make, offloaded, tmp_path):
    (source, options), tokens = make(tmp_path / "source"), some_tokens()
    expected, places = hf.load(source, **options), dict.fromkeys(PARTS, "cpu") | dict.fromkeys(offloaded, "disk")
    model = hf.load(source, device_map=places, offload_folder=tmp_path / "disk", **options)
    assert packed(model).keys() == packed(expected).keys()
    assert len(set(map(id, packed(model).values()))) == len(set(map(id, packed(expected).values())))
    assert names_on_disk(model, tmp_path / "disk") == {name for name in packed(model) if name.startswith(offloaded)}
    assert torch.equal(model(tokens).logits, expected(tokens).logits)
    hf.save(model, tmp_path / "again")
    assert_same_tensors(hf.load(tmp_path / "again"), expected)


@pytest.mark.parametrize("make", [published, quantizing_tied])
def test_a_map_may_offload_a_part_of_what_it_has_placed(make, tmp_path):
    (source, options), tokens, experts = make(tmp_path / "source"), some_tokens(), f"{LAYER}.mlp.experts"
    model = hf.load(source, device_map={"": "cpu", experts: "disk"}, offload_folder=tmp_path / "disk", **options)
    assert names_on_disk(model, tmp_path / "disk") == {f"{experts}.gate_up_proj", f"{experts}.down_proj"}
    assert torch.equal(model(tokens).logits, hf.load(source, **options)(tokens).logits)


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("make", SOURCES)
def test_weights_visit_another_device_for_each_call(make, place, device, tmp_path):
    """Without a GPU the meta device plays its part, which shows where the tensors are but not their values."""
    if place == "disk" and device.type != "cuda":
        pytest.skip("accelerate cannot read float weights from the disk onto the meta device")
    (source, options), tokens = make(tmp_path / "source"), some_tokens(device)
    main = 0 if device.type == "cuda" else "meta"
    places = dict.fromkeys(PARTS, place) | {"model.norm": main}
    options["use_kernels"] = False  # Newer transformers would look for the meta device's kernels.
    model = hf.load(source, device_map=places, offload_folder=tmp_path / "disk", **options)
    before, seen = packed(model), []
    for name in before:
        path, _, attribute = name.rpartition(".")
        model.get_submodule(path).register_forward_pre_hook(
            lambda module, _, attribute=attribute: seen.append(getattr(module, attribute).device)
        )
    with torch.no_grad():
        result = model(tokens.to(main)).logits
    assert seen == [torch.device(main)] * len(before)
    assert all(weights.is_cpu and weights is before[name] for name, weights in packed(model).items())
    if device.type == "cuda":
        torch.testing.assert_close(result.cpu(), logits(hf.load(source, device_map=main, **options), tokens))


@pytest.mark.filterwarnings("ignore:You are calling .generate")
def test_a_planned_map_offloads_what_does_not_fit_and_the_model_works_as_before(tmp_path):
    (source, _), tokens = published(tmp_path / "source"), some_tokens()
    expected, folder = hf.load(source), tmp_path / "disk"
    room = {"cpu": expected.get_memory_footprint() // 2}
    model = hf.optimize(hf.load(source, device_map="auto", max_memory=room, offload_folder=folder))
    assert names_on_disk(model, folder) == packed(expected).keys()
    settings = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(tokens, **settings), expected.generate(tokens, **settings))
    torch.testing.assert_close(model.dequantize()(tokens).logits, expected.dequantize()(tokens).logits)
    gc.collect()
    assert not mapped_from(folder) and not list(folder.glob("tmp*"))


def test_another_load_into_the_same_folder_changes_nothing(tmp_path):
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "disk"}
    first = hf.load(published(tmp_path / "first")[0], **options)
    before = {name: values(weights) for name, weights in packed(first).items()}
    hf.load(published(tmp_path / "second")[0], **options)
    assert all(torch.equal(values(weights), before[name]) for name, weights in packed(first).items())


@pytest.mark.parametrize("targets", [{"target_modules": ["q_proj"]}, {"target_parameters": ["experts.down_proj"]}])
def test_an_offloaded_layer_takes_no_adapter(targets, tmp_path):
    peft = pytest.importorskip("peft")
    model = hf.load(published(tmp_path)[0], device_map={"": "disk"}, offload_folder=tmp_path / "disk")
    with pytest.raises(dt.Unimplemented, match="is quantized and offloaded"):
        peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": []} | targets))


def test_the_disk_needs_a_folder(tmp_path):
    with pytest.raises(dt.InvalidArguments, match=r"puts model\.layers\.0\..* on the disk; give an offload_folder"):
        hf.load(published(tmp_path)[0], device_map={"": "disk"})
