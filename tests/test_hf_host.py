"""Experts that stay on the host, beside the same model on one device. Without a GPU, the CPU plays its part too."""

import contextlib
import copy
import gc
import io
import weakref
from types import SimpleNamespace

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.formats.schemes import SCHEMES
from dnnl_torch.layout.packed import tensors_of
from tests import gguf_samples
from tests.checkpoints import assert_same_tensors, logits, weights_of
from tests.decoding import SETTINGS, assert_close, assert_generates_alike, counts, prompt  # noqa: F401
from tests.published import FORMATS, write
from tests.tiny_models import experts_of, some_tokens, tiny_config, tiny_pair, transformers

from dnnl_torch import hf  # isort: skip
from dnnl_torch.hf.decode import describe  # isort: skip
from dnnl_torch.hf.host import link, memory, streaming  # isort: skip
from dnnl_torch.hf.host.placement import keep_on_host  # isort: skip

LAYERS = 3


@pytest.fixture
def traffic(monkeypatch, device):
    """Has the addresses that are pinned, and the down projection of each upload."""
    seen, begin = SimpleNamespace(pinned=set(), uploads=[], alive=weakref.WeakSet()), link.Upload.__init__
    register, unregistering = link._register, link._unregistering
    if device.type == "cpu":
        stream = SimpleNamespace(wait_stream=lambda other: None, synchronize=lambda: None)
        register, unregistering = lambda address, nbytes: True, lambda address: lambda: None
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(link, "_copy_stream", lambda device: stream)
        monkeypatch.setattr(link, "is_remote", lambda device: device.type == "cpu")
        monkeypatch.setattr(link, "capacity", lambda device: 2**30)
        monkeypatch.setattr(link, "staging", lambda nbytes: torch.zeros(nbytes, dtype=torch.uint8))

    def noting(address):
        unpin = unregistering(address)
        seen.pinned.add(address)
        return lambda: (seen.pinned.remove(address), unpin())

    def upload(self, sources, device):
        seen.uploads.append(sources["down_proj"].data_ptr() or id(sources["down_proj"]))
        seen.alive.add(self)
        begin(self, sources, device)

    monkeypatch.setattr(link, "_register", register)
    monkeypatch.setattr(link, "_unregistering", noting)
    monkeypatch.setattr(link.Upload, "__init__", upload)
    return seen


def choose(monkeypatch, way):
    monkeypatch.setattr(streaming, "_THREAD_FLOPS", 1e-9 if way == "streamed" else 1e30)


@pytest.fixture(params=["crossed", "streamed"])
def way(request, monkeypatch, traffic):
    choose(monkeypatch, request.param)
    return request.param


def split_pair(device, family="qwen3_moe", scheme=None, **settings):
    """One model twice: with its experts on the host, and whole."""
    whole, _ = tiny_pair(family, **SETTINGS.get(family, {}) | {"initializer_range": 0.1} | settings)
    whole.generation_config.eos_token_id = None
    if scheme:
        hf.quantize(whole, scheme)
    keep_on_host(split := copy.deepcopy(whole))
    return split.to(device), whole.to(device)


def layers_uploaded(traffic, model):
    places = [module.down_proj.data_ptr() or id(module.down_proj) for module in experts_of(model)]
    return [places.index(each) for each in traffic.uploads]


def assert_placed(model, device, traffic):
    on_host = {id(each) for module in experts_of(model) for each in module.parameters()}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        assert tensor.device.type == ("cpu" if id(tensor) in on_host else device.type), name
    assert all(part.data_ptr() in traffic.pinned for each in weights_of(model) for part in tensors_of(each))


def floats(family="qwen3_moe", **settings):
    return transformers.AutoModelForCausalLM.from_config(tiny_config(family, **settings))


def plain(folder):
    floats("gpt_oss").save_pretrained(folder)
    return folder, {}


def quantizing(folder):
    floats(tie_word_embeddings=True).save_pretrained(folder)
    return folder, {"quantization_config": hf.QuantizationConfig("int4", dense="int8")}


def published(folder):
    write(floats(hidden_size=64), folder, FORMATS["GPTQ"])
    return folder, {}


def gguf(folder):
    return gguf_samples.FOLDER / "gpt_oss.gguf", {"dtype": torch.float32}


