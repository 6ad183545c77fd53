"""Fixtures that carry every test to every implementation that this machine can run."""

import collections
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import dnnl_torch as dt
from dnnl_torch.backends.cpu import isa
from dnnl_torch.core import cache
from tests import refusals
from tests.targets import DEVICES, HAS_TRITON, TARGETS


def pytest_configure(config):
    if HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1":
        from tests import interpreter

        interpreter.mend()
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A case on Triton costs a compilation or the interpreter, so of a test marked `sampled(n)` one in n is run."""
    seen = collections.Counter()
    for item in items:
        marker, chosen = item.get_closest_marker("sampled"), getattr(item, "callspec", None)
        if marker and chosen and getattr(chosen.params.get("target"), "family", None) == "triton":
            test = item.function, chosen.params.get("thorough")
            if seen[test] % marker.args[0]:
                item.add_marker("slow")
                item.add_marker("exhaustive")
            seen[test] += 1


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Runs the test once for each family and device, under `using`. refusals.py says what a family may decline."""
    with dt.using(request.param.family):
        yield request.param
    dt.synchronize()


@pytest.fixture(params=isa.usable_families(), ids="{}-cpu".format)
def family(request):
    """Runs the test once for each family of C++ kernels. A call that the family declines fails it."""
    with dt.using(request.param):
        yield request.param


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs the test once for each device, with dispatch left to choose."""
    yield torch.device(request.param)
    dt.synchronize()


@pytest.fixture
def own_plans():
    """For a test that changes how plans are made: it finds none from before, and leaves none."""
    cache.clear()
    yield
    cache.clear()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except dt.Unimplemented as declined:
        if "target" in item.fixturenames and refusals.is_expected(item.funcargs["target"].family, str(declined)):
            pytest.skip(str(declined))
        raise
