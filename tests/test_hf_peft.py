"""Stock PEFT on experts_implementation="dnnl", against PEFT on transformers' eager experts with the same values."""

import copy

import pytest
import torch

import dnnl_torch as dt
from tests.test_hf import assert_near, assert_same_training
from tests.tiny_models import experts_of, some_tokens, tiny_pair, transformers

peft = pytest.importorskip("peft")

from peft.tuners.lora.layer import ParamWrapper  # noqa: E402

from dnnl_torch import hf  # noqa: E402

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def lora(**options):
    targets = {} if "target_modules" in options else {"target_modules": [], "target_parameters": EXPERTS}
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "init_lora_weights": False} | targets | copy.deepcopy(options))


def pair(family="qwen3_moe", device="cpu", scheme=None, dense=None, **settings):
    ours, eager = tiny_pair(family, device, **{"hidden_size": 64, "initializer_range": 0.1} | settings)
    if scheme:
        state = hf.quantize(ours, scheme, dense).state_dict()
        eager.load_state_dict({name: dt.reorder(value, out_dtype=value.dtype) for name, value in state.items()})
    return ours, eager


def adapted(models, **options):
    wrapped = []
    for model in models:
        torch.manual_seed(1)
        wrapped.append(peft.get_peft_model(model, lora(**options)).eval())
    return wrapped


def assert_same_logits(ours, eager, device="cpu"):
    tokens = some_tokens(device)
    with torch.no_grad():
        assert_near(ours(tokens).logits, eager(tokens).logits)


@pytest.fixture
def merged_by_peft(monkeypatch):
    """The parameters of our experts for which PEFT has built merged weights."""
    seen, own = [], ParamWrapper._activate_lora

    def spy(wrapper, adapters):
        if experts_of(base := wrapper.get_base_layer()) and base.config._experts_implementation == "dnnl":
            seen.append(wrapper.parameter_name)
        return own(wrapper, adapters)

    monkeypatch.setattr(ParamWrapper, "_activate_lora", spy)
    return seen


@pytest.fixture
def fused(merged_by_peft, monkeypatch):
    monkeypatch.delattr("dnnl_torch.hf.experts._unfused")
    yield
    assert not merged_by_peft


