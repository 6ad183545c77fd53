"""The attention kernels compile for each GPU, with no spills, and once for all lengths and batch sizes."""

import pytest

from tests.targets import HAS_TRITON
from tests.test_gpu_tiles_compile import compiled

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

MODULE = "tests.gpu_attention_offline"


def test_a_new_length_or_batch_size_compiles_nothing():
    assert compiled("sm_90", "variants", module=MODULE)["variants"] == {"split": 1, "join": 1, "rotate": 1}


@pytest.mark.slow
def test_vectors_are_whole_and_nothing_spills():
    kernels = compiled("sm_90", "models", module=MODULE)["models"]
    assert len(kernels) == 14
    for kernel in kernels:
        assert "STACK:0 " in kernel["resources"], kernel
        assert kernel["whole vectors"] and kernel["waits"] and not kernel["tf32"], kernel


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["sm_80", "sm_89", "sm_100", "gfx942"])
def test_other_gpus(gpu):
    assert len(compiled(gpu, "models", module=MODULE)["models"]) == 14
