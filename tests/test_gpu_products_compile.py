"""The GEMM and moe kernels compile for each GPU within its shared memory, and the intended ones are chosen."""

import pytest

from tests.targets import HAS_TRITON
from tests.test_gpu_tiles_compile import compiled

pytestmark = [pytest.mark.skipif(not HAS_TRITON, reason="needs Triton"), pytest.mark.slow]

MODULE = "tests.gpu_products_offline"


def test_hopper_runs_its_own_kernel_and_compiles_nothing_for_a_new_token_count():
    report = compiled("sm_90", "names", "barriers", "variants", module=MODULE)
    for name in ("few tiles", "many rows", "chain", "training", "int4", "int4 in f16", "w8a8", "fp8_block"):
        assert {"warp_specialized", "tiled"} & {*report["names"][name]} == {"warp_specialized"}, name
    assert report["names"]["one token"] == ["by_slot", "by_token"]
    assert report["variants"] == 0
    started, ended = report["barriers"]
    assert started == ended > 0


@pytest.mark.parametrize(
    ("gpu", "large", "has_fp8"),
    [
        ("sm_80", "tiled", False),
        pytest.param("sm_89", "tiled", True, marks=pytest.mark.exhaustive),  # It has the least shared memory.
        ("sm_100", "persistent", True),
        ("gfx942", "tiled", False),
    ],
)
def test_other_gpus(gpu, large, has_fp8):
    names = compiled(gpu, "names", module=MODULE)["names"]
    assert names["many rows"] == [large]
    declined = set() if has_fp8 else {"fp8_block", "nvfp4, few tokens"}  # Its scales are fp8.
    assert {name for name, kernels in names.items() if kernels is None} == declined
