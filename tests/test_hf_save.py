"""After `save`, however it ends, `load` gives the old model or exactly the new one."""

import copy
import errno
import functools
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

import dnnl_torch as dt
from tests.checkpoints import assert_same_tensors, logits
from tests.tiny_models import experts_of, some_tokens, tiny_pair, transformers

peft = pytest.importorskip("peft")
hf = dt.hf
UNRELATED = {"tokenizer.json": b"{}", "model.fp16.safetensors": b"a variant", "pytorch_model.bin": b"an older copy"}


def mixtral(scheme=None, sharded=False, **settings):
    model = tiny_pair("mixtral", num_hidden_layers=1, **settings)[0]
    if sharded:
        model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size="24KB")
    return hf.quantize(model, scheme) if scheme else model


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    hf.save(mixtral("int4"), tmp_path / "model")
    return tmp_path / "model"


def before_each_change(patch, function):
    """Call `function` whenever a name in a folder is about to be replaced or removed."""
    for owner, name in ((Path, "replace"), (Path, "unlink"), (shutil, "rmtree")):

        def preceded(*arguments, original=getattr(owner, name), **options):  # noqa: B008
            function()
            return original(*arguments, **options)

        patch.setattr(owner, name, preceded)


@pytest.mark.parametrize(
    ("old_kind", "new_kind"),
    [(("int4", False), ("int8", False)), ((None, True), ("int4", False)), (("int4", False), (None, True))],
    ids=["whole over whole", "whole over float shards", "float shards over whole"],
)
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(old_kind, new_kind, tmp_path, monkeypatch):
    old, new, folder = mixtral(*old_kind), mixtral(*new_kind, num_experts_per_tok=1), tmp_path / "model"
    old.generation_config.max_new_tokens, new.generation_config.max_new_tokens = 5, 7
    hf.save(old, folder)
    for name, data in UNRELATED.items():
        (folder / name).write_bytes(data)
    moments = []
    with monkeypatch.context() as patch:  # A copy of the folder is what a kill at that moment would have left.
        before_each_change(patch, lambda: moments.append(shutil.copytree(folder, tmp_path / str(len(moments)))))
        hf.save(new, folder)
    assert len(moments) >= 5 and (len(list(folder.glob("model-*"))) > 1) == new_kind[1]

    for moment, expected in zip([*moments, folder], [old] + [new] * len(moments), strict=True):
        loaded = hf.load(moment)
        assert_same_tensors(loaded, expected)
        assert loaded.config.num_experts_per_tok == expected.config.num_experts_per_tok
        assert loaded.generation_config.max_new_tokens == expected.generation_config.max_new_tokens
    assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(moments[2]), new)

    hf.save(hf.load(moments[2]), moments[2])  # The next save clears up, even one of a model mapped from the litter.
    assert contents(moments[2]).keys() == {"config.json", "generation_config.json", "model.safetensors", *UNRELATED}
    assert_same_tensors(hf.load(moments[2]), new)
    assert contents(folder).items() > UNRELATED.items()
    assert b"transformers_weights" not in contents(folder)["config.json"]