CASES = {  # Arguments of `pair`, and of LoraConfig
    "floats": ({}, {}),
    "one projection": ({"scheme": "int8"}, {"target_parameters": EXPERTS[1:]}),
    "rsLoRA and a rank of its own": ({}, {"use_rslora": True, "rank_pattern": {"experts.down_proj": 5}}),
    "transposed, biased and mxfp4": ({"family": "gpt_oss", "scheme": "mxfp4"}, {}),
    "no gate": ({"family": "nemotron_h"}, {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    "all-linear": ({"scheme": "int4"}, {"target_modules": "all-linear"}),
    "seven names, dense layers quantized": ({"scheme": "int4", "dense": "int4"}, {"target_modules": SEVEN}),
}


@pytest.mark.parametrize("case", CASES)
def test_training_is_fused_and_matches_peft(case, device, fused):
    settings, options = CASES[case]
    models = adapted(pair(device=device, **settings), **options)
    for _ in range(2):
        assert_same_training(*models, device)
        for model in models:
            torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()


@pytest.mark.parametrize(("activation", "rank"), [("laplace", 2), ("silu", 513)])
def test_an_unknown_gate_or_a_huge_rank_runs_on_grouped_gemms(activation, rank, device, merged_by_peft):
    assert_same_training(*adapted(pair("mixtral", device, "int4", hidden_act=activation), r=rank), device)
    assert not merged_by_peft


def test_a_bias_is_left_to_peft(merged_by_peft):
    assert_same_training(*adapted(pair("gpt_oss"), target_parameters=[*EXPERTS, "experts.down_proj_bias"]), "cpu")
    assert set(merged_by_peft) == {"down_proj_bias"}


def test_a_replaced_forward_is_left_to_peft(merged_by_peft):
    ours, eager = pair()
    for experts in experts_of(ours):
        experts.forward = lambda hidden, ids, weights, own=experts.forward: own(hidden, ids, weights)
    assert_same_training(*adapted((ours, eager)), "cpu")
    assert set(merged_by_peft) == {"gate_up_proj", "down_proj"}


def test_under_a_device_map(fused):
    hooks = pytest.importorskip("accelerate.hooks")
    ours, eager = pair(scheme="int4")
    for experts in experts_of(ours):
        hooks.add_hook_to_module(experts, hooks.ModelHook())
    assert_same_training(*adapted((ours, eager)), "cpu")


def test_several_adapters_and_none(device, fused):
    ours, eager = models = adapted(pair(device=device, scheme="int4"))
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("second", lora(r=3, lora_alpha=1))
        model.add_adapter("attention", lora(target_modules=["q_proj"]))
    for active in (["second"], ["default", "second"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_same_training(ours, eager, device)
    with ours.disable_adapter(), eager.disable_adapter():
        assert_same_logits(ours, eager, device)
    for model in models:
        model.set_adapter("attention")
    assert_same_logits(ours, eager, device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_the_routers_loss(reentrant, fused):
    tokens, gradients = some_tokens(), []
    for model in adapted(pair(scheme="int4", router_aux_loss_coef=1.0), target_modules="all-linear"):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.train()(tokens, labels=tokens, output_router_logits=True, use_cache=False).loss.backward()
        gradients.append([p.grad for p in model.parameters() if p.requires_grad])
    for actual, expected in zip(*gradients, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("way", ["autocast", "bf16 model", "f16 factors"])
def test_16_bits(way, device, fused):
    ours, eager = pair(device=device, scheme="int8", num_experts_per_tok=4)  # Rounding cannot change the routing.
    ours, eager = adapted((ours if way == "autocast" else ours.bfloat16(), eager))
    eager.load_state_dict({name: p for name, p in ours.named_parameters() if p.requires_grad}, strict=False)
    if way == "f16 factors":
        for parameter in filter(lambda p: p.requires_grad, ours.parameters()):
            parameter.data = parameter.data.half()
    tokens = some_tokens(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=way == "autocast"):
        loss = ours(tokens, labels=tokens).loss
    (loss + eager(tokens, labels=tokens).loss).backward()
    for actual, expected in zip(ours.parameters(), eager.parameters(), strict=True):
        if expected.requires_grad:
            assert_near(actual.grad.float(), expected.grad, 0.1)


def test_compiles_to_one_graph(fused):
    ours, eager = adapted(pair("mixtral", num_hidden_layers=1))
    assert_same_training(ours, eager, "cpu", torch.compile(ours, fullgraph=True, backend="aot_eager"))


def test_adapter_files_go_both_ways(tmp_path, fused):
    ours, eager = pair(scheme="int4")
    for source, target in ((ours, eager), (eager, ours)):
        (trained,) = adapted([copy.deepcopy(source)])
        trained.save_pretrained(tmp_path)
        assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(target), tmp_path), trained)
        (plain := copy.deepcopy(target)).load_adapter(str(tmp_path))
        assert_same_logits(plain, trained)


def test_add_adapter_of_transformers_and_quantizing_afterwards(fused):
    ours, eager = pair()
    for model in (ours, eager):
        torch.manual_seed(1)
        model.add_adapter(lora())
    state = hf.quantize(ours, "int4").state_dict()
    eager.load_state_dict({name: dt.reorder(value, out_dtype=value.dtype) for name, value in state.items()})
    assert_same_training(ours, eager, "cpu")


def quantized_names(model):
    return {name.split(".")[-2] for name, p in model.named_parameters() if isinstance(p, dt.Packed)}


@pytest.mark.parametrize(
    ("dense", "options", "left"),
    [
        (None, {"target_parameters": EXPERTS[1:]}, set()),
        ("int8", {}, {"q_proj", "k_proj", "v_proj", "o_proj", "embed_tokens"}),
        ("int8", {"target_modules": ["q_proj", "k_proj"]}, {"v_proj", "o_proj", "experts", "embed_tokens"}),
    ],
)
def test_merging_gives_floats_that_can_be_saved(dense, options, left, device, tmp_path):
    ours, eager = adapted(pair(device=device, scheme="int4", dense=dense, tie_word_embeddings=True), **options)
    merged = ours.merge_and_unload(safe_merge=bool(dense))
    assert quantized_names(merged) == left and merged.config.tie_word_embeddings
    assert_same_logits(merged, eager, device)
    hf.save(merged, tmp_path)
    assert_same_logits(hf.load(tmp_path).to(device), eager, device)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_merging_into_a_tied_weight_changes_that_layer_alone(target):
    ours, eager = adapted(pair(scheme="int4", dense="int8", tie_word_embeddings=True), target_modules=[target])
    assert_same_logits(merged := ours.merge_and_unload(), eager)
    assert not merged.config.tie_word_embeddings


def test_unloading_keeps_the_quantized_weights_and_unmerging_their_values():
    ours, eager = adapted(pair(scheme="int4"))
    assert quantized_names(copy.deepcopy(ours).unload()) == {"experts"}
    ours.merge_adapter()
    assert_same_logits(ours, eager)
    ours.unmerge_adapter()
    assert_same_logits(ours, eager)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj"], "use_dora": True}, "use_dora=True computes with Linear.weight"),
        ({"target_modules": ["q_proj"], "init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["q_proj"], "init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"target_parameters": ["q_proj.weight"]}, "name its layer in target_modules"),
    ],
)
def test_what_needs_the_values_of_a_quantized_weight_is_refused_by_name(options, message):
    with pytest.raises(dt.Unimplemented, match=message):
        peft.get_peft_model(pair(scheme="int4", dense="int4")[0], lora(**options))


def test_trainer_resumes_to_the_same_bits(tmp_path, fused):
    pytest.importorskip("accelerate")
    base, data = pair(scheme="int4")[0], [{"input_ids": row, "labels": row} for row in some_tokens().repeat(2, 1)]

    def train(checkpoint=None):
        options = {"per_device_train_batch_size": 1, "max_steps": 4, "save_steps": 2, "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **options)
        (model,) = adapted([copy.deepcopy(base)], task_type="CAUSAL_LM")
        transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        return peft.get_peft_model_state_dict(model)

    whole, untrained = train(), peft.get_peft_model_state_dict(adapted([copy.deepcopy(base)])[0])
    torch.testing.assert_close(train(str(tmp_path / "checkpoint-2")), whole, rtol=0, atol=0)
    assert not any(torch.equal(whole[name], untrained[name]) for name in whole)


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}],
    ids=str,
)
def test_a_quantized_head_is_trained_and_saved(options, tmp_path):
    base, _ = pair(scheme="int4", dense="int4")
    [model], tokens = adapted([copy.deepcopy(base)], **options), some_tokens()
    before = model(tokens, labels=tokens).loss
    before.backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1).step()
    assert model(tokens, labels=tokens).loss < before
    model.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path), model)


