"""The families and devices that this machine can run."""

import os
from pathlib import Path
from typing import NamedTuple

import torch

from dnnl_torch.backends.cpu.isa import usable_families
from dnnl_torch.backends.gpu.device import triton_objection

SHARED_DATA = Path(os.environ.get("DNNL_TORCH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
HAS_TRITON = triton_objection() is None
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


class Target(NamedTuple):
    family: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")

    def __str__(self):
        return f"{self.family}-{self.device}"


TARGETS = [
    *([Target("triton", DEVICES[-1])] if HAS_TRITON else []),
    *(Target(family, "cpu") for family in usable_families()),
    *(Target("ref", device) for device in DEVICES),
]
BEST = next(target for target in TARGETS if not target.interpreted)