def test_an_interrupt_and_then_a_failure_keep_the_model_that_had_taken_over(folder, monkeypatch):
    new, changes = mixtral("int8"), iter([False, True])

    def interrupt():
        if next(changes, False):
            raise KeyboardInterrupt

    def fill_the_disk(staging):
        (staging / "model.safetensors").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before_each_change(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        hf.save(new, folder)
    interrupted = contents(folder)
    monkeypatch.setattr(new, "save_pretrained", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        hf.save(new, folder)
    assert contents(folder) == interrupted
    assert_same_tensors(hf.load(folder), new)


def test_a_file_system_without_hard_links(folder, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    hf.save(new := mixtral("int8"), folder)
    assert_same_tensors(hf.load(folder), new)


def test_two_saves_take_turns(folder):
    first, second = mixtral("int8"), mixtral()
    other, write = threading.Thread(target=hf.save, args=(second, folder)), first.save_pretrained

    def write_and_start_the_other(staging):
        write(staging)
        other.start()
        other.join(0.5)

    first.save_pretrained = write_and_start_the_other
    hf.save(first, folder)
    other.join()
    assert_same_tensors(hf.load(folder), second)


def test_a_model_outlives_the_files_that_it_was_mapped_from(folder):
    mapped, tokens = hf.load(folder), some_tokens()
    expected = logits(mapped, tokens)
    hf.save(mixtral("int4"), folder)
    assert torch.equal(logits(mapped, tokens), expected)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_wrappers_are_looked_through(folder, process_group):
    model = mixtral()
    hf.save(torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager"), folder)
    assert_same_tensors(hf.load(folder), model)


def test_a_rank_that_writes_nothing_touches_nothing(folder, process_group, monkeypatch):
    before = contents(folder)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda *_: 1)
    hf.save(mixtral("int8"), folder)
    assert contents(folder) == before


def test_weights_that_the_user_sharded_are_refused(folder, process_group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(dt.InvalidArguments, match="is sharded across ranks"):
        hf.save(fully_shard(mixtral(), mesh=init_device_mesh("cpu", (1,))), folder)


def lora():
    return peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)


def changed(function):
    def change(model):
        function(model)
        return model

    return change


def keep_two_experts(model):
    for name in ("gate_up_proj", "down_proj"):
        weights = getattr(experts_of(model)[0], name)
        weights.data = weights.data[:2]


def as_subclass(model):
    model.__class__ = type("Mine", (type(model),), {})


UNSAVABLE = {
    "a PeftModel": (lambda model: peft.get_peft_model(model, lora()), "PEFT adapter"),
    "an added adapter": (changed(lambda model: model.add_adapter(lora())), "PEFT adapter"),
    "an injected adapter": (lambda model: peft.inject_adapter_in_model(lora(), model), "PEFT adapter"),
    "a weight without values": (changed(lambda model: model.lm_head.to("meta")), "lm_head.weight is on the meta"),
    "a subclass": (changed(as_subclass), "Mine is not a class of transformers"),
    "a further head": (changed(lambda model: model.add_module("value", torch.nn.Linear(2, 1))), "no place .* value"),
    "a layer removed": (changed(lambda model: model.model.layers.pop(0)), r"lacks .*layers\.0"),
    "experts pruned": (changed(keep_two_experts), r"of shape \[2, 32, 32\]"),
    "a part compiled": (changed(lambda m: setattr(m, "lm_head", torch.compile(m.lm_head))), "lm_head"),
}


@pytest.mark.parametrize("name", UNSAVABLE)
def test_a_model_that_would_not_load_as_it_is_is_refused(name, folder):
    (change, message), before = UNSAVABLE[name], contents(folder)
    with pytest.raises(dt.InvalidArguments, match=message):
        hf.save(change(mixtral()), folder)
    assert contents(folder) == before


def test_a_merged_adapter_is_saved(folder):
    merged = peft.get_peft_model(hf.load(folder), lora()).merge_and_unload()
    hf.save(merged, folder)
    assert_same_tensors(hf.load(folder), merged)


def test_an_adapter_in_the_folder_is_loaded_and_never_put_on_another_model(folder):
    adapted, tokens = peft.get_peft_model(hf.load(folder), lora()), some_tokens()
    adapted.save_pretrained(folder)
    before = contents(folder)
    with pytest.raises(dt.InvalidArguments, match="holds a PEFT adapter"):
        hf.save(mixtral("int4"), folder)
    assert contents(folder) == before and torch.equal(logits(hf.load(folder), tokens), logits(adapted, tokens))


def test_offloaded_weights_are_saved_but_not_over_their_own_files(tmp_path):
    hf.save(model := mixtral(), tmp_path / "a")
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    offloaded = hf.load(tmp_path / "a", device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path / "disk")
    with pytest.raises(dt.InvalidArguments, match="reads its offloaded weights from"):
        hf.save(offloaded, tmp_path / "a")
    hf.save(offloaded, tmp_path / "b")
    assert_same_tensors(hf.load(tmp_path / "b"), model)


@pytest.mark.parametrize("scheme", [None, "int4"])
def test_a_model_of_mixed_types_keeps_them(scheme, tmp_path):
    model = mixtral(scheme).bfloat16()
    model.model.norm.weight.data = torch.randn(32)
    hf.save(model, tmp_path)
    assert_same_tensors(hf.load(tmp_path), model)
    assert_same_tensors(hf.load(tmp_path, dtype=torch.float16), copy.deepcopy(model).half())
