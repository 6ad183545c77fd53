"""GGUF files through hf.load."""

import importlib.util
import struct

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.formats.schemes import SCHEMES
from dnnl_torch.layout.packed import form_of
from tests.checkpoints import FIRST, assert_same_tensors, logits, safetensors, values, weights_of
from tests.gguf_samples import FAMILIES, FOLDER, KEPT_TYPES, original
from tests.targets import SHARED_DATA
from tests.tiny_models import some_tokens

from dnnl_torch.hf.gguf.file import Blocks, read_shards  # isort: skip
from dnnl_torch.hf.gguf.tensors import _as_floats  # isort: skip
from dnnl_torch.hf.readers.ggml import TYPES  # isort: skip

hf = dt.hf
NUMBERS = {kind.name: number for number, kind in TYPES.items()}
BLOCKS = safetensors.load_file(FOLDER / "blocks.safetensors")
GATE, UP, DOWN = (f"blk.0.ffn_{name}_exps.weight" for name in ("gate", "up", "down"))


def write(path, metadata, tensors):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata) + 1), b""
    header += text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 2) + text("a") + text("bc")
    for key, value in metadata.items():
        if isinstance(value, str):
            header += text(key) + struct.pack("<I", 8) + text(value)
        else:
            header += text(key) + (
                struct.pack("<If", 6, value) if type(value) is float else struct.pack("<II", 4, value)
            )
    for name, (kind, shape, read) in tensors.items():
        data += bytes(-len(data) % 32)
        place = len(shape), *reversed(shape), NUMBERS.get(kind.name, 99), len(data)
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", *place)
        data += read().contiguous().view(torch.uint8).numpy().tobytes()
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


def sample(family="qwen3_moe"):
    return read_shards([FOLDER / f"{family}.gguf"])


