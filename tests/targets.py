"""The families and devices that this machine can run."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from dnnl_torch.backends.cpu.isa import usable_families
from dnnl_torch.backends.gpu.device import triton_objection

SHARED_DATA = Path(os.environ.get("DNNL_TORCH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
HAS_TRITON = triton_objection() is None
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def onednn_cases(operation, marks=()):
    """oneDNN's own test cases, as parameters. They are no part of this repository, and their absence is a skip."""
    if not (file := SHARED_DATA / "onednn_cases.json").exists():
        absent = pytest.mark.skip(reason=f"no {file.name}; DNNL_TORCH_TEST_DATA names its folder")
        return [pytest.param({"id": "absent"}, marks=absent, id="absent")]
    cases = [case for case in json.loads(file.read_text())["cases"] if case["op"] == operation]
    assert cases, f"{file} has no case of {operation}"
    return [pytest.param(case, id=case["id"], marks=marks) for case in cases]


class Target(NamedTuple):
    family: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")

    def runs_as(self, scheme):
        """With few rows, Triton leaves w4a8's activations as they are."""
        return "int4" if (self.family, scheme) == ("triton", "w4a8") else scheme

    def __str__(self):
        return f"{self.family}-{self.device}"


TARGETS = [
    *([Target("triton", DEVICES[-1])] if HAS_TRITON else []),
    *(Target(family, "cpu") for family in usable_families()),
    *(Target("ref", device) for device in DEVICES),
]
BEST = next(target for target in TARGETS if not target.interpreted)
