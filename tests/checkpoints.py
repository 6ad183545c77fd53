"""Look into models, and edit their checkpoints."""

import json

import pytest
import torch

import dnnl_torch as dt
from tests.tiny_models import experts_of

safetensors = pytest.importorskip("safetensors.torch")
FIRST = "model.layers.0.mlp.experts"


def weights_of(model):
    return [weights for module in experts_of(model) for weights in module.parameters() if weights.ndim == 3]


def values(weights):
    return dt.reorder(weights, out_dtype=torch.float32)


def logits(model, tokens):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.cpu()


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    settings = changes.pop("settings", {})
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_tensors(folder, edit):
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_same_tensors(model, expected):
    """The same names, types and values, whether or not the experts are quantized."""
    state, wanted = model.state_dict(), expected.state_dict()
    assert {key: tensor.dtype for key, tensor in state.items()} == {key: tensor.dtype for key, tensor in wanted.items()}
    for key, tensor in wanted.items():
        assert torch.equal(_plain(state[key]), _plain(tensor)), key


def _plain(tensor):
    return (values(tensor).to(tensor.dtype) if isinstance(tensor, dt.Packed) else tensor).cpu()