@pytest.mark.parametrize("tied", [False, True])
def test_tokens_of_a_quantized_embedding_and_head_are_trained(tied, tmp_path):
    bases, tokens = pair(scheme="int4", dense="int8", tie_word_embeddings=tied), some_tokens()
    rows = tokens[0, :3].unique().tolist()
    options = {"target_modules": ["q_proj"], "trainable_token_indices": rows if tied else {"lm_head": rows}}
    ours, eager = adapted(copy.deepcopy(bases), **options)
    for model in (ours, eager):
        model(tokens, labels=tokens).loss.backward()
        torch.optim.SGD([each for name, each in model.named_parameters() if "tokens_delta" in name], 1).step()
    assert isinstance(ours.get_output_embeddings().token_adapter.base_layer.weight, dt.Packed)
    assert_same_logits(ours, eager)
    ours.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(bases[0], tmp_path), eager)
    hf.save(ours.merge_and_unload(), tmp_path / "merged")
    assert_same_logits(hf.load(tmp_path / "merged"), eager)


def test_a_model_that_merging_left_in_floats_is_saved_as_one(tmp_path):
    [model] = adapted(pair(scheme="int4")[:1])
    hf.save(merged := model.merge_and_unload(), tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_same_logits(hf.load(tmp_path), merged)
