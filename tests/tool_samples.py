"""The checkpoints in tests/data/tools. `python -m tests.tool_samples NAME...` writes them again with the real tools.

Each is a random model, with `values.safetensors` from the tool's own dequantizing of the file that it wrote. The tools
were llmcompressor 0.15.0, auto-round 0.16.1, GPTQModel 7.6.0 and nvidia-modelopt 0.49.0, in separate environments.
"""

import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch

from tests.checkpoints import safetensors
from tests.tiny_models import VOCABULARY, tiny_config, transformers

FOLDER = Path(__file__).parent / "data" / "tools"
GROUP, LENGTH = 32, 32

_SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "initializer_range": 0.1}
FAMILIES = {
    "qwen3_moe": _SIZES,
    "mixtral": _SIZES,
    "granitemoe": _SIZES | {"tie_word_embeddings": True},
    "deepseek_v3": _SIZES
    | {"first_k_dense_replace": 0, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_head_dim": 32}
    | {"qk_rope_head_dim": 32, "qk_nope_head_dim": 16},
}


def write_original(family, folder):
    """With a tokenizer, which the tools ask for."""
    import tokenizers

    torch.manual_seed(0)
    config = tiny_config(family, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(folder)


def calibration():
    texts = torch.randint(3, VOCABULARY, (16, LENGTH)).tolist()
    return [{"input_ids": ids, "attention_mask": [1] * LENGTH} for ids in texts]


# Each tool writes `source` into `folder`, and returns what dequantizes one module's tensors to [N, K].


def llmcompressor(preset, source, folder, **changes):
    import datasets
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head", r"re:.*\.(gate|router)$"])
    data = {"dataset": datasets.Dataset.from_list(calibration())} if preset == "NVFP4" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    oneshot(model=model, recipe=recipe, **data).save_pretrained(folder, save_compressed=True)
    layout = json.loads((folder / "config.json").read_text())["quantization_config"]["format"]
    return lambda tensors: BaseCompressor.get_value_from_registry(layout).decompress(tensors, scheme)["weight"]


def auto_round(layout, bits, source, folder):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    settings = {"bits": bits, "group_size": GROUP, "sym": layout == "auto_gptq"}
    tool = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    tool.quantize_and_save(str(source / "out"), format=layout)
    shutil.copytree(next((source / "out").rglob("config.json")).parent, folder)

    def dequantize(tensors):
        if layout == "auto_awq":
            return dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"], bits, GROUP).T
        inputs, outputs = len(tensors["qweight"]) * 32 // bits, tensors["qweight"].shape[1]
        layer = QuantLinear(bits, GROUP, inputs, outputs, bias=False)
        layer.load_state_dict({name: tensors[name] for name in layer.state_dict()})
        return layer(torch.eye(inputs, dtype=torch.float16)).T

    return dequantize


def gptqmodel(source, folder):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    settings = {"bits": 4, "group_size": GROUP, "desc_act": True, "act_group_aware": False, "sym": False}
    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    model.quantize(calibration(), backend=BACKEND.TORCH)
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH)
    layers = [module for module in loaded.model.modules() if hasattr(module, "qweight")]

    def dequantize(tensors):
        (layer,) = (each for each in layers if torch.equal(each.qweight, tensors["qweight"]))
        return layer.dequantize_weight().T

    return dequantize


def modelopt(source, folder):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokens = torch.tensor([each["input_ids"] for each in calibration()])
    quantization.quantize(model, quantization.NVFP4_DEFAULT_CFG, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)

    def dequantize(tensors):
        outputs, pairs = tensors["weight"].shape
        codes = NVFP4QTensor(torch.Size((outputs, 2 * pairs)), torch.bfloat16, tensors["weight"])
        scales = {"scale": tensors["weight_scale"], "double_scale": tensors["weight_scale_2"]}
        return codes.dequantize(block_sizes={-1: 16}, **scales)

    return dequantize


SAMPLES = {
    "llmcompressor_w4a16_asym": ("mixtral", partial(llmcompressor, "W4A16_ASYM", group_size=GROUP)),
    "llmcompressor_fp8_block": ("qwen3_moe", partial(llmcompressor, "FP8_BLOCK", block_structure=[32, 32])),
    "llmcompressor_nvfp4": ("deepseek_v3", partial(llmcompressor, "NVFP4")),
    "llmcompressor_mxfp4": ("granitemoe", partial(llmcompressor, "MXFP4A16")),
    "auto_round_gptq_8_bits": ("qwen3_moe", partial(auto_round, "auto_gptq", 8)),
    "auto_round_awq": ("deepseek_v3", partial(auto_round, "auto_awq", 4)),
    "gptqmodel_act_order": ("qwen3_moe", gptqmodel),
    "modelopt_nvfp4": ("mixtral", modelopt),
}


def write(name):
    (family, tool), kept = SAMPLES[name], FOLDER / name
    with tempfile.TemporaryDirectory() as scratch:
        write_original(family, source := Path(scratch) / "source")
        dequantize = tool(source, folder := Path(scratch) / "quantized")
        kept.mkdir(parents=True, exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(folder / file, kept / file)
    modules = defaultdict(dict)
    for key, tensor in safetensors.load_file(kept / "model.safetensors").items():
        module, _, part = key.rpartition(".")
        modules[module][part] = tensor
    quantized = {module: parts for module, parts in modules.items() if parts.keys() & {"scales", "weight_scale"}}
    values = {f"{module}.weight": dequantize(parts).contiguous() for module, parts in quantized.items()}
    safetensors.save_file(values, kept / "values.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name)
