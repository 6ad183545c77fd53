"""The kernels of rms_norm and route compile for each GPU, and once for all token counts."""

import pytest

from tests.targets import HAS_TRITON
from tests.test_gpu_tiles_compile import compiled

pytestmark = [pytest.mark.skipif(not HAS_TRITON, reason="needs Triton"), pytest.mark.slow]

MODULE = "tests.gpu_rows_offline"
KERNELS = {
    "training": ["normalize_rows", "differentiate_rows", "sum_parts"],
    **{name: ["normalize_rows"] for name in ("heads", "no weight")},
    **{name: ["choose_experts"] for name in ("8 experts", "512 experts", "groups")},
}


def names(report):
    return {call: [kernel["name"] for kernel in kernels] for call, kernels in report.items()}


def test_hopper_has_dependent_launch_whole_vectors_and_no_spills():
    report = compiled("sm_90", module=MODULE)
    assert names(report) == KERNELS
    for kernel in (kernel for kernels in report.values() for kernel in kernels):
        assert kernel["waits"] and not kernel["atomics"] and " STACK:0 " in kernel["resources"], kernel
        assert kernel["whole vectors"] or not kernel["name"].endswith("_rows"), kernel


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["sm_80", "sm_100", "gfx942"])
def test_other_gpus(gpu):
    assert names(compiled(gpu, module=MODULE)) == KERNELS
