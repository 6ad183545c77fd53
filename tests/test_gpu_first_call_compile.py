"""A layer's kernels compile side by side, and then each is launched once, in order."""

import os
import subprocess
import sys

import pytest

from tests.targets import HAS_TRITON
from tests.test_gpu_tiles_compile import compiled

pytestmark = [pytest.mark.skipif(not HAS_TRITON, reason="needs Triton"), pytest.mark.slow]


def test_the_first_calls():
    report = compiled("sm_90", module="tests.gpu_first_call_offline")
    first, again, other_count = (report[name] for name in ("first", "again", "other count"))
    assert first["launches"] == again["launches"] == other_count["launches"]
    assert first["launches"][0] == "by_comparison" and first["launches"][-1] == "combine"
    assert report["overlapped"] == [True] and report["launchers ahead"]
    assert first["filters kept"] and report["loading threads"] == ["MainThread"]

    assert again["through Triton"] == 0
    assert other_count["through Triton"] == len(first["launches"])

    assert report["warnings"] == ["dnnl_torch does without its Gluon kernel: renamed"]
    products = [name for name in report["without Gluon"]["launches"] if name in ("tiled", "persistent")]
    assert len(products) == 2


def test_a_kernel_s_hash_does_not_depend_on_which_kernels_came_first():
    program = """
import sys, torch
from dnnl_torch.backends.gpu.launch import Launch
from dnnl_torch.triton_kernels.gemm.quantized.blocks import quantized_blocks
from dnnl_torch.triton_kernels.gemm.quantized.persistent import quantized_persistent
from dnnl_torch.triton_kernels.gemm.tiled import tiled
kernels = [quantized_blocks, quantized_persistent, tiled]
for kernel in kernels[:: int(sys.argv[1])]:
    Launch(kernel, (1,), torch.device("cpu"))
    kernel.cache_key
print(*(kernel.cache_key for kernel in kernels))
"""
    compiling = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", program, way], env=compiling) for way in ("1", "-1")
    )
    assert first == second and len(first.split()) == 3
