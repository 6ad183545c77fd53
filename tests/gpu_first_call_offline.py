"""moe's first calls on a make-believe H100: Triton's real compiler, and a driver that only notes the launches."""

import contextlib
import itertools
import json
import threading
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend
from triton.experimental.gluon._runtime import GluonASTSource

import dnnl_torch as dt
from dnnl_torch.backends.gpu import device
from dnnl_torch.backends.gpu.launch import Launch
from dnnl_torch.core import torch_internals
from tools.offline import GPUS

TARGET, GPU = GPUS["sm_90"]


class Driver:
    def __init__(self):
        self.launches, self.loading_threads = [], set()
        self.launchers = {"ahead": set(), "used": set()}
        properties = {"max_shared_mem": GPU.shared_memory}
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: properties, load_binary=self.load_binary, unload_module=lambda _: None
        )

    def get_current_target(self):
        return TARGET

    def get_current_device(self):
        return 0

    def get_current_stream(self, _):
        return 0

    def load_binary(self, name, *_):
        self.loading_threads.add(threading.current_thread().name)
        return object(), name, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        when = "used" if threading.current_thread() is threading.main_thread() else "ahead"
        self.launchers[when].add((source.name, len(metadata.tensordesc_meta or ())))
        return lambda x, y, z, stream, function, *arguments: self.launches.append(function)


@contextlib.contextmanager
def driven_by(driver):
    create = Launch.__init__

    def create_on_cuda(launch, kernel, grid, _, *others, **bound):
        create(launch, kernel, grid, torch.device("cuda", 0), *others, **bound)

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(device, "stand_in", GPU),
        mock.patch.object(Launch, "__init__", create_on_cuda),
        mock.patch.object(torch.cuda, "device", lambda _: contextlib.nullcontext()),
        mock.patch.multiple(torch_internals, current_device=lambda: 0, current_stream=lambda _: 0),
        dt.using("triton"),
    ):
        yield


@contextlib.contextmanager
def holding_up_the_first_assembly():
    """Yields a list that says whether a second kernel got as far in the meantime."""
    arrivals, overtaken, outcome, assemble = itertools.count(), threading.Event(), [], CUDABackend.make_cubin

    def make_cubin(*arguments):
        if next(arrivals):
            overtaken.set()
        else:
            outcome.append(overtaken.wait(timeout=60))
        return assemble(*arguments)

    with mock.patch.object(CUDABackend, "make_cubin", make_cubin):
        yield outcome


def call(driver, tokens):
    driver.launches = []
    hidden, gate_up, down = (torch.empty(shape).half() for shape in ((tokens, 64), (4, 64, 256), (4, 128, 64)))
    filters, run = list(warnings.filters), triton.JITFunction.run
    with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=run) as through_triton:
        dt.moe(hidden, gate_up, down, torch.zeros(tokens, 2, dtype=torch.long), torch.empty(tokens, 2))
    return {
        "launches": driver.launches,
        "through Triton": through_triton.call_count,
        "filters kept": warnings.filters == filters,
    }


def main():
    report = {}
    triton.knobs.compilation.always_compile = True  # The disk may hold these kernels.
    with driven_by(driver := Driver()):
        with holding_up_the_first_assembly() as report["overlapped"]:
            report["first"] = call(driver, 21)
        report["launchers ahead"] = driver.launchers["ahead"] == driver.launchers["used"]
        report["again"], report["other count"] = call(driver, 21), call(driver, 23)
        with (
            mock.patch.object(GluonASTSource, "make_ir", side_effect=RuntimeError("renamed")),
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            report["without Gluon"] = call(driver, 201)
    report["warnings"] = sorted({str(each.message) for each in warned if each.category is RuntimeWarning})
    report["loading threads"] = sorted(driver.loading_threads)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
