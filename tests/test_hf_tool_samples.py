"""Checkpoints that the formats' own tools wrote, against the values that those tools give them."""

import re

import pytest
import torch

import dnnl_torch as dt
from tests import published
from tests.checkpoints import assert_same_tensors, logits, safetensors, values
from tests.tiny_models import some_tokens, transformers
from tests.tool_samples import FOLDER, SAMPLES


def as_published(family, tensors):
    """llmcompressor gives the experts of Mixtral and Granite other names than their float checkpoints have."""
    if family == "mixtral":
        names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
        return {re.sub("|".join(names), lambda match: names[match[0]], key): each for key, each in tensors.items()}
    if family != "granitemoe":
        return tensors
    moe = "model.layers.0.block_sparse_moe"
    gate, up, down = (
        torch.stack([tensors.pop(f"{moe}.experts.{expert}.{name}_proj.weight") for expert in range(4)])
        for name in ("gate", "up", "down")
    )
    return tensors | {f"{moe}.input_linear.weight": torch.cat((gate, up), 1), f"{moe}.output_linear.weight": down}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_keeps_its_codes_and_has_its_tools_values(name):
    model, tokens = dt.hf.load(FOLDER / name, dtype=torch.float32), some_tokens()
    stored, theirs = (safetensors.load_file(FOLDER / name / f"{file}.safetensors") for file in ("model", "values"))
    floats = {key: tensor for key, tensor in stored.items() if f"{key.rpartition('.')[0]}.weight" not in theirs}
    expected = published.with_values(model.config, as_published(SAMPLES[name][0], floats | theirs))
    # The tools round to 16 bits, some after rounding the scales too. A wrong code or zero point is off by far more.
    rounding = max(torch.finfo(each.dtype).eps for each in theirs.values())
    packed = {key: weights for key, weights in model.named_parameters() if isinstance(weights, dt.Packed)}
    assert sum(weights.numel() for weights in packed.values()) == sum(each.numel() for each in theirs.values())
    for key, weights in packed.items():
        torch.testing.assert_close(values(weights), expected.get_parameter(key).data, rtol=rounding, atol=0, msg=key)
    found, wanted = logits(model, tokens), logits(expected, tokens)
    assert (found - wanted).norm() < (0.15 if "fp8" in name else 0.02) * wanted.norm()  # fp8 rounds its inputs too.


@pytest.mark.parametrize("name", ["llmcompressor_w4a16_asym", "llmcompressor_mxfp4"])
def test_renamed_experts_are_dequantized_and_saved_for_stock_transformers(name, tmp_path):
    floats = dt.hf.load(FOLDER / name, quantization_config={"dequantize": True})
    floats.save_pretrained(tmp_path)
    assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), dt.hf.load(FOLDER / name))


def test_the_sample_with_act_order_has_an_order():
    experts = dt.hf.load(FOLDER / "gptqmodel_act_order").model.layers[0].mlp.experts
    assert (experts.gate_up_proj.permutation.flatten(1).diff() < 0).any()
