"""hf.optimize: a prompt's attention runs on our kernel where that gives the same sooner, and nowhere else."""

import copy
import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import dnnl_torch as dt
from dnnl_torch.backends.cpu import attention_gains, isa
from tests.test_hf_optimize import FOR_GENERATING, pair
from tests.tiny_models import VOCABULARY, families, tiny_config, transformers

# isort: split
from dnnl_torch import hf
from dnnl_torch.hf.shortcuts import attention

pytestmark = pytest.mark.skipif(not attention_gains.LEAST_ROWS, reason="this CPU keeps PyTorch's attention")

TOKENS, LAYERS = 40, 2
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 128}
MODELS = {
    "granitemoe": GROUPED | {"attention_multiplier": 0.1},
    "mixtral": GROUPED | {"sliding_window": 7},
    "gpt_oss": GROUPED | {"sliding_window": 7},
}


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """The implementation of each call of `attend_prompt` that gave a result."""
    found, operator = [], attention.attend_prompt

    def noting(*arguments, **options):
        result = operator(*arguments, **options)
        found.append(dt.explain(operator, *arguments, **options).impl)
        return result

    monkeypatch.setattr(attention, "attend_prompt", noting)
    with torch.no_grad():
        yield found


def kernels(count):
    return [f"{isa.usable_families()[0]}:attend_prompt"] * count


@functools.cache
def _pair(family):
    return pair(family, **MODELS[family])


def models(family="granitemoe"):
    return copy.deepcopy(_pair(family))


def prompt(count=TOKENS):
    return torch.randint(3, VOCABULARY, (2, count))


def padding(hidden):
    mask = torch.ones(2, TOKENS, dtype=torch.long)
    mask[0, hidden] = 0
    return mask


def assert_same(run, ours, stock, tolerance=2e-4):
    results = []
    for model in ours, stock:
        torch.manual_seed(1)
        results.append(run(model))
    assert_close(*results, rtol=tolerance, atol=tolerance)


def _two_turns(model):
    tokens, mask = prompt(), padding(slice(15, 22))
    first = model(tokens[:, :20], attention_mask=mask[:, :20])
    return model(tokens[:, 20:], mask, None, first[1]).logits


def _static_cache(model):
    return model(prompt(), None, None, transformers.StaticCache(model.config, 64)).logits


def _packed(model):
    return model(prompt(), position_ids=(torch.arange(TOKENS) % 25).expand(2, -1), use_cache=False).logits


def _generating(model):
    return model.generate(prompt(), attention_mask=padding(slice(5)), max_new_tokens=3, do_sample=False)


PROMPTS = {
    "plain": (lambda model: model(prompt()).logits, 1),
    "padded": (lambda model: model(prompt(), attention_mask=padding(slice(9))).logits, 1),
    "two turns": (_two_turns, 2),
    "static cache": (_static_cache, 1),
    "packed": (_packed, 1),
    "hidden states": (lambda model: model(prompt(), output_hidden_states=True).hidden_states, 1),
    "generating": (_generating, 1),
}


@pytest.mark.parametrize("kind", PROMPTS)
@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_runs_on_the_kernel_and_equals_stock(name, kind, served):
    run, calls = PROMPTS[kind]
    assert_same(run, *_pair(name))
    assert served == kernels(calls * LAYERS)


@pytest.mark.parametrize("name", ["deepseek_v3", "jamba"], ids=["narrower values", "no rotary embedding"])
def test_other_forms_of_attention(name, served):
    settings = FOR_GENERATING.get(name, {"v_head_dim": 8})
    assert_same(lambda model: model(prompt(64)).logits, *pair(name, **settings))
    assert served and served == kernels(len(served))


