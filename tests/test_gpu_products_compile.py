"""The GEMM and moe kernels compile for each GPU within its shared memory, and the intended ones are chosen."""

import pytest

from tests.targets import HAS_TRITON
from tests.test_gpu_tiles_compile import compiled

pytestmark = [pytest.mark.skipif(not HAS_TRITON, reason="needs Triton"), pytest.mark.slow]

MODULE = "tests.gpu_products_offline"
FEW_QUANTIZED_ROWS = (
    "dense nvfp4, few rows",
    "int4, few tokens",
    "int4 in f16",
    "nvfp4, few tokens",
    "w8a8, few tokens",
    "a gradient through int4",
)


def products(kernels):
    return {"warp_specialized", "quantized_persistent", "quantized_blocks", "tiled"} & {*kernels}


def test_hopper_runs_its_own_kernel_and_compiles_nothing_for_a_new_token_count():
    report = compiled("sm_90", "names", "crowded", "races", "barriers", "variants", module=MODULE)
    for name in ("few tiles", "many rows", "chain", "training", "w8a8", "fp8_block"):
        assert products(report["names"][name]) == {"warp_specialized"}, name
    for name in ("int4", "w4a8"):
        assert products(report["names"][name]) == {"quantized_persistent"}, name
    for name in FEW_QUANTIZED_ROWS:
        assert products(report["names"][name]) == {"quantized_blocks"}, name
    assert report["names"]["one token"] == ["by_slot", "by_token"]
    assert all(names.count("quantized_persistent") == 2 for names in report["crowded"].values())
    assert report["races"] == []
    assert report["variants"] == 0
    started, ended = report["barriers"]
    assert started == ended > 0


@pytest.mark.parametrize(
    ("gpu", "large"),
    [
        ("sm_86", "tiled"),  # It has the least shared memory, and no fp8.
        *(pytest.param(gpu, "tiled", marks=pytest.mark.exhaustive) for gpu in ("sm_80", "sm_89")),
        ("sm_100", "persistent"),
        pytest.param("sm_120", "persistent", marks=pytest.mark.exhaustive),
        ("gfx942", "tiled"),
    ],
)
def test_other_gpus(gpu, large):
    names = compiled(gpu, "names", module=MODULE)["names"]
    assert names["many rows"] == [large]
    assert [name for name, kernels in names.items() if kernels is None] == []
    quantized = "tiled" if gpu == "gfx942" else "quantized_blocks"
    assert all(products(names[name]) == {quantized} for name in FEW_QUANTIZED_ROWS)
