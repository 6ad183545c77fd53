"""Capture a step as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch_internals import Pool, abandon_pool, forget_blas_workspaces
from . import segments
from .stock import Declined

_QUIET_SECONDS = 2.0
_capturing = threading.RLock()
_last_calls: weakref.WeakKeyDictionary[threading.Thread, float] = weakref.WeakKeyDictionary()


class Graph(NamedTuple):
    replay: Callable[[], None]
    result: Tensor  # Each replay overwrites it.
    nbytes: int


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@contextlib.contextmanager
def calling() -> Iterator[None]:
    """Around each call of an optimized model.

    A thread that samples or synchronizes while another captures gets an error from PyTorch. So a call waits for a
    capture to end, and none begins while other threads are making calls.
    """
    thread = threading.current_thread()
    with _capturing:
        _last_calls[thread] = math.inf
    try:
        yield
    finally:
        _last_calls[thread] = time.monotonic()


def capture_if_alone(step: Callable[[], Tensor], device: torch.device) -> Graph | None:
    with _capturing:
        recently, this = time.monotonic() - _QUIET_SECONDS, threading.current_thread()
        if any(thread is not this and thread.is_alive() and last > recently for thread, last in _last_calls.items()):
            return None
        return capture(step, device)


def capture(step: Callable[[], Tensor], device: torch.device) -> Graph:
    """The step must have run once, so that nothing is left to compile or load. Raises `Declined` if this fails.

    `torch.cuda.graph` would collect garbage, which takes longer than all the rest, and not recover from a failure.
    """
    pool = torch.cuda.graph_pool_handle()
    with torch.cuda.device(device), _without_collection(), _own_blas_workspace():
        torch.cuda.empty_cache()  # Only this returns the memory of earlier graphs, and it cannot run during a capture.
        before = torch.cuda.memory_reserved()
        with torch.cuda.stream(_capture_stream(device)):
            try:
                replay, result = segments.record(step, device, functools.partial(_recording, pool))
            except RuntimeError as error:
                raise Declined(f"capture failed: {str(error).partition(chr(10))[0]}") from error
        return Graph(replay, result, max(torch.cuda.memory_reserved() - before, 0))


@contextlib.contextmanager
def _recording(pool: Pool) -> Iterator[Callable[[], None]]:
    """Graphs that share a pool may pass tensors on to each other, if they are replayed in the same order."""
    _begin(graph := torch.cuda.CUDAGraph(), pool)
    try:
        yield graph.replay
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The step's own error says more.
            _end(graph, pool)
        raise
    _end(graph, pool)


def _begin(graph: torch.cuda.CUDAGraph, pool: Pool) -> None:
    with torch.inference_mode(False):  # It makes tensors for the random generator, which every later capture writes.
        graph.capture_begin(pool, capture_error_mode="thread_local")


def _end(graph: torch.cuda.CUDAGraph, pool: Pool) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # The allocator and the random generator both believe that the capture goes on. A good one resets the latter.
        abandon_pool(torch.cuda.current_device(), pool)
        good = torch.cuda.CUDAGraph()
        _begin(good, torch.cuda.graph_pool_handle())
        torch.zeros(1, device="cuda")
        good.capture_end()
        raise


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. Nothing ever runs on this one, so it has nothing to wait for."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector might free another graph, which spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _own_blas_workspace() -> Iterator[None]:
    """PyTorch keeps one for each stream. Left there, it would lie in one graph's memory and be used by the next."""
    forget_blas_workspaces()
    try:
        yield
    finally:
        forget_blas_workspaces()
