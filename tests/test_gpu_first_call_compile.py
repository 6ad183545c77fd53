"""A layer's kernels compile side by side, and then each is launched once, in order."""

import pytest

from tests.targets import HAS_TRITON
from tests.test_gpu_tiles_compile import compiled

pytestmark = [pytest.mark.skipif(not HAS_TRITON, reason="needs Triton"), pytest.mark.slow]


def test_the_first_calls():
    report = compiled("sm_90", module="tests.gpu_first_call_offline")
    first, again, other_count = (report[name] for name in ("first", "again", "other count"))
    assert first["launches"] == again["launches"] == other_count["launches"]
    assert first["launches"][0] == "by_comparison" and first["launches"][-1] == "combine"
    assert report["overlapped"] == [True] and report["launchers ahead"]
    assert first["filters kept"] and report["loading threads"] == ["MainThread"]

    assert again["through Triton"] == 0
    assert other_count["through Triton"] == len(first["launches"])

    assert report["warnings"] == ["dnnl_torch does without its Gluon kernel: renamed"]
    products = [name for name in report["without Gluon"]["launches"] if name in ("tiled", "persistent")]
    assert len(products) == 2
