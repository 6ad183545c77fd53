"""Compiles the attention kernels for a GPU that this machine lacks, and prints what came of it as JSON."""

import json
import sys

import torch

from dnnl_torch.ops.attend import attend
from dnnl_torch.ops.rotate import rotate
from tests.attention import new_rotation, new_step
from tools.offline import compiling_for, resources

BF16 = {"dtype": torch.bfloat16}
STEPS = {
    "qwen3": {"heads": 32, "key_heads": 4, "channels": 128, "norm": "head", "padding": [[]], **BF16},
    "gpt-oss": {"heads": 64, "key_heads": 8, "channels": 64, "width": 32, "half_tables": True, "sinks": True, **BF16},
    "olmoe": {"heads": 16, "key_heads": 16, "channels": 128, "norm": "all", "clip": 8.0, "dtype": torch.float16},
    "partial": {"heads": 24, "channels": 96, "width": 48, **BF16},
    "wide": {"channels": 256, "norm": "head", "padding": [[]], **BF16},
    "f32": {"channels": 128, "norm": "head", "padding": [[]]},
}
ROTATIONS = {"whole": {"channels": 128, **BF16}, "partial": {"channels": 96, "width": 32, **BF16}}


def variants(gpu):
    """How many kernels serve all lengths, windows and batch sizes, with heads so small that strides come out odd."""
    with compiling_for(gpu) as kernels:
        for sequences, length in (1, 1), (1, 16), (3, 7), (16, 64), (70, 17):
            attend(**new_step(sequences, channels=8, capacity=length, position=0, window=length, padding=[[]], **BF16))
            q, k, cos, sin = new_rotation(sequences, length, channels=8, width=4, **BF16)
            rotate(q, k.contiguous(), cos, sin)
    return {name: len({k.hash for k in kernels if k.name == name}) for name in ("split", "join", "rotate")}


def models(gpu):
    with compiling_for(gpu) as kernels:
        for options in STEPS.values():
            attend(**new_step(**options))
        for options in ROTATIONS.values():
            rotate(*new_rotation(**options))
    if not gpu.startswith("sm_"):
        return [kernel.name for kernel in kernels]
    hints = {"whole vectors": (".v4.b32", "cp.async.cg"), "tf32": ("tf32",), "waits": ("griddepcontrol.wait",)}
    return [
        {"resources": resources(kernel)}
        | {hint: any(word in kernel.asm["ptx"] for word in words) for hint, words in hints.items()}
        for kernel in kernels
    ]


if __name__ == "__main__":
    gpu, *parts = sys.argv[1:]
    print(json.dumps({part: {"variants": variants, "models": models}[part](gpu) for part in parts}))
