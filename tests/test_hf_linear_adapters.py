"""LoRA on the linear layers of an optimized model in bf16, against its formula and against PEFT's own code."""

import copy

import pytest
import torch

import dnnl_torch as dt
from tests.test_hf import assert_near
from tests.tiny_models import some_tokens, tiny_pair

peft = pytest.importorskip("peft")

from peft.utils.hotswap import prepare_model_for_compiled_hotswap  # noqa: E402

from dnnl_torch import hf  # noqa: E402
from dnnl_torch.hf import linear_adapters  # noqa: E402


@pytest.fixture(autouse=True)
def on_a_cpu_too(monkeypatch):
    monkeypatch.setattr(linear_adapters, "_DEVICES", ("cuda", "cpu"))


def lora(**options):
    return peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj"], init_lora_weights=False, **options)


def plain_model(device="cpu", dtype=torch.bfloat16):
    return tiny_pair("qwen3_moe", device, hidden_size=64, num_hidden_layers=1)[1].to(dtype)


def layer_of(model):
    return model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj")


def result_and_saved_types(layer, x):
    types = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: types.add(tensor.dtype) or tensor, lambda same: same):
        return layer(x), types


ORDERS = {
    "optimized first": lambda model: peft.get_peft_model(hf.optimize(model), lora()),
    "adapted first": lambda model: hf.optimize(peft.get_peft_model(model, lora())),
    "quantized": lambda model: peft.get_peft_model(hf.quantize(hf.optimize(model), "int4", dense="int4"), lora()),
    "copied": lambda model: copy.deepcopy(peft.get_peft_model(hf.optimize(model), lora())),
}


@pytest.mark.parametrize("order", ORDERS)
def test_nothing_is_widened_and_the_factors_get_f32_gradients(order, device):
    layer = layer_of(ORDERS[order](plain_model(device)))
    leaves = torch.randn(2, 9, 64, device=device).bfloat16(), layer.lora_A.default.weight, layer.lora_B.default.weight
    result, types = result_and_saved_types(layer, leaves[0].requires_grad_())
    assert torch.float32 not in types and result.dtype is torch.bfloat16

    x, a, b = (leaf.float() for leaf in leaves)
    wanted = x @ dt.reorder(layer.base_layer.weight, out_dtype=torch.float32).T + 1.5 * x @ a.T @ b.T
    grad = torch.randn_like(result)
    have, want = ((each, *torch.autograd.grad(each, leaves, grad)) for each in (result, wanted))
    assert have[2].dtype is have[3].dtype is torch.float32
    for actual, expected in zip(have, want, strict=True):
        assert_near(actual.float(), expected.float(), 0.02)


def test_dropout_reaches_the_adapter_alone(device):
    layer = layer_of(peft.get_peft_model(hf.optimize(plain_model(device)), lora(lora_dropout=1.0)))
    x = torch.randn(9, 64, device=device).bfloat16()
    assert torch.equal(layer.train()(x), layer.base_layer(x))
    assert not torch.equal(layer.eval()(x), layer.base_layer(x))


def _two_adapters(model):
    model.add_adapter("other", lora())
    model.base_model.set_adapter(["default", "other"])


def _replace_forward(model):
    factor = layer_of(model).lora_B.default
    factor.forward = lambda thin: -torch.nn.Linear.forward(factor, thin)


LEFT_TO_PEFT = {  # Options of LoraConfig, and a change to the adapted model
    "DoRA": ({"use_dora": True}, None),
    "a bias": ({"lora_bias": True}, None),
    "a hook": ({}, lambda model: layer_of(model).lora_A.default.register_forward_hook(lambda m, x, y: 2 * y)),
    "a replaced forward": ({}, _replace_forward),
    "two adapters": ({}, _two_adapters),
    "ready for hotswapping": ({}, prepare_model_for_compiled_hotswap),
    "a learned scale": ({}, lambda model: layer_of(model).set_scale("default", torch.ones(1, requires_grad=True))),
    "disabled": ({}, lambda model: model.base_model.disable_adapter_layers()),
    "merged": ({}, lambda model: model.merge_adapter()),
}


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("case", LEFT_TO_PEFT)
def test_anything_else_has_the_bits_of_peft(case):
    options, change = LEFT_TO_PEFT[case]
    model = peft.get_peft_model(hf.optimize(plain_model()), lora(**options))
    if change:
        change(model)
    layer, x = layer_of(model), torch.randn(9, 64).bfloat16()
    assert torch.equal(layer(x), type(layer).forward.__wrapped__(layer, x))


@pytest.mark.parametrize(("prepare", "dtype"), [(hf.optimize, torch.float16), (lambda model: model, torch.bfloat16)])
def test_f16_and_other_models_stay_in_f32(prepare, dtype):
    layer = layer_of(peft.get_peft_model(prepare(plain_model(dtype=dtype)), lora()))
    assert torch.float32 in result_and_saved_types(layer, torch.randn(9, 64, dtype=dtype))[1]


def test_a_batch_may_mix_adapters():
    model, tokens = peft.get_peft_model(hf.optimize(plain_model()), lora()).eval(), some_tokens()[:1].repeat(2, 1)
    mixed = model(tokens, adapter_names=["__base__", "default"]).logits
    with model.disable_adapter():
        base = model(tokens).logits
    assert torch.equal(mixed[0], base[0]) and not torch.equal(mixed[1], base[1])


def test_generating_sees_a_step_of_training(device):
    model = peft.get_peft_model(hf.optimize(plain_model(device)), lora()).eval()
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):
        output = model.generate(some_tokens(device)[:1], eos_token_id=None, **options)
        assert_near(output.logits[-1], model(output.sequences[:, :-1]).logits[:, -1].float(), 0.05)
        layer_of(model).lora_B.default.weight.data.mul_(-30)
