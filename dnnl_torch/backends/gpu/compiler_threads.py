"""Triton's compiler on several threads, by its private interfaces. Importing this imports Triton.

Its front end is Python, and holds the GIL. The rest is two thirds of the time and does not: MLIR, LLVM, ptxas, and in
Triton 3.6 a C compiler for each kernel's launcher. The threads never call CUDA, which a graph's capture would forbid.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import driver
from triton.runtime._async_compile import AsyncCompileMode, active_mode
from triton.runtime.cache import triton_key

Job = Callable[[], CompiledKernel]


@functools.cache
def load_compiler() -> None:
    """Triton hashes its own library and builds a module for the driver, which need not wait for each other."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(triton_key)
        driver.active.get_current_target()


@contextlib.contextmanager
def compiling_side_by_side() -> Iterator[None]:
    """Within it, a kernel that is new to Triton is left to a thread. On leaving, all that compiled are in its cache."""
    token = active_mode.set(None)  # A caller may have such a mode of its own, and Triton's do not nest.
    try:
        with (
            ThreadPoolExecutor(thread_name_prefix="dnnl_torch_compiler") as pool,
            AsyncCompileMode(_FrontEndsInTurn(pool), ignore_errors=True),
        ):
            yield
    finally:
        active_mode.reset(token)


class _FrontEndsInTurn:
    """An executor that returns from `submit` when the job has passed the front end.

    Front ends that shared the GIL would all end late, and Triton 3.6's would leave the warning filters changed.
    """

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool

    def submit(self, job: Job) -> Future[CompiledKernel]:
        source, passed = inspect.getclosurevars(job).nonlocals["src"], threading.Event()
        self._pool.submit(_build_launcher, source)
        future = self._pool.submit(_compile, job, source, passed.set)
        future.add_done_callback(lambda _: passed.set())  # It may fail, or come from the disk's cache.
        passed.wait()
        return future


def _build_launcher(source: ASTSource) -> None:
    """Into the disk's cache. Of a kernel's metadata, its text depends only on which descriptors are the hardware's."""
    descriptors: list[object] = [{} for kind in source.signature.values() if str(kind).startswith("tensordesc")]
    with contextlib.suppress(AttributeError):  # The rest is read once it has been built.
        driver.active.launcher_cls(source, SimpleNamespace(tensordesc_meta=descriptors))


def _compile(job: Job, source: ASTSource, after_front_end: Callable[[], None]) -> CompiledKernel:
    front_end = source.make_ir

    def make_ir(*arguments: Any) -> object:
        module = front_end(*arguments)
        after_front_end()
        return module

    source.make_ir = make_ir
    try:
        return job()
    finally:
        del source.make_ir
