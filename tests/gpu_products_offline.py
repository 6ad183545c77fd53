"""Compiles the GEMM and moe kernels for a GPU that need not be here, for test_gpu_products_compile.py."""

import json
import sys
import warnings

import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.ops.project import project
from tools import offline, sass


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def product(rows, dtype=torch.bfloat16, groups=8, **options):
    weights, offsets = empty(groups, 512, 2048, dtype=dtype).mT, empty(groups, dtype=torch.int32)
    dt.grouped_gemm(empty(rows, 2048, dtype=dtype), weights, offsets, **options)


def layer(tokens, scheme=None, trained=False, dtype=torch.bfloat16, rank=0, **options):
    weights = [torch.zeros(8, 256, 256, dtype=dtype).mT, torch.zeros(8, 256, 128, dtype=dtype).mT]
    with dt.using("ref"):
        weights = [dt.quantize(one, scheme) if scheme else one.requires_grad_(trained) for one in weights]
    ids = torch.zeros(tokens, 2, dtype=torch.int64)
    adapters = {
        name: (*(empty(8, *shape).requires_grad_(trained) for shape in ((k, rank), (rank, 256))), 2.0)
        for name, k in (("gate_up_lora", 256), ("down_lora", 128))
        if rank
    }
    hidden = empty(tokens, 256, dtype=dtype).requires_grad_(trained)
    result = dt.moe(hidden, *weights, ids, empty(tokens, 2), **adapters, **options)
    if trained:
        result.backward(result)


def interleaved_token():
    weights = empty(8, 128, 1024).mT, empty(8, 1024, 64).mT
    dt.moe(empty(1, 1024), *weights, torch.zeros(1, 2, dtype=torch.int64), empty(1, 2), interleaved=True)


def scale_for_each_code():
    weights = dt.Packed.from_buffer(empty(8192, dtype=torch.uint8), (2, 128, 64), "f4_e2m1", "abc")
    scales = {"weight_scales": empty(2, 4, 64, dtype=torch.uint8), "weight_block": (32, 1)}
    dt.grouped_gemm(empty(8, 128), weights, empty(2, dtype=torch.int32), **scales)


def dense(rows, scheme=None):
    weights = torch.zeros(512, 2048, dtype=torch.bfloat16).mT
    with dt.using("ref"):
        weights = dt.quantize(weights, scheme) if scheme else weights
    return empty(rows, 2048), weights


def projections(scheme):
    src, weights = dense(1, scheme)
    project(src, [weights] * 3, [empty(512)] * 3, norm=empty(2048), residual=src)


CALLS = {
    "dense, few rows": lambda: dt.matmul(*dense(16)),
    "dense nvfp4, few rows": lambda: dt.matmul(*dense(16, "nvfp4")),
    "projections": lambda: projections(None),
    "projections, w8a8": lambda: projections("w8a8"),
    "projections, nvfp4": lambda: projections("nvfp4"),
    "one token, interleaved": interleaved_token,
    "4 bits paired along N": scale_for_each_code,
    "one row": lambda: product(1),
    "few rows": lambda: product(32),
    "few tiles": lambda: product(512),
    "many rows": lambda: product(4096),
    "one group, f32": lambda: product(4096, torch.float32, groups=1),
    "chain": lambda: product(4096, bias=empty(8, 512), post_ops=[post.binary("mul", empty(4096, 1))]),
    "one token": lambda: layer(1),
    "training": lambda: layer(4096, trained=True),
    "int4, few tokens": lambda: layer(8, "int4"),
    "int4": lambda: layer(8192, "int4"),
    "int4 in f16": lambda: layer(64, "int4", dtype=torch.float16),
    "a gradient through int4": lambda: dt.matmul(empty(256, 512), dense(1, "int4")[1].mT),
    "adapters, one token": lambda: layer(1, rank=16),
    "adapters on int4": lambda: layer(64, "int4", rank=16),
    "w4a8": lambda: dt.matmul(*dense(8192, "w4a8")),
    "nvfp4, few tokens": lambda: layer(8, "nvfp4"),
    "nvfp4, one token": lambda: layer(1, "nvfp4"),
    "int4 in f16, one token": lambda: layer(1, "int4", dtype=torch.float16),
    "a gradient through fp8": lambda: dt.matmul(empty(256, 512), dense(1, "fp8_block")[1].mT),
    "w8a8, few tokens": lambda: layer(120, "w8a8"),
    "w8a8": lambda: layer(4096, "w8a8"),
    "fp8_block": lambda: layer(4096, "fp8_block"),
}


CROWDED = {
    "f32 rows of an f16 layer": lambda: layer(8192, "int4", dtype=torch.float16),
    "f32 rows of w4a8": lambda: layer(8192, "w4a8", dtype=torch.float16),
    "w4a8 with adapters": lambda: layer(8192, "w4a8", rank=16),
    "w4a8 that saves pairs": lambda: layer(8192, "w4a8", trained=True, interleaved=True),
}
"""Hopper's kernel for quantized weights has little shared memory to spare for these."""


def kernels_of(gpu, call):
    with offline.compiling_for(gpu) as kernels:
        try:
            call()
        except dt.Unimplemented:
            return None
    return kernels


def names(gpu):
    """Each call's kernels, or None if Triton declines it."""
    compiled = {name: kernels_of(gpu, call) for name, call in CALLS.items()}
    return {name: kernels and sorted({kernel.name for kernel in kernels}) for name, kernels in compiled.items()}


def crowded(gpu):
    return {name: [kernel.name for kernel in kernels_of(gpu, call)] for name, call in CROWDED.items()}


def races(gpu):
    compiled = {name: kernels_of(gpu, call) for name, call in (CALLS | CROWDED).items()}
    return [
        f"{name}: {race}"
        for name, kernels in compiled.items()
        for kernel in kernels
        if "wgmma" in kernel.asm["ptx"]
        for race in sass.races(offline.cuobjdump(kernel, "-sass"))
    ]


def barriers(gpu):
    """How many Hopper's kernel starts and ends, with a product that leaves some of them unused."""
    ptx = kernels_of(gpu, CALLS["w8a8"])[-2].asm["ptx"]
    return ptx.count("mbarrier.init"), ptx.count("mbarrier.inval")


def variants(gpu):
    """How many kernels a series of token counts takes, beyond those of its first."""
    found = [{kernel.hash for kernel in kernels_of(gpu, lambda n=n: layer(n))} for n in (4096, 1025, 2047, 70001)]
    return len(set.union(*found) - found[0])


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)  # Gluon's kernel must not fall back.
    gpu, *parts = sys.argv[1:]
    known = names, crowded, races, barriers, variants
    print(json.dumps({part.__name__: part(gpu) for part in known if part.__name__ in parts}))
