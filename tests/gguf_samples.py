"""The models behind tests/data/gguf. `python -m tests.gguf_samples LLAMA_CPP` writes it with llama.cpp's tools."""

import sys
import tempfile
import zlib
from pathlib import Path

import torch

from tests.checkpoints import safetensors
from tests.tiny_models import tiny_config, transformers

FOLDER = Path(__file__).parent / "data" / "gguf"
KEPT_TYPES = ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4")

_ONE = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
_LATENT = {"kv_lora_rank": 32, "v_head_dim": 12, "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
_FACTORS = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
FAMILIES = {
    "mixtral": _ONE,
    "olmoe": _ONE,
    "qwen2_moe": _ONE | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": _ONE | {"norm_topk_prob": True},
    "granitemoe": _ONE | _FACTORS | {"tie_word_embeddings": True},
    "gpt_oss": _ONE | {"sliding_window": 4, "head_dim": 8, "max_position_embeddings": 131072},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"q_lora_rank": 32, "n_group": 2},
}


def original(family):
    """Its weights come from their names and places, so they are the same with every version of PyTorch."""
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **FAMILIES[family])).eval()
    for name, tensor in model.state_dict().items():
        places = torch.arange(tensor.numel()) + zlib.crc32(name.encode()) % 10007
        tensor.copy_((places**2 * 7919 % 10007 / 10007 - 0.5).view(tensor.shape) + ("norm" in name))
    return model


def write(llama_cpp):
    sys.path += [llama_cpp, f"{llama_cpp}/gguf-py"]
    import conversion
    import gguf

    FOLDER.mkdir(exist_ok=True)
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            (model := original(family)).save_pretrained(folder)
            converter = conversion.get_model_class(type(model).__name__)
            converter.set_vocab = lambda self: None  # There is no tokenizer.
            file = FOLDER / f"{family}.gguf"
            converter(Path(folder), gguf.LlamaFileType.MOSTLY_Q8_0, file, eager=True, model_name=family).write()
    samples = {}
    for name in (*KEPT_TYPES, "Q4_1"):  # Random bytes use every bit of a block.
        weights, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
        blocks = torch.randint(256, (64, size), dtype=torch.uint8)
        values = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
        chosen = (values.abs().amax(1) < 1e30).nonzero()[: max(4, 256 // weights), 0]
        samples |= {name: blocks[chosen].view(2, -1), f"{name}.values": values[chosen].view(2, -1)}
    safetensors.save_file(samples, FOLDER / "blocks.safetensors")


if __name__ == "__main__":
    write(sys.argv[1])
