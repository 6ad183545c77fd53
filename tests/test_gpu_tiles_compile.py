"""The loop-nest kernel compiles for each GPU, with whole vectors and no spills, and once for all sizes and numbers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.targets import HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

NARROWER = {  # The bytes of the widest load and store, where those are not 16.
    "half a vector": [8, 8],
    "odd transpose": [2, 2],
    "padded alike": [4, 16],
    "quantized channels": [16, 4],
    "quantized filters": [16, 4],
    "to 4 bits": [16, 4],
    "to 4 bits, transposed": [16, 1],
    "from 4 bits": [4, 16],
    "from odd rows of 4 bits": [4, 8],
    "sums along columns": [16, 4],
}


def compiled(gpu, *parts, module="tests.gpu_tiles_offline"):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, gpu, *parts]
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))


def test_a_new_number_or_token_count_compiles_nothing():
    variants = compiled("sm_90", "variants")["variants"]
    assert variants.pop("tokens of an odd width") == 2  # One for small tensors.
    assert set(variants.values()) == {1}, variants


@pytest.mark.slow
def test_vectors_are_whole_and_nothing_spills():
    found = compiled("sm_90", "tilings")["tilings"]
    assert found == {name: [*NARROWER.get(name, [16, 16]), False] for name in found.keys() | NARROWER}


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu", ["gfx942", *(pytest.param(f"sm_{n}", marks=pytest.mark.exhaustive) for n in (80, 90, 100))]
)
def test_everything_compiles(gpu):
    declined = compiled(gpu, "arithmetic", "tilings")["arithmetic"]
    assert set(declined) == {"f64", "u64"} | ({"f8_e5m2", "f8_e4m3"} if gpu in ("sm_80", "gfx942") else set())
