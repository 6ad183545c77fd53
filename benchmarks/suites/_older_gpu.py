"""Run on a newer GPU the kernels that an sm_89 card would get.

The plans keep to its 99 KiB of shared memory for a block, and Triton lowers them to its instructions, which it then
assembles for the real GPU. The processors, their whole shared memory, the caches and the bandwidth stay the real GPU's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor

import dnnl_torch as dt
from dnnl_torch.backends.gpu import device as gpus

CAPABILITY, SHARED_MEMORY = 89, 101376


def as_on_older_gpu(call: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    if device.type != "cuda":
        return call
    from triton import JITFunction

    older = gpus.gpu_for(device)._replace(capability=CAPABILITY, shared_memory=SHARED_MEMORY)
    lowered_for_it = functools.partialmethod(JITFunction.run, arch=f"sm{CAPABILITY}")

    def run() -> Tensor:
        with (
            dt.using("triton"),  # Plans are cached by this, so these stay apart from the real GPU's.
            mock.patch.object(gpus, "stand_in", older),
            mock.patch.object(JITFunction, "run", lowered_for_it),
        ):
            return call()

    return run
