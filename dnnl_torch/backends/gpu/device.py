"""What plans may know about a GPU, and the objections that all Triton kernels share."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...core.errors import Reason
from ...core.request import restriction
from ...core.types import BF16, E4M3, E5M2, DataType

OLDEST_TRITON = (3, 6)


class Gpu(NamedTuple):
    backend: str  # "cuda", "hip" or "interpreter"
    capability: int  # 90 for sm_90; 0 unless the backend is cuda
    processors: int
    shared_memory: int  # The most that one block may have, in bytes.

    @property
    def interpreted(self) -> bool:
        return self.backend == "interpreter"

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90 or self.interpreted

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89 or self.interpreted

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel may start before the one ahead of it has ended: CUDA's programmatic dependent launch."""
        return self.capability >= 90

    @property
    def launch_options(self) -> dict[str, bool]:
        """Asks a launch for it. Other back ends do not know the option."""
        return {"launch_pdl": True} if self.has_dependent_launch else {}

    @property
    def launch_arguments(self) -> dict[str, bool]:
        """The same, for a kernel with a parameter DEPENDENT_LAUNCH."""
        return {"DEPENDENT_LAUNCH": self.has_dependent_launch, **self.launch_options}


INTERPRETER = Gpu("interpreter", 0, 3, 227 * 1024)
stand_in: Gpu | None = None
"""Plans are made for this GPU instead, whatever the tensors' device: see tools/offline.py."""


@functools.cache
def triton_objection() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    version = importlib.import_module("triton").__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON:
        return f"Triton is {version}, and {'.'.join(map(str, OLDEST_TRITON))} is the oldest that works"
    return None


def gpu_for(device: torch.device) -> Gpu:
    if stand_in:
        return stand_in
    return _describe(device.index) if device.type == "cuda" else INTERPRETER


@functools.cache
def _describe(index: int) -> Gpu:
    found: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Gpu("hip", 0, found.multi_processor_count, found.shared_memory_per_block)
    return Gpu("cuda", found.major * 10 + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


def objections(device: torch.device, types: Iterable[DataType] = ()) -> Iterator[str]:
    """Why no Triton kernel can compute on `types` there. Triton is not imported for a call on the CPU."""
    interpreting = os.environ.get("TRITON_INTERPRET") == "1" and restriction().startswith("triton")
    if device.type != "cuda" and not (device.type == "cpu" and (interpreting or stand_in)):
        yield f"{Reason.ENGINE}: the tensors are on {device}"
    elif reason := triton_objection():
        yield f"{Reason.ENGINE}: {reason}"
    else:
        gpu, used = gpu_for(device), set(types)
        if 0 < gpu.capability < 80:
            yield f"{Reason.ISA}: the GPU is sm_{gpu.capability}, and sm_80 is the oldest that works"
        if gpu.interpreted and BF16 in used:
            yield f"{Reason.DATATYPE}: Triton's interpreter gets bf16 wrong"
        if not gpu.has_fp8 and used & {E4M3, E5M2}:
            yield f"{Reason.DATATYPE}: fp8 needs sm_89 or later"
