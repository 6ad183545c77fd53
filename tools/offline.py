"""Compile the Triton kernels of any call for a GPU that this machine lacks.

    with compiling_for("sm_90") as kernels:
        dt.eltwise(torch.empty(1024), "relu")   # CPU tensors; nothing runs, so results are junk
    print(resources(kernels[0]), kernels[0].asm["ptx"])

TRITON_INTERPRET must not be set, so a test does this in a process of its own.
"""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import dnnl_torch as dt
from dnnl_torch.backends.gpu import device
from dnnl_torch.core import cache

GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), device.Gpu("cuda", 80, 108, 166912)),
    "sm_86": (GPUTarget("cuda", 86, 32), device.Gpu("cuda", 86, 82, 101376)),
    "sm_89": (GPUTarget("cuda", 89, 32), device.Gpu("cuda", 89, 128, 101376)),
    "sm_90": (GPUTarget("cuda", 90, 32), device.Gpu("cuda", 90, 132, 232448)),
    "sm_100": (GPUTarget("cuda", 100, 32), device.Gpu("cuda", 100, 148, 232448)),
    "sm_120": (GPUTarget("cuda", 120, 32), device.Gpu("cuda", 120, 170, 101376)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), device.Gpu("hip", 0, 304, 65536)),
}


@contextlib.contextmanager
def compiling_for(name: str) -> Iterator[list[Any]]:
    """Yields a list that gains each launch's compiled kernel. One that would not fit in shared memory raises."""
    target, gpu = GPUS[name]
    kernels = []
    launch = triton.JITFunction.run

    def compile_only(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        compiled = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
        if compiled.metadata.shared > gpu.shared_memory:
            raise triton.OutOfResources(compiled.metadata.shared, gpu.shared_memory, "shared memory")
        kernels.append(compiled)
        return compiled

    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: name, get_current_stream=lambda _: 0
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(device, "stand_in", gpu),
        dt.using("triton"),
    ):
        cache.clear()
        try:
            yield kernels
        finally:
            cache.clear()


def cuobjdump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin.name], text=True)


def resources(kernel: Any) -> str:
    """Registers, stack (which means spills) and shared memory of an NVIDIA kernel."""
    registers, stack = cuobjdump(kernel, "-res-usage").splitlines()[-1].split()[:2]
    return f"{kernel.name} {registers} {stack} SHARED:{kernel.metadata.shared}"
