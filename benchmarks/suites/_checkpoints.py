"""Checkpoints of a Qwen3-MoE in each published format. Their codes are random, which costs a reader nothing less."""

from __future__ import annotations

import functools
import json
import math
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import Qwen3MoeConfig

from dnnl_torch.hf.readers.ggml import TYPES

from ..models import Model

GROUP, HEAD, VOCABULARY = 128, 128, 256
BF16, F16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn

Writer = Callable[[Path, Model, int], Path]
"""Writes a model of so many layers into a folder, and gives what `hf.load` takes."""

Draw = Callable[[int, int], dict[str, Tensor]]
"""The tensors of a linear layer with N outputs and K inputs, by their names within it."""


def _codes(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """Bit 6 of each byte is clear, so that they are finite as floats of any width."""
    count = math.prod(shape) * dtype.itemsize
    words = torch.empty(-(-count // 8), dtype=torch.int64).random_()
    return (words.view(torch.uint8)[:count] & 0xBF).view(dtype).view(shape)


def _floats(n: int, k: int) -> dict[str, Tensor]:
    return {"weight": _codes(n, k, dtype=torch.int8).to(BF16) / 4096}


def _gptq(n: int, k: int, act_order: bool = False) -> dict[str, Tensor]:
    order = torch.randperm(k, generator=torch.Generator().manual_seed(0)) if act_order else torch.arange(k)
    groups = {"qzeros": _codes(k // GROUP, n // 8), "scales": _codes(k // GROUP, n, dtype=F16)}
    return groups | {"qweight": _codes(k // 8, n), "g_idx": order.int() // GROUP}


def _awq(n: int, k: int) -> dict[str, Tensor]:
    groups = {"qzeros": _codes(k // GROUP, n // 8), "scales": _codes(k // GROUP, n, dtype=F16)}
    return groups | {"qweight": _codes(k, n // 8)}


def _w4a16(n: int, k: int) -> dict[str, Tensor]:
    scales = _codes(n, k // GROUP, dtype=BF16)
    return {"weight_packed": _codes(n, k // 8), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}


def _fp8(n: int, k: int) -> dict[str, Tensor]:
    return {"weight": _codes(n, k, dtype=E4M3), "weight_scale": _codes(n, 1, dtype=BF16)}


def _nvfp4(n: int, k: int) -> dict[str, Tensor]:
    blocks = {"weight": _codes(n, k // 2, dtype=torch.uint8), "weight_scale": _codes(n, k // 16, dtype=E4M3)}
    return blocks | {"weight_scale_2": torch.ones(()), "input_scale": torch.ones(())}


def _compressed(layout: str, **weights: object) -> dict[str, object]:
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


def _config(model: Model, layers: int) -> Qwen3MoeConfig:
    return Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        dtype=BF16,
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        hidden_size=model.hidden,
        moe_intermediate_size=model.intermediate,
        num_experts=model.experts,
        num_experts_per_tok=model.top_k,
        num_attention_heads=model.hidden // HEAD,
        num_key_value_heads=model.hidden // HEAD,
    )


def _layer(model: Model, draw: Draw) -> dict[str, Tensor]:
    hidden, inner = model.hidden, model.intermediate
    linears = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    for expert in range(model.experts):
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        linears |= {f"mlp.experts.{expert}.{name}_proj": shape for name, shape in shapes.items()}
    floats = {"mlp.gate": (model.experts, hidden), "self_attn.q_norm": (HEAD,), "self_attn.k_norm": (HEAD,)}
    floats |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    tensors = {f"{path}.{name}": each for path, shape in linears.items() for name, each in draw(*shape).items()}
    return tensors | {f"{path}.weight": torch.ones(shape, dtype=BF16) for path, shape in floats.items()}


def _write_safetensors(draw: Draw, settings: dict[str, object] | None, folder: Path, model: Model, layers: int) -> Path:
    """A shard for each layer."""
    config, layer, files = _config(model, layers), _layer(model, draw), {}
    config.update({"quantization_config": settings} if settings else {})
    config.save_pretrained(folder)
    outer = {
        f"{name}.weight": _floats(VOCABULARY, model.hidden)["weight"] for name in ("model.embed_tokens", "lm_head")
    }
    shards = [outer | {"model.norm.weight": torch.ones(model.hidden, dtype=BF16)}]
    shards += [{f"model.layers.{index}.{key}": tensor for key, tensor in layer.items()} for index in range(layers)]
    for number, shard in enumerate(shards, 1):
        save_file(shard, folder / (name := f"model-{number:05}-of-{len(shards):05}.safetensors"))
        files |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


class _GgufTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: int

    @property
    def nbytes(self) -> int:
        """With the padding that aligns the next."""
        size = math.prod(self.shape) // TYPES[self.type].weights * TYPES[self.type].nbytes
        return size + -size % 32


def _gguf_tensors(model: Model, layers: int, type_name: str) -> Iterator[_GgufTensor]:
    coded = next(number for number, kind in TYPES.items() if kind.name == type_name)
    experts, hidden, inner = model.experts, model.hidden, model.intermediate
    layer = {f"attn_{name}": (hidden, hidden) for name in ("q", "k", "v", "output")}
    layer |= {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    layer |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, inner, hidden))
    layer |= {"ffn_down_exps": (experts, hidden, inner), "ffn_gate_inp": (experts, hidden)}
    shapes = {"token_embd": (VOCABULARY, hidden), "output": (VOCABULARY, hidden), "output_norm": (hidden,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    for name, shape in shapes.items():
        yield _GgufTensor(f"{name}.weight", shape, 0 if name.endswith(("norm", "gate_inp")) else coded)


def _gguf_text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def _gguf_header(model: Model, layers: int, tensors: list[_GgufTensor]) -> bytes:
    sizes = {
        "block_count": layers,
        "context_length": 4096,
        "embedding_length": model.hidden,
        "feed_forward_length": model.intermediate,
        "expert_feed_forward_length": model.intermediate,
        "expert_count": model.experts,
        "expert_used_count": model.top_k,
        "attention.head_count": model.hidden // HEAD,
        "attention.head_count_kv": model.hidden // HEAD,
        "attention.key_length": HEAD,
    }
    values = {"general.architecture": struct.pack("<I", 8) + _gguf_text("qwen3moe")}
    values |= {f"qwen3moe.{name}": struct.pack("<II", 4, size) for name, size in sizes.items()}
    values["qwen3moe.attention.layer_norm_rms_epsilon"] = struct.pack("<If", 6, 1e-6)
    values["qwen3moe.rope.freq_base"] = struct.pack("<If", 6, 1e6)
    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values)), 0
    header += b"".join(_gguf_text(name) + value for name, value in values.items())
    for tensor in tensors:
        rank = len(tensor.shape)
        header += _gguf_text(tensor.name) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.type, offset)
        offset += tensor.nbytes
    return header + bytes(-len(header) % 32)


def _write_gguf(type_name: str, folder: Path, model: Model, layers: int) -> Path:
    tensors = list(_gguf_tensors(model, layers, type_name))
    data = _codes(max(tensor.nbytes for tensor in tensors), dtype=torch.uint8).numpy()
    with (path := folder / "model.gguf").open("wb") as file:
        file.write(_gguf_header(model, layers, tensors))
        for tensor in tensors:
            file.write(data[: tensor.nbytes])
    return path


def _safetensors(draw: Draw, settings: dict[str, object] | None) -> Writer:
    return functools.partial(_write_safetensors, draw, settings)


_GROUPS = {"bits": 4, "group_size": GROUP}
FLOATS = _safetensors(_floats, None)
PUBLISHED: dict[str, Writer] = {
    "GPTQ": _safetensors(_gptq, {"quant_method": "gptq", **_GROUPS}),
    "GPTQ with act-order": _safetensors(
        functools.partial(_gptq, act_order=True), {"quant_method": "gptq", "desc_act": True, **_GROUPS}
    ),
    "AWQ": _safetensors(_awq, {"quant_method": "awq", **_GROUPS}),
    "compressed-tensors W4A16": _safetensors(_w4a16, _compressed("pack-quantized", num_bits=4, group_size=GROUP)),
    "compressed-tensors FP8": _safetensors(_fp8, _compressed("float-quantized", num_bits=8, type="float")),
    "ModelOpt NVFP4": _safetensors(_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    **{f"GGUF {name}": functools.partial(_write_gguf, name) for name in ("Q4_0", "Q4_K", "Q8_0")},
}