@pytest.mark.parametrize("make", [plain, quantizing, published, gguf])
def test_each_format_loads_runs_both_ways_and_is_saved(make, device, traffic, tmp_path, monkeypatch, own_plans):
    monkeypatch.setitem(SCHEMES, "w4a8", SCHEMES["int4"])  # Or a CPU would round GGUF's activations, and a GPU not.
    (source, options), tokens = make(tmp_path / "source"), some_tokens()
    model, whole = hf.load(source, experts_device="cpu", device_map=device, **options), hf.load(source, **options)
    assert_placed(model, device, traffic)
    for way in ("crossed", "streamed"):
        choose(monkeypatch, way)
        torch.testing.assert_close(logits(model, tokens), logits(whole, tokens), rtol=2e-2, atol=2e-2)
        assert len(traffic.uploads) == (way == "streamed") * len(experts_of(model))
    hf.save(model, tmp_path / "again")
    assert_same_tensors(again := hf.load(tmp_path / "again", experts_device=torch.device("cpu")), whole)
    assert again.device.type == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts_device": "cuda"}, "experts_device is 'cuda'; expected 'cpu' or None"),
        ({"experts_device": "disk"}, "experts_device is 'disk'"),
        ({"experts_device": True}, "experts_device is True"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "device_map is {'model'.*expected one GPU"),
        ({"device_map": "balanced"}, "device_map is 'balanced'"),
        ({"device_map": 99}, r"device_map is 99, and PyTorch finds \d+ GPUs"),
        ({"experts_implementation": "eager"}, "experts_implementation is 'eager'"),
        ({"max_memory": {0: "1GiB"}}, "max_memory is given"),
    ],
    ids=range(8),
)
def test_bad_options_are_refused_before_anything_is_read(options, message):
    with pytest.raises(dt.InvalidArguments, match=message):
        hf.load("no/such-folder/here", **{"experts_device": "cpu"} | options)


def test_a_model_without_experts_is_refused(tmp_path):
    floats("llama").save_pretrained(tmp_path)
    with pytest.raises(dt.InvalidArguments, match="LlamaForCausalLM has no experts"):
        hf.load(tmp_path, experts_device="cpu")


def test_a_host_without_room_is_told_the_quantized_size(tmp_path, monkeypatch):
    source, options = quantizing(tmp_path)
    held = sum(each.nbytes for each in weights_of(hf.load(source, **options)))
    monkeypatch.setattr(memory, "available", lambda: held)
    monkeypatch.setattr(hf.quantizing.LoadingQuantizer, "read_weights", None)
    with pytest.raises(MemoryError, match=rf"needs .* MiB of the host's memory \({held / 2**20:.2f} MiB for the exp"):
        hf.load(source, experts_device="cpu", **options)


GROUP = {"memory.max": "900", "memory.current": "800", "memory.stat": "anon 1\nactive_file 20\ninactive_file 30"}
OLD_GROUP = {"memory.limit_in_bytes": "900", "memory.usage_in_bytes": "800", "memory.stat": "total_active_file 7"}


@pytest.mark.parametrize(
    ("line", "folder", "files", "expected"),
    [
        ("0::/a/b", "a", GROUP, 150),
        ("0::/a", "a", GROUP | {"memory.max": "max"}, 2048),
        ("3:cpu:/\n4:memory:/hidden", "memory", OLD_GROUP, 107),
    ],
    ids=["a parent's limit", "no limit", "version 1"],
)
def test_the_room_is_the_least_of_the_systems_and_each_groups(line, folder, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    assert memory.available() == float("inf")
    texts = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": line, "proc/meminfo": "MemFree: 1 kB\nMemAvailable: 2 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available() == expected


def test_conversions_leave_the_experts_on_the_host_and_their_memory_goes_with_the_model(device, traffic):
    model, _ = split_pair(device)
    assert_placed(model.to(device, torch.bfloat16), device, traffic)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert_placed(hf.quantize(model, "int8"), device, traffic)
    assert logits(model, some_tokens()).isfinite().all()
    gc.collect()
    del model
    assert not traffic.pinned


def test_memory_that_cannot_be_pinned_still_serves(device, traffic, monkeypatch):
    register = link._register
    monkeypatch.setattr(link, "_register", lambda address, nbytes: device.type == "cuda" and register(0, nbytes))
    choose(monkeypatch, "streamed")
    with pytest.warns(UserWarning, match="could not be pinned"):
        model, whole = split_pair(device)
    assert_close(logits(model, tokens := some_tokens()), logits(whole, tokens))


def test_copies_and_pickles_stream_their_own_experts(device, traffic, monkeypatch):
    choose(monkeypatch, "streamed")
    (model, whole), tokens, file = split_pair(device), some_tokens(), io.BytesIO()
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        traffic.uploads.clear()
        assert_placed(other.to(device), device, traffic)
        assert_close(logits(other, tokens), logits(whole, tokens))
        assert layers_uploaded(traffic, other) == [0, 1]
    copy.deepcopy(experts_of(model)[0], copied := {})
    assert id(experts_of(model)[1]) not in copied


def test_many_rows_are_streamed_if_the_device_has_room(device, traffic, monkeypatch):
    module = experts_of(split_pair(device, scheme="int4")[0])[0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    assert not streaming.pays(module, 2, device) and streaming.pays(module, 2**14, device)
    monkeypatch.setattr(link, "capacity", lambda device: 3 * sum(each.nbytes for each in module.parameters()))
    assert not streaming.pays(module, 2**14, device)


def test_each_layer_is_sent_while_the_one_before_runs_and_never_for_a_later_call(device, traffic, monkeypatch):
    choose(monkeypatch, "streamed")
    (model, whole), tokens, seen = split_pair(device, num_hidden_layers=LAYERS), some_tokens(), []
    for module in experts_of(model):
        module.register_forward_hook(lambda *_: seen.append((len(traffic.uploads), len(traffic.alive))))
    logits(model, tokens)
    assert seen == [(2, 1), (3, 1), (3, 0)]

    interrupting = experts_of(model)[0].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        logits(model, tokens)
    interrupting.remove()
    second, expected = experts_of(model)[1], experts_of(whole)[1]
    for module in (second, expected):
        module.down_proj.data.neg_()
    ids = torch.tensor([[0, 1]] * 16, device=device)
    inputs = torch.randn(16, 64, device=device), ids, torch.rand(16, 2, device=device)
    assert_close(second(*inputs), expected(*inputs))


def assert_same_gradients(model, whole, device):
    tokens = some_tokens(device)
    for each in (model, whole):
        each.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    trained = [pair for pair in zip(model.parameters(), whole.parameters(), strict=True) if pair[1].requires_grad]
    assert trained
    for ours, theirs in trained:
        assert ours.grad.device == ours.device
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad.cpu(), rtol=1e-2, atol=1e-4)


def test_float_experts_and_their_biases_get_their_gradients(device, way):
    assert_same_gradients(*split_pair(device, "gpt_oss"), device)


def adapted_pair(device, **settings):
    peft = pytest.importorskip("peft")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model, whole = (
        peft.get_peft_model(each, peft.LoraConfig(r=2, init_lora_weights=False, **targets)).eval()
        for each in split_pair(device, scheme="int4", **settings)
    )
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(whole))
    return model.to(device), whole  # Trainer moves a model too.


