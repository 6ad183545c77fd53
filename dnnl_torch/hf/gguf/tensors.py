"""Undo what llama.cpp's converter did to the tensors. Rows of blocks can be moved as they are, so codes survive it."""

from __future__ import annotations

import importlib
import importlib.util
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ...core.errors import InvalidArguments, Unimplemented
from ..entries import Entry
from ..readers.ggml import TYPES, UP
from .architectures import OUTER_NAMES, Architecture
from .file import Blocks

_F32 = TYPES[0]
_IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")


def model_tensors(
    found: Mapping[str, Blocks], architecture: Architecture, config: PreTrainedConfig
) -> dict[str, Entry]:
    """By the model's names. A quantized weight is bytes, and its name ends as the reader `Ggml` expects."""
    tensors = _with_known_types(found)
    entries: dict[str, Entry] = {}
    for name in list(tensors):
        if ".ffn_gate_exps." in name:
            gate, up = tensors.pop(name), _take(tensors, name.replace("gate", "up"))
            both, joined = name.replace("gate", "gate_up"), _gate_and_up(name, gate, up, architecture.is_transposed)
            if gate.type.read and len(gate.shape) == 3:  # The reader joins them as it goes, which saves a copy of both.
                key = f"{_model_name(both, architecture)}.{gate.type.name}"
                entries |= {key: _bytes(gate), key + UP: _bytes(up)}
            else:
                tensors[both] = joined
        elif ".attn_k_b." in name:
            keys, values = tensors.pop(name), _take(tensors, name.replace("k_b", "v_b"))
            tensors.setdefault(name.replace("k_b", "kv_b"), _keys_and_values(name, keys, values))
        elif ".ffn_gate_inp_shexp." in name and len(tensors[name].shape) == 1:
            tensors[name] = _moved(tensors[name], (1, *tensors[name].shape), lambda row: row[None])
        elif architecture.pairs_rotary and re.search(r"\.attn_[qk]\.", name):
            heads = config.num_attention_heads if ".attn_q." in name else config.num_key_value_heads
            tensors[name] = _in_halves(name, tensors[name], heads)

    for name, tensor in tensors.items():
        key = _model_name(name, architecture)
        if tensor.type.read and len(tensor.shape) > 1:
            entries[f"{key}.{tensor.type.name}"] = _bytes(tensor)
            continue
        tensor = _as_floats(tensor)
        if architecture.is_transposed and len(tensor.shape) == 3:
            groups, outputs, inputs = tensor.shape
            tensor = _moved(tensor, (groups, inputs, outputs), lambda values: values.mT.contiguous())
        entries[key] = Entry(tensor.type.dtype, tensor.shape, tensor.read)
    return entries


def _bytes(tensor: Blocks) -> Entry:
    *rows, inputs = tensor.shape
    return Entry(torch.uint8, (*rows, inputs // tensor.type.weights * tensor.type.nbytes), tensor.read)


def _model_name(name: str, architecture: Architecture) -> str:
    match = _IN_LAYER.fullmatch(name)
    prefix, own, names = (
        (f"model.layers.{match[1]}.", match[2], architecture.names) if match else ("", name, OUTER_NAMES)
    )
    module, _, part = own.rpartition(".")
    if own in names:
        return prefix + names[own]
    if module not in names:
        raise InvalidArguments(f"the model has no place for the GGUF file's {name}")
    if module.endswith("_exps"):  # The experts' weights are parameters of one module.
        return prefix + names[module] + ("" if part == "weight" else f"_{part}")
    return f"{prefix}{names[module]}.{part}"


def _take(tensors: dict[str, Blocks], name: str) -> Blocks:
    if name not in tensors:
        raise InvalidArguments(f"the GGUF file lacks {name}")
    return tensors.pop(name)


def _moved(tensor: Blocks, shape: tuple[int, ...], move: Callable[[Tensor], Tensor]) -> Blocks:
    return Blocks(tensor.type, shape, lambda: move(tensor.read()))


def _as_floats(tensor: Blocks) -> Blocks:
    kind = tensor.type
    if kind.dtype:
        return tensor

    def read() -> Tensor:
        data = tensor.read()
        if kind.read:
            return kind.rows([data], [math.prod(data.shape[:-1])]).values(torch.float32).view(tensor.shape)
        gguf = importlib.import_module("gguf")
        return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind.name]))

    return Blocks(_F32, tensor.shape, read)


def _with_known_types(tensors: Mapping[str, Blocks]) -> dict[str, Blocks]:
    """The types that we cannot hold become floats, and so do a gate and an up that differ in type."""

    def is_held(name: str, tensor: Blocks) -> bool:
        partner = re.sub(r"(gate|up)_exps", lambda match: "up_exps" if match[1] == "gate" else "gate_exps", name)
        return bool(tensor.type.dtype or (tensor.type.read and tensors.get(partner, tensor).type == tensor.type))

    others = {name: tensor for name, tensor in tensors.items() if not is_held(name, tensor)}
    listed = ", ".join(f"{count} of {kind}" for kind, count in Counter(t.type.name for t in others.values()).items())
    if any(not tensor.type.read for tensor in others.values()) and importlib.util.find_spec("gguf") is None:
        raise Unimplemented(f"the GGUF file has tensors to dequantize ({listed}): pip install 'dnnl_torch[gguf]'")
    if others:
        warnings.warn(f"dequantizing some of the GGUF file's tensors, which cannot be held: {listed}", stacklevel=2)
    return {name: _as_floats(tensor) if name in others else tensor for name, tensor in tensors.items()}


def _gate_and_up(name: str, gate: Blocks, up: Blocks, interleaved: bool) -> Blocks:
    """Weights [G, N, K], or biases [G, N]."""
    if gate.shape != up.shape or len(gate.shape) < 2:
        raise InvalidArguments(f"the GGUF file's {name} has shape {list(gate.shape)}, and its up {list(up.shape)}")
    groups, outputs, *inputs = gate.shape

    def read() -> Tensor:
        return torch.stack((gate.read(), up.read()), 2 if interleaved else 1).flatten(1, 2)

    return Blocks(gate.type, (groups, 2 * outputs, *inputs), read)


def _keys_and_values(name: str, keys: Blocks, values: Blocks) -> Blocks:
    """DeepSeek's kv_b, from [heads, rank, channels] and [heads, channels, rank]. Their blocks cross, so in floats."""
    if len(keys.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise InvalidArguments(f"the GGUF file's {name} has shape {list(keys.shape)}, and its v_b {list(values.shape)}")
    heads, rank, channels = keys.shape

    def read() -> Tensor:
        return torch.cat((_as_floats(keys).read().mT, _as_floats(values).read()), 1).flatten(0, 1).float()

    return Blocks(_F32, (heads * (channels + values.shape[1]), rank), read)


def _in_halves(name: str, tensor: Blocks, heads: int) -> Blocks:
    if heads < 1 or tensor.shape[0] % (2 * heads):
        raise InvalidArguments(f"the GGUF file's {name} has {tensor.shape[0]} rows, for {heads} heads")
    return _moved(tensor, tensor.shape, lambda rows: rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2))
