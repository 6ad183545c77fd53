"""Compiles the kernels of rms_norm and route for a GPU that need not be here, for test_gpu_rows_compile.py."""

import json
import re
import sys

import torch

import dnnl_torch as dt
from tools import offline


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def trained(tokens, width):
    results = dt.rms_norm(empty(tokens, width), empty(width).requires_grad_(), residual=empty(tokens, width))
    torch.autograd.backward(results, results)


def heads(tokens):
    dt.rms_norm(empty(2, tokens, 40, 128)[:, :, :32], empty(128))


def grouped(tokens):
    bias = empty(256, dtype=torch.float32)
    dt.route(empty(tokens, 256, dtype=torch.float32), 8, scoring="sigmoid", bias=bias, groups=8, top_groups=4)


CALLS = {
    "training": lambda tokens: trained(tokens, 7168),
    "heads": heads,
    "no weight": lambda tokens: dt.rms_norm(empty(tokens, 2880, dtype=torch.float32)),
    "8 experts": lambda tokens: dt.route(empty(tokens, 8), 2),
    "512 experts": lambda tokens: dt.route(empty(tokens, 512), 10),
    "groups": grouped,
}


def described(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "resources": offline.resources(kernel),
        "waits": "griddepcontrol.wait" in ptx,
        "whole vectors": all(".v4." in access for access in re.findall(r"(?:ld|st)\.global\S*", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def report(gpu, call):
    """The kernels that a series of token counts takes."""
    with offline.compiling_for(gpu) as kernels:
        for tokens in (1, 2, 16, 333):
            call(tokens)
    distinct = {kernel.hash: kernel for kernel in kernels}.values()
    return [described(kernel) if gpu.startswith("sm") else {"name": kernel.name} for kernel in distinct]


if __name__ == "__main__":
    print(json.dumps({name: report(sys.argv[1], call) for name, call in CALLS.items()}))
