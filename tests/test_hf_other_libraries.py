"""Our experts in a model whose other layers bitsandbytes or torchao hold."""

import copy

import pytest
import torch

import dnnl_torch as dt
from tests.checkpoints import logits, values, weights_of
from tests.tiny_models import experts_of, some_tokens, tiny_config, transformers

hf = dt.hf


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def bitsandbytes(folder, **settings):
    pytest.importorskip("bitsandbytes")
    return load(folder, quantization_config=transformers.BitsAndBytesConfig(**settings))


def torchao(folder):
    scheme = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
    return load(folder, quantization_config=transformers.TorchAoConfig(scheme))


def torchao_alone(folder):
    """transformers knows nothing of it."""
    quantization, model = pytest.importorskip("torchao.quantization"), load(folder)
    quantization.quantize_(model.model, quantization.Int8WeightOnlyConfig())
    return model


LOADERS = {
    "NF4": lambda folder: bitsandbytes(folder, load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "LLM.int8": lambda folder: bitsandbytes(folder, load_in_8bit=True),
    "torchao": torchao,
    "torchao alone": torchao_alone,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    config = tiny_config("qwen3_moe", num_hidden_layers=1, hidden_size=64, head_dim=32, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path := tmp_path_factory.mktemp("floats"))
    return path


@pytest.fixture(params=LOADERS)
def make(request, folder):
    return lambda: LOADERS[request.param](folder)


def query(model):
    return model.model.layers[0].self_attn.q_proj


def twin(model, blank):
    """`blank` on transformers' own experts, with the values of the weights that we quantized in `model`."""
    for name, weights in model.named_parameters():
        if isinstance(weights, dt.Packed):
            blank.get_parameter(name).data.copy_(values(weights))
    blank.set_experts_implementation("eager")
    return blank


def assert_near(found, expected):
    """LLM.int8 rounds its inputs, so a last bit upstream may change a code."""
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("dense", [None, "int8"])
def test_each_library_keeps_its_own_layers(make, dense):
    model, tokens = make(), some_tokens()
    theirs = query(model).weight
    hf.quantize(hf.quantize(model, "int4"), "int4", dense=dense)
    assert query(model).weight is theirs and type(theirs) is not torch.nn.Parameter
    assert all(isinstance(weights, dt.Packed) for weights in weights_of(model))
    assert isinstance(model.lm_head.weight, dt.Packed) == bool(dense)
    assert_near(logits(model, tokens), logits(twin(model, make()), tokens))


@pytest.mark.parametrize("quantized", [False, True])
def test_an_optimized_model_generates_the_same(make, quantized):
    model = hf.quantize(make(), "int4") if quantized else make()
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    tokens, stock = some_tokens()[:1], twin(model, make())
    found, expected = (each.generate(tokens, **settings).logits for each in (hf.optimize(model), stock))
    assert experts_of(model)[0].config._experts_implementation == "dnnl"
    assert_near(torch.stack(found), torch.stack(expected))


@pytest.mark.parametrize("name", ["NF4", "LLM.int8", "torchao"])
def test_adapters_train_on_both_and_are_saved(name, folder, tmp_path):
    peft, tokens = pytest.importorskip("peft"), some_tokens()

    def ours():
        return hf.optimize(hf.quantize(LOADERS[name](folder), "int4"))

    def gradients(base):
        torch.manual_seed(1)
        targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        config = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
        model = peft.get_peft_model(peft.prepare_model_for_kbit_training(base), config).train()
        model(tokens, labels=tokens).loss.backward()
        return model.eval(), [each.grad for each in model.parameters() if each.requires_grad]

    (model, found), (_, expected) = gradients(ours()), gradients(twin(ours(), LOADERS[name](folder)))
    assert len(found) == 6
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)
    model.save_pretrained(tmp_path / "peft")
    assert_near(logits(peft.PeftModel.from_pretrained(ours(), tmp_path / "peft"), tokens), logits(model, tokens))
    (again := ours()).load_adapter(tmp_path / "peft")
    assert_near(logits(again, tokens), logits(model, tokens))
    again.save_pretrained(tmp_path / "transformers")
    assert (tmp_path / "transformers" / "adapter_model.safetensors").is_file()


def test_the_mixture_is_not_saved(make, tmp_path):
    model = hf.quantize(make(), "int4")
    for save in (model.save_pretrained, lambda folder: hf.save(model, folder)):
        with pytest.raises(dt.InvalidArguments, match=r"(bitsandbytes|torchao) holds model\.layers\.0\.self_attn"):
            save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_dequantizing_after_a_call_gives_the_same_model(folder):
    model, tokens = hf.quantize(LOADERS["NF4"](folder), "int4"), some_tokens()
    before = logits(model, tokens)  # Perhaps in bf16.
    assert (logits(model.dequantize(), tokens) - before).norm() < 0.02 * before.norm()


def test_dequantizing_a_copy_undoes_both(folder, tmp_path):
    model, tokens = hf.quantize(LOADERS["NF4"](folder), "int4"), some_tokens()
    floats = copy.deepcopy(model).dequantize()
    assert {type(weights) for weights in floats.parameters()} == {torch.nn.Parameter}
    hf.save(floats, tmp_path)
    # In evaluation, bitsandbytes multiplies in bf16 on a CPU that has such instructions.
    assert_near(logits(hf.load(tmp_path), tokens), logits(model.train(), tokens))