@pytest.mark.parametrize("checkpoints", [False, True])
def test_lora_trains_with_one_upload_of_each_layer_each_way(checkpoints, device, way, traffic):
    model, whole = adapted_pair(device, num_hidden_layers=LAYERS)
    assert all(each.is_cpu for name, each in model.named_parameters() if ".experts." in name)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_gradients(model, whole, device)
    assert layers_uploaded(traffic, model) == ([0, 1, 2, 2, 1, 0] if way == "streamed" else [])
    assert not traffic.alive


def test_a_compiled_block_leaves_its_graph_for_the_experts(device, traffic):
    blocks = [each.model.layers[0].mlp for each in split_pair(device, scheme="int4")]
    hidden = torch.randn(1, 3, 64, device=device)
    assert_close(torch.compile(blocks[0], backend="eager")(hidden), blocks[1](hidden))


def test_autocast_leaves_the_experts_in_their_type(device, way):
    (model, whole), tokens = split_pair(device), some_tokens(device)
    with torch.autocast(device.type, torch.bfloat16):
        loss, expected = (each(tokens, labels=tokens).loss for each in (model, whole))
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=2e-2, atol=2e-2)
    assert all(each.grad.dtype == torch.float32 and each.grad.any() for each in weights_of(model))


@pytest.mark.parametrize(
    ("family", "scheme", "step"),
    [("qwen3_moe", "int4", "fused"), ("gpt_oss", None, "fused"), ("deepseek_v3", None, "not")],
)
def test_a_decode_step_is_replayed_around_the_hosts_layers(family, scheme, step, device, traffic, counts, monkeypatch):  # noqa: F811
    choose(monkeypatch, "streamed")
    model, whole = split_pair(device, family, scheme)
    assert_generates_alike(hf.optimize(model), whole, prompt(device, padded=True))
    assert (counts.captures, counts.replays) == (1, 4)
    assert len(traffic.uploads) == len(experts_of(model))  # For the prompt alone.
    assert describe(model)[0].startswith(f"decode step: {step}") and "between the host's layers" in describe(model)[1]


def test_a_replayed_step_follows_changes_to_the_experts(device, traffic, counts):  # noqa: F811
    (model, whole), inputs = split_pair(device), prompt(device, batch=1)
    with torch.inference_mode():
        assert_generates_alike(hf.optimize(model), whole, inputs)
    for each in (model, whole):
        first, second = experts_of(each)
        first.down_proj.data.neg_()
        second.down_proj.data = second.down_proj.data * 2
    assert_generates_alike(model, whole, inputs)
    assert counts.captures == 2


def test_a_replayed_step_reads_adapters_as_they_are_trained(device, traffic, counts):  # noqa: F811
    (model, whole), inputs = adapted_pair(device), prompt(device)
    assert_generates_alike(hf.optimize(model), whole, inputs, 4)
    for each in (*model.parameters(), *whole.parameters()):
        if each.requires_grad:
            each.data.mul_(1.5)
    assert_generates_alike(model, whole, inputs, 4)
    assert counts.captures == 1
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "other"])
    assert "joins several adapters" in describe(model.eval().get_base_model())[1]
