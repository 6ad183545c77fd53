"""Tiny random models of transformers' MoE families."""

import copy
import importlib
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.models.auto.configuration_auto import CONFIG_MAPPING  # noqa: E402

import dnnl_torch.hf  # noqa: E402, F401

VOCABULARY = 64

# A configuration gets those of these settings that it has.
SMALL = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,  # Large enough for the gates' clamps to bite.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "num_hidden_layers": 2,
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("head_dim", "q_lora_rank", "kv_lora_rank", "o_lora_rank", "v_head_dim", "qk_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 8),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("n_group", "topk_group", "n_shared_experts", "first_k_dense_replace", "o_groups"), 1),
    **dict.fromkeys(("linear_num_heads", "linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), 8),
    **dict.fromkeys(("mamba_head_dim", "mamba_d_state", "ssm_state_size", "chunk_size", "mamba_chunk_size"), 8),
}


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


SPECIAL = {
    **{name: {"mlp_layer_types": ["dense", "sparse"]} for name in ("beam", "deepseek_ocr2", "unlimited_ocr")},
    "flint": {"mlp_only_layers": []},
    "hy_v4_vl": _mrope(2, 1, 1),
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "longcat_flash": {"num_layers": 1, "head_dim": 8, "zero_expert_num": 2, "expert_ffn_hidden_size": 32},
    "step3p7": {"mlp_layer_types": ["dense", "sparse"], "swiglu_limits": [2.0, 2.0], "sliding_window": 8},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 16], **_mrope(3, 3, 2)},
    "gemma4": {"enable_moe_block": True, "vocab_size_per_layer_input": VOCABULARY},
    "glm4v_moe": _mrope(2, 1, 1),
    "glm5_next": {"qk_rope_head_dim": 0, "num_hidden_layers": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
}

# Text models that no Auto class builds.
CLASSES = {
    "deepseek_ocr2": "DeepseekOcr2TextModel",
    "diffusion_gemma": "DiffusionGemmaEncoderTextModel",
    "ernie4_5_vl_moe": "Ernie4_5_VLMoeTextModel",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerTextModel",
    "step3p7": "Step3p7TextModel",
    "unlimited_ocr": "UnlimitedOcrTextModel",
}


def families():
    """Every model folder whose experts can be switched."""
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return sorted(file.parent.name for file in files if "\n@use_experts_implementation" in file.read_text())


def tiny_config(family, **settings):
    settings = SPECIAL.get(family, {}) | settings
    if f"{family}_text" in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[f"{family}_text"]
    else:
        config_class = CONFIG_MAPPING[family].sub_configs.get("text_config", CONFIG_MAPPING[family])
    fields = config_class.__dataclass_fields__
    return config_class(**{name: value for name, value in SMALL.items() if name in fields} | settings)


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def tiny_pair(family, device="cpu", **settings):
    """One model twice: on our experts, and on transformers' eager ones."""
    config = tiny_config(family, **settings)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    build = getattr(modeling, CLASSES[family]) if family in CLASSES else auto.from_config
    with torch.device("meta"):  # A size that SMALL does not know could fill the memory.
        assert build(config).num_parameters() < 1e8
    eager = build(config).eval()
    eager.set_experts_implementation("eager")
    for module in experts_of(eager):
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter, std=0.3 if parameter.ndim == 3 else 1)
    ours = copy.deepcopy(eager)
    ours.set_experts_implementation("dnnl")
    assert experts_of(ours) and all(module.config._experts_implementation == "dnnl" for module in experts_of(ours))
    return ours.to(device), eager.to(device)


def some_tokens(device="cpu"):
    return torch.randint(3, VOCABULARY, (2, 8), device=device)
