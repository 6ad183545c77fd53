"""Compiles the loop-nest kernel for a GPU that need not be here, and prints what test_gpu_tiles_compile.py checks."""

import json
import re
import sys

import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.backends.gpu.walk import tiling
from dnnl_torch.core.types import TYPES
from tests.gpu_tiles import CASES, maker
from tools import offline
from tools.accuracy import USUAL


def accesses(kernel, instruction):
    """The bytes that each global load or store of the PTX takes."""
    found = re.findall(rf"{instruction}\.global[.\w]*?(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"])
    return sorted({int(count or 1) * int(bits) // 8 for count, bits in found})


def tilings(gpu):
    tiling.TUNING = tiling.TUNING._replace(small=0)
    report = {}
    for name, case in CASES.items():
        with offline.compiling_for(gpu) as kernels:
            case.make(maker("cpu"))[0]()
        if gpu == "sm_90":
            spills = any("STACK:0" not in offline.resources(kernel) for kernel in kernels)
            report[name] = [accesses(kernels[0], "ld")[-1], accesses(kernels[0], "st")[-1], spills]
    return report


def arithmetic(gpu):
    """Every algorithm, derivative and conversion. Gives the types that the kernel declines."""
    x, declined = torch.ones(64, requires_grad=True), []
    chain = [post.eltwise(*setting) for setting in USUAL] + [post.binary("div", x), post.prelu(x), post.sum(x)]
    with offline.compiling_for(gpu):
        for dtype in (torch.float32, torch.bfloat16):
            dt.binary(x, x, "select", cond=x > 0, post_ops=chain, out_dtype=dtype)
        for setting in USUAL:
            dt.eltwise(x, *setting).backward(x)
        for type in TYPES:
            try:
                dt.reorder(dt.reorder(x.detach(), out_dtype=type.name), out_dtype="s32")
            except dt.Unimplemented:
                declined.append(type.name)
    return declined


def variants(gpu):
    """How many kernels each series of calls takes."""

    def layer(tokens, width=2880, alpha=1.0, number=2.0):
        x = torch.empty(tokens, 2 * width, dtype=torch.bfloat16)
        chain = [
            post.binary("mul", x[:, width:]),
            post.binary("mul", torch.empty(tokens, 1)),
            post.binary("add", number),
        ]
        dt.eltwise(x[:, :width], "swish", alpha, post_ops=chain)

    def biased(tokens, width=2880):
        dt.binary(torch.empty(tokens, width), torch.empty(width), "add")

    def quantized(tokens):
        dt.reorder(torch.empty(tokens, 256), dst_scales=torch.empty(tokens, 2), block=(1, 128), out_dtype="s8")

    counts = [1, 2, 3, 15, 16, 17, 100, 257, 4096]
    series = {
        "alpha": [lambda alpha=alpha: layer(8, alpha=alpha) for alpha in (1.0, 0.0, 1, 16, -1.702, 1e-40)],
        "number": [lambda number=number: layer(8, number=number) for number in (2.0, 1, 0, 16, 2**40, float("inf"))],
        "tokens": [lambda tokens=tokens: layer(tokens) for tokens in counts],
        "tokens, with a bias": [lambda tokens=tokens: biased(tokens) for tokens in counts],
        "tokens, quantized": [lambda tokens=tokens: quantized(tokens) for tokens in counts],
        "tokens of an odd width": [lambda tokens=tokens: biased(tokens, 1001) for tokens in counts],
    }
    report = {}
    for name, calls in series.items():
        with offline.compiling_for(gpu) as kernels:
            for call in calls:
                call()
        report[name] = len({kernel.hash for kernel in kernels})
    return report


if __name__ == "__main__":
    gpu, *parts = sys.argv[1:]
    print(json.dumps({part.__name__: part(gpu) for part in (variants, arithmetic, tilings) if part.__name__ in parts}))