def in_type(name, shape):
    """A tensor made of the sample blocks of that type, in any order, and its values."""
    kind = TYPES[NUMBERS[name]]
    blocks, known = BLOCKS[name].view(-1, kind.nbytes), BLOCKS[f"{name}.values"].view(-1, kind.weights)
    picks = torch.randint(len(blocks), (*shape[:-1], shape[-1] // kind.weights))
    return Blocks(kind, shape, lambda: blocks[picks].flatten(-2)), known[picks].flatten(-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_llama_cpp_converted_is_the_model_that_it_was_given(family, tmp_path, monkeypatch, own_plans):
    """Activations are left as they are, as on a GPU, since rounding them could change a router's choice."""
    monkeypatch.setitem(SCHEMES, "w4a8", SCHEMES["int4"])
    model, expected = hf.load(FOLDER / f"{family}.gguf", dtype=torch.float32), original(family)
    assert type(model) is type(expected) and model.state_dict().keys() == expected.state_dict().keys()
    assert all(isinstance(each, dt.Packed) for each in (*weights_of(model), model.lm_head.weight))
    for name, tensor in expected.state_dict().items():
        torch.testing.assert_close(values(model.state_dict()[name]), tensor, atol=0.003, rtol=0, msg=name)
    expected.load_state_dict({name: values(tensor) for name, tensor in model.state_dict().items()})
    tokens = some_tokens()
    torch.testing.assert_close(logits(model, tokens), logits(expected, tokens), atol=1e-3, rtol=1e-3)
    hf.save(model, tmp_path)
    assert torch.equal(logits(hf.load(tmp_path), tokens), logits(model, tokens))


@pytest.mark.parametrize("name", KEPT_TYPES)
def test_each_type_keeps_the_values_that_gguf_gives_it(name, tmp_path):
    metadata, tensors = sample()
    metadata["qwen3moe.expert_feed_forward_length"] = 512
    tensors[GATE], tensors[UP] = (in_type("Q8_0", (4, 512, 32))[0] for _ in range(2))
    tensors[DOWN], expected = in_type(name, (4, 32, 512))
    hf.save(model := hf.load(write(tmp_path / "model.gguf", metadata, tensors)), tmp_path / "again")
    for each in model, hf.load(tmp_path / "again"):
        down = each.get_parameter(f"{FIRST}.down_proj")
        assert torch.equal(values(down), expected) and down.dtype == torch.bfloat16
        assert down.buffer.nbytes == down.numel() // (2 if "4" in name else 1)
        assert form_of(down).scheme == ("mxfp4" if name == "MXFP4" else "gguf")


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K_M"])
def test_what_llama_quantize_wrote(name):
    """It is the model of the other samples."""
    if not (file := SHARED_DATA / "checkpoints" / f"{name}.gguf").exists():
        pytest.skip(f"no checkpoints/{file.name}; DNNL_TORCH_TEST_DATA names its folder")
    model = hf.load(file)
    expected = hf.load(file.with_name("ct_w8a8"), dtype=torch.float32).dequantize()
    for key, tensor in expected.state_dict().items():
        assert (values(model.state_dict()[key]) - tensor).norm() < 0.1 * tensor.norm(), key
    assert model.get_memory_footprint() < 1.1 * file.stat().st_size
    assert (model.generation_config.eos_token_id, model.generation_config.pad_token_id) == (257, 258)
    assert model.generate(some_tokens(), max_new_tokens=2, min_new_tokens=2).shape == (2, 10)


def test_a_file_in_shards_and_one_in_the_hubs_cache(tmp_path):
    (folder := tmp_path / "models--someone--tiny" / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (metadata, tensors), expected = sample(), hf.load(FOLDER / "qwen3_moe.gguf")
    first = write(folder / "m-00001-of-00002.gguf", metadata | {"split.count": 2}, dict(list(tensors.items())[::2]))
    with pytest.raises(dt.InvalidArguments, match=r"m-00002-of-00002\.gguf"):
        hf.load(first)
    write(folder / "m-00002-of-00002.gguf", {"split.count": 2}, dict(list(tensors.items())[1::2]))
    assert_same_tensors(hf.load(first), expected)
    options = {"cache_dir": tmp_path, "local_files_only": True, "revision": folder.name}
    assert_same_tensors(hf.load("someone/tiny", gguf_file=first.name, **options), expected)
    with pytest.raises(dt.InvalidArguments, match="is one of 2 files"):
        hf.load(first.rename(tmp_path / "alone.gguf"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_gate_and_an_up_of_two_types_are_dequantized_with_one_warning(family, tmp_path):
    metadata, tensors = sample(family)
    tensors[UP], expected = in_type("Q4_0", tensors[UP].shape)
    with pytest.warns(UserWarning, match="dequantizing.* 1 of Q4_0") as caught:
        gate_up, down = weights_of(hf.load(write(tmp_path / "model.gguf", metadata, tensors), dtype=torch.float32))
    assert torch.equal(gate_up.mT[:, 1::2] if family == "gpt_oss" else gate_up[:, 32:], expected)
    assert len(caught) == 1 and torch.equal(down, values(weights_of(hf.load(FOLDER / f"{family}.gguf"))[1]))


def test_another_type_is_dequantized_by_gguf_or_refused_without_it(tmp_path):
    metadata, tensors = sample()
    tensors["output.weight"], expected = in_type("Q4_1", (64, 32))
    file = write(tmp_path / "model.gguf", metadata, tensors)
    if importlib.util.find_spec("gguf") is None:
        with pytest.raises(dt.Unimplemented, match=r"1 of Q4_1.*dnnl_torch\[gguf\]"):
            hf.load(file)
    else:
        with pytest.warns(UserWarning, match="dequantizing.* 1 of Q4_1"):
            assert torch.equal(hf.load(file, dtype=torch.float32).lm_head.weight, expected)


def test_options_reach_from_pretrained():
    model = hf.load(file := FOLDER / "qwen3_moe.gguf", quantization_config={"dequantize": True})
    assert not any(isinstance(each, dt.Packed) for each in model.parameters())
    assert_same_tensors(model, hf.load(file))
    with pytest.raises(dt.InvalidArguments, match="already quantized"):
        hf.load(file, quantization_config=hf.QuantizationConfig("int4"))
    pytest.importorskip("accelerate")
    options = {"device_map": "auto", "max_memory": {"cpu": model.get_memory_footprint() * 9 // 10}}
    assert_same_tensors(hf.load(file, **options), model)


def test_a_file_of_floats_is_quantized_or_left_as_it_is(tmp_path):
    metadata, tensors = sample()
    file = write(tmp_path / "MODEL.GGUF", metadata, {name: _as_floats(each) for name, each in tensors.items()})
    expected = hf.load(FOLDER / "qwen3_moe.gguf")
    assert_same_tensors(floats := hf.load(file, quantization_config={"dequantize": True}), expected)
    assert_same_tensors(hf.load(file, quantization_config=hf.QuantizationConfig("int4")), hf.quantize(floats, "int4"))


def test_a_folder_of_files_is_refused_with_the_name_of_one():
    with pytest.raises(dt.InvalidArguments, match=r"name a file, such as .*deepseek_v2\.gguf"):
        hf.load(FOLDER)


def test_a_token_outside_the_vocabulary_is_ignored(tmp_path):
    metadata, tensors = sample()
    ids = {"padding": 2**32 - 1, "bos": 0, "eos": 5, "eot": tensors["token_embd.weight"].shape[0]}
    metadata |= {f"tokenizer.ggml.{role}_token_id": token for role, token in ids.items()}
    config = hf.load(write(tmp_path / "model.gguf", metadata, tensors)).config
    assert (config.pad_token_id, config.bos_token_id, config.eos_token_id) == (None, 0, 5)


def retyped(tensors, name):
    tensors[name] = tensors[name]._replace(type=tensors[name].type._replace(name="new"))


FAULTS = {  # What is done to the metadata and the tensors, the error, and its message.
    "no up": (lambda m, t: t.pop(UP), dt.InvalidArguments, f"lacks {UP}"),
    "no gate": (lambda m, t: t.pop(GATE), dt.InvalidArguments, f"no place .* {UP}"),
    "no down": (lambda m, t: t.pop(DOWN), dt.InvalidArguments, "lacks .*down_proj"),
    "a stray": (lambda m, t: t.update({"rope_freqs.weight": t[UP]}), dt.InvalidArguments, "no place .* rope_freqs"),
    "a further layer": (lambda m, t: t.update({DOWN.replace("0", "1"): t[DOWN]}), dt.InvalidArguments, "no place"),
    "no size": (lambda m, t: m.pop("qwen3moe.block_count"), dt.InvalidArguments, r"lacks qwen3moe\.block_count"),
    "another size": (lambda m, t: m.update({"qwen3moe.expert_count": 5}), dt.InvalidArguments, r"make up \[4, "),
    "a new type": (lambda m, t: retyped(t, DOWN), dt.Unimplemented, f"{DOWN} in GGUF's type 99"),
    "an architecture": (lambda m, t: m.update({"general.architecture": "mamba"}), dt.Unimplemented, "is mamba"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_file_that_does_not_fit_is_refused_by_name(name, tmp_path):
    (fault, error, message), contents = FAULTS[name], sample()
    fault(*contents)
    with pytest.raises(error, match=message):
        hf.load(write(tmp_path / "model.gguf", *contents))


@pytest.mark.parametrize(
    ("keep", "message"),
    [(0, "expected a little-endian GGUF"), (500, "within its header"), (-40, "truncated: .* lacks")],
)
def test_a_truncated_file_is_refused(keep, message, tmp_path):
    (file := tmp_path / "model.gguf").write_bytes((FOLDER / "qwen3_moe.gguf").read_bytes()[:keep])
    with pytest.raises(dt.InvalidArguments, match=message):
        hf.load(file)
    with pytest.raises(dt.InvalidArguments, match="there is no file"):
        hf.load(tmp_path / "absent.gguf")
