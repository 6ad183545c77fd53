"""For each of llama.cpp's architectures, the transformers model, its settings and the names of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import transformers
from transformers import PreTrainedConfig

from ...core.errors import InvalidArguments, Unimplemented
from .file import Contents, Metadata

Settings = dict[str, object]

OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
# Within a layer.
_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}

# Ours for theirs. A key that starts with a dot follows the architecture's name.
_REQUIRED = {
    "num_hidden_layers": ".block_count",
    "hidden_size": ".embedding_length",
    "intermediate_size": ".feed_forward_length",
    "max_position_embeddings": ".context_length",
    "num_attention_heads": ".attention.head_count",
    "num_key_value_heads": ".attention.head_count_kv",
    "rms_norm_eps": ".attention.layer_norm_rms_epsilon",
    "num_experts_per_tok": ".expert_used_count",
}
_ROPE = {
    "rope_theta": ".rope.freq_base",
    "rope_type": ".rope.scaling.type",
    "factor": ".rope.scaling.factor",
    "original_max_position_embeddings": ".rope.scaling.original_context_length",
    "attention_factor": ".rope.scaling.yarn_attn_factor",
    "beta_fast": ".rope.scaling.yarn_beta_fast",
    "beta_slow": ".rope.scaling.yarn_beta_slow",
    "truncate": ".rope.scaling.yarn_truncate",
}


class _Header(NamedTuple):
    """A file's values, with the architecture's name taken off the keys."""

    values: Metadata
    contents: Contents

    def required(self, **keys: str) -> Settings:
        if missing := [key for key in keys.values() if key not in self.values]:
            raise InvalidArguments(f"the GGUF file lacks {self.values['general.architecture']}{missing[0]}")
        return self.optional(**keys)

    def optional(self, **keys: str) -> Settings:
        return {name: self.values[key] for name, key in keys.items() if key in self.values}

    def rope(self, **defaults: object) -> Settings:
        rope = {"rope_theta": 10000.0} | defaults | self.optional(**_ROPE)
        if (kind := rope.pop("rope_type", "none")) not in ("none", "linear", "yarn"):
            raise Unimplemented(f"the GGUF file scales its rotary embedding by {kind}; linear and yarn are read")
        if kind == "none":
            return {"rope_parameters": {"rope_type": "default", "rope_theta": rope["rope_theta"]}}
        return {"rope_parameters": rope | {"rope_type": kind}}

    def token(self, role: str, vocabulary: int) -> int | None:
        """llama.cpp ignores an id outside the vocabulary, so files that have one are in use."""
        token = self.values.get(f"tokenizer.ggml.{role}_token_id")
        return token if isinstance(token, int) and 0 <= token < vocabulary else None

    def has(self, name: str) -> bool:
        return any(name in key for key in self.contents.tensors)

    def usual(self, experts: str = "num_local_experts") -> Settings:
        heads = self.optional(head_dim=".attention.key_length") | {"attention_bias": self.has("attn_output.bias")}
        return self.required(**{experts: ".expert_count"}) | heads | self.rope()


def _mixtral(header: _Header) -> Settings:
    return header.usual() | {"model_type": "mixtral"}


def _olmoe(header: _Header) -> Settings:
    return header.usual("num_experts") | {"model_type": "olmoe"}


def _qwen2(header: _Header) -> Settings:
    sizes = header.optional(
        moe_intermediate_size=".expert_feed_forward_length",
        shared_expert_intermediate_size=".expert_shared_feed_forward_length",
    )
    return header.usual("num_experts") | sizes | {"model_type": "qwen2_moe"}


def _qwen3(header: _Header) -> Settings:
    sizes = header.required(moe_intermediate_size=".expert_feed_forward_length")
    return header.usual("num_experts") | sizes | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _granite(header: _Header) -> Settings:
    factors = header.required(
        attention_multiplier=".attention.scale",
        embedding_multiplier=".embedding_scale",
        residual_multiplier=".residual_scale",
        logits_scaling=".logit_scale",
    )
    return header.usual() | factors | {"model_type": "granitemoe"}


def _gpt_oss(header: _Header) -> Settings:
    window = header.required(sliding_window=".attention.sliding_window")
    return header.usual() | window | header.rope(truncate=False) | {"model_type": "gpt_oss"}


def _deepseek(header: _Header) -> Settings:
    """Files since llama.cpp split kv_b give the sizes of a head under other keys."""
    suffix = "_mla" if ".attention.key_length_mla" in header.values else ""
    settings = header.required(
        n_routed_experts=".expert_count",
        n_shared_experts=".expert_shared_count",
        moe_intermediate_size=".expert_feed_forward_length",
        first_k_dense_replace=".leading_dense_block_count",
        routed_scaling_factor=".expert_weights_scale",
        num_key_value_heads=".attention.head_count",
        kv_lora_rank=".attention.kv_lora_rank",
        qk_rope_head_dim=".rope.dimension_count",
        qk_nope_head_dim=f".attention.key_length{suffix}",
        v_head_dim=f".attention.value_length{suffix}",
    )
    values = header.values
    settings["qk_nope_head_dim"] = int(values[f".attention.key_length{suffix}"]) - int(values[".rope.dimension_count"])
    settings |= {"q_lora_rank": values.get(".attention.q_lora_rank"), "n_group": values.get(".expert_group_count", 1)}
    settings |= {"topk_group": values.get(".expert_group_used_count", 1)}
    settings |= {"norm_topk_prob": values.get(".expert_weights_norm", False)}
    mscale = round(10 * float(values.get(".rope.scaling.yarn_log_multiplier", 0)), 6)
    settings |= header.rope(mscale=mscale, mscale_all_dim=mscale) if mscale else header.rope()
    if header.has("exp_probs_b"):
        return settings | {"model_type": "deepseek_v3"}
    method = "greedy" if settings["n_group"] == 1 else "group_limited_greedy"
    return settings | {"model_type": "deepseek_v2", "topk_method": method}


class Architecture(NamedTuple):
    settings: Callable[[_Header], Settings]
    names: Mapping[str, str] = _NAMES  # A whole name has priority over one without ".weight" or ".bias".
    pairs_rotary: bool = False  # The file has each head's rotated pairs side by side, and transformers in two halves.
    is_transposed: bool = False  # The model has its experts as [G, K, N], with gate and up interleaved.


def _shared(module: str) -> dict[str, str]:
    return {f"ffn_{name}_shexp": f"mlp.{module}.{name}_proj" for name in ("gate", "up", "down")}


_GRANITE_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.router",
    "ffn_gate_up_exps": "block_sparse_moe.experts.gate_up_proj",
    "ffn_down_exps": "block_sparse_moe.experts.down_proj",
}
_GPT_OSS_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
}
_DEEPSEEK_NAMES = _shared("shared_experts") | {
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_QWEN2_NAMES = _shared("shared_expert") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}

ARCHITECTURES = {
    "llama": Architecture(_mixtral, pairs_rotary=True),
    "olmoe": Architecture(_olmoe),
    "qwen2moe": Architecture(_qwen2, _NAMES | _QWEN2_NAMES),
    "qwen3moe": Architecture(_qwen3),
    "granitemoe": Architecture(_granite, _NAMES | _GRANITE_NAMES, pairs_rotary=True),
    "gpt-oss": Architecture(_gpt_oss, _NAMES | _GPT_OSS_NAMES, is_transposed=True),
    "deepseek2": Architecture(_deepseek, _NAMES | _DEEPSEEK_NAMES),
}


def describe(contents: Contents) -> tuple[Architecture, PreTrainedConfig]:
    name = str(contents.metadata.get("general.architecture"))
    header = _Header({key.removeprefix(name): value for key, value in contents.metadata.items()}, contents)
    if name not in ARCHITECTURES or not header.values.get(".expert_count"):
        raise Unimplemented(
            f"the GGUF file's architecture is {name}, and those read are {', '.join(ARCHITECTURES)}, with experts; "
            "transformers' from_pretrained(folder, gguf_file=name) may dequantize it"
        )
    if (embedding := contents.tensors.get("token_embd.weight")) is None:
        raise InvalidArguments("the GGUF file lacks token_embd.weight")
    vocabulary = embedding.shape[0]
    ends = (header.token(each, vocabulary) for each in ("eos", "eot", "eom"))
    eos = [token for token in dict.fromkeys(ends) if token is not None]
    settings = header.required(**_REQUIRED) | {
        "vocab_size": vocabulary,
        "tie_word_embeddings": "output.weight" not in contents.tensors,
        "bos_token_id": header.token("bos", vocabulary),
        "pad_token_id": header.token("padding", vocabulary),
        "eos_token_id": eos[0] if len(eos) == 1 else eos or None,
        "dtype": "bfloat16",
    }
    architecture = ARCHITECTURES[name]
    return architecture, transformers.AutoConfig.for_model(**settings | architecture.settings(header))