@pytest.mark.slow
@pytest.mark.parametrize("name", families())
def test_every_family_equals_stock_on_a_long_prompt(name):
    def run(model):
        mask = torch.arange(64) >= torch.tensor([[0], [5]])
        return [model(prompt(64), attention_mask=each, use_cache=False)[0] for each in (None, mask)]

    assert_same(run, *pair(name, **FOR_GENERATING.get(name, {})), tolerance=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_types_are_left_to_pytorch_only_with_amx(dtype, served, monkeypatch):
    model, tokens = models()[0].to(dtype), prompt()
    results = []
    for features in {"avx512_bf16"}, {"amx_bf16"}:
        monkeypatch.setattr(isa, "FEATURES", isa.FEATURES - {"avx512_bf16", "amx_bf16"} | features)
        hook = model.model.layers[0].self_attn.register_forward_hook(lambda _, __, y: results.append(y[0].float()))
        model(tokens)
        hook.remove()
        assert served == kernels(LAYERS)
    assert (results[0] - results[1]).norm() <= 2 * torch.finfo(dtype).eps * results[1].norm()
    assert "matrix instructions" in dt.explain(hf.optimize, model).declined["GraniteMoeAttention"][0]


def _gradients(model):
    with torch.enable_grad():
        return torch.autograd.grad(model(prompt()).logits.square().mean(), model.model.embed_tokens.weight)


def _dropout(model):
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    return model.train()(prompt()).logits


def _within(context):
    def run(model):
        with context():
            return model(prompt()).logits

    return run


def _weights_by_hook(model):
    weights = []
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(lambda _, __, result: weights.append(result[1]))
    model(prompt())
    return weights


def _weights_by_setting(model):
    model.config.output_attentions = True
    return model(prompt()).attentions


def _module_alone(model):
    hidden = torch.randn(2, TOKENS, 32)
    tables = model.model.rotary_emb(hidden, torch.arange(TOKENS)[None])
    return model.model.layers[0].self_attn(hidden, tables, torch.zeros(2, 1, TOKENS, TOKENS))


def _gradient_of_sinks_alone(model):
    sinks = model.requires_grad_(False).model.layers[0].self_attn.sinks.requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(model(prompt()).logits.square().mean(), sinks)


def _eager(model):
    model.set_attn_implementation("eager")
    return model(prompt(), output_attentions=True).attentions


def _biased(model):
    return model(prompt(), attention_mask=torch.randn(2, 1, TOKENS, TOKENS)).logits


LEFT = {
    "gradients": ("granitemoe", _gradients),
    "dropout": ("granitemoe", _dropout),
    "eager": ("granitemoe", _eager),
    "a short prompt": ("granitemoe", lambda model: model(prompt(2)).logits),
    "f64": ("granitemoe", lambda model: model.model.layers[0].self_attn.double()(*_wide_inputs(model))[0]),
    "a bias for a mask": ("granitemoe", _biased),
    "a mask for each head": ("granitemoe", lambda m: m(prompt(), torch.rand(2, 4, TOKENS, TOKENS) < 0.5).logits),
    "an option that we do not know": (
        "granitemoe",
        lambda m: m(prompt(), position_bias=torch.randn(1, 4, TOKENS, TOKENS)).logits,
    ),
    "a dispatch mode": ("granitemoe", _within(lambda: FlopCounterMode(display=False))),
    "a chosen kernel of PyTorch": ("granitemoe", _within(lambda: sdpa_kernel(SDPBackend.MATH))),
    "sinks and a bias for a mask": ("gpt_oss", _biased),
    "sinks and their gradient": ("gpt_oss", _gradient_of_sinks_alone),
    "weights by argument": ("gpt_oss", lambda model: model(prompt(), output_attentions=True).attentions),
    "weights by setting": ("gpt_oss", _weights_by_setting),
    "weights by hook": ("gpt_oss", _weights_by_hook),
    "weights of the module alone": ("gpt_oss", _module_alone),
}


def _wide_inputs(model):
    hidden = torch.randn(2, TOKENS, 32, dtype=torch.float64)
    return hidden, model.model.rotary_emb(hidden, torch.arange(TOKENS)[None]), None


@pytest.mark.filterwarnings("ignore:dnnl_torch runs rotate")
@pytest.mark.parametrize("case", LEFT)
def test_what_the_kernel_cannot_honour_takes_the_models_own_path(case, served):
    name, run = LEFT[case]
    assert_same(run, *models(name))
    assert served == []


def test_autocast_takes_the_models_own_path(served):
    _within(lambda: torch.autocast("cpu"))(_pair("granitemoe")[0])
    assert served == []


def test_soft_capping_takes_the_models_own_path(served):
    config = tiny_config("gemma2", **GROUPED, attn_logit_softcapping=0.5)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert_same(lambda model: model(prompt()).logits, hf.optimize(copy.deepcopy(stock)), stock)
    assert served == []


def _doubled(own):
    @functools.wraps(own)
    def patch(*arguments, **options):
        result = own(*arguments, **options)
        return 2 * result if torch.is_tensor(result) else (2 * result[0], None)

    return patch


@pytest.mark.parametrize("place", ["registry", "PyTorch", "family"])
def test_a_patch_of_attention_is_honoured(place, served, monkeypatch):
    ours, stock = _pair("gpt_oss" if place == "family" else "granitemoe")
    table, name = {
        "registry": (transformers.AttentionInterface._global_mapping, "sdpa"),
        "PyTorch": (vars(torch.nn.functional), "scaled_dot_product_attention"),
        "family": (vars(transformers.models.gpt_oss.modeling_gpt_oss), "eager_attention_forward"),
    }[place]
    ours(prompt())
    monkeypatch.setitem(table, name, _doubled(table[name]))
    assert_same(lambda model: model(prompt()).logits, ours, stock)
    assert served == kernels(LAYERS)


def test_under_the_override_the_profiler_and_a_default_device(served):
    ours, stock = _pair("granitemoe")
    for context in dt.override, torch.autograd.profiler.profile, lambda: torch.device("cpu"):
        assert_same(_within(context), ours, stock)
    assert served == kernels(3 * LAYERS)


def test_explain_names_the_kernel_and_the_setting_stays(served):
    for name, setting in ("granitemoe", "sdpa"), ("gpt_oss", "eager"):
        ours, _ = _pair(name)
        module = type(ours.model.layers[0].self_attn).__name__
        assert (module, "attend_prompt", f"({LAYERS})") in dt.explain(hf.optimize, ours).kernels
        assert ours.config._attn_implementation == setting


def test_a_model_that_becomes_eligible_later_needs_no_second_call(served):
    ours, stock = pair("jamba", attn_implementation="eager", **FOR_GENERATING["jamba"])
    ours.set_attn_implementation("sdpa")
    assert_same(lambda model: model(prompt(64)).logits, ours, stock)
    assert served == kernels(1)
