"""Check a contest's results, then time its candidates in turns."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .case import Contest

EVICTION_BYTES = 256 << 20
SHORTEST_SAMPLE = 1e-3  # Seconds. Quicker calls are timed in batches.
SETTLING = 0.05  # Seconds of untimed rounds on a GPU. Calls that follow the release of gigabytes run a sixth slower.

Call = Callable[[], Any]
Sampler = Callable[[int], list[float]]


def _tensors(result: Any) -> list[Tensor]:
    return [tensor.detach() for tensor in ([result] if isinstance(result, Tensor) else result)]


def _error(result: Tensor, expected: Tensor) -> float:
    if result.shape != expected.shape:
        raise AssertionError(f"the result has shape {list(result.shape)}; expected {list(expected.shape)}")
    if torch.equal(result, expected.to(result.dtype)):
        return 0.0
    expected = expected.float()
    return float((result.float() - expected).abs_().max() / expected.abs().max())


def check(contest: Contest) -> None:
    """Ours runs first, so that the allocator cannot hand it a buffer that already holds the answer."""
    checked = {name: call for name, call in contest.candidates.items() if name not in contest.unchecked}
    if not checked:
        return
    results = {name: [tensor.clone() for tensor in _tensors(call())] for name, call in checked.items()}
    if contest.expected is None and len(results) < 2:
        raise AssertionError("there is nothing to check against: give `expected`")
    expected = _tensors(contest.expected()) if contest.expected else results.pop(list(results)[1])
    for name, result in results.items():
        for index, pair in enumerate(zip(result, expected, strict=True)):
            if not (error := _error(*pair)) <= contest.tolerance:
                raise AssertionError(f"{name}'s result {index} is off by {error:.3g}; allowed {contest.tolerance:g}")


@functools.cache
def _eviction(device: torch.device) -> Call:
    return torch.ones(EVICTION_BYTES // 4, device=device).sum


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Finds a call that cannot be captured beforehand: a failed capture would spoil every later case."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _captured(call: Call) -> Call:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Not torch.cuda.graph, which may collect garbage: slow, with transformers loaded.
        with _refusing_to_wait():
            call()
        stream.synchronize()
        torch.cuda.empty_cache()  # A capture cannot reclaim what earlier graphs held.
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    return graph.replay


def _event_sampler(call: Call, device: torch.device) -> Sampler:
    def sample(count: int) -> list[float]:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in pairs:
            _eviction(device)()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e-3 for start, end in pairs]

    return sample


def _wall_sampler(call: Call, device: torch.device, evict: bool = False) -> Sampler:
    settle = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def once(batch: int) -> float:
        if evict:
            _eviction(device)()
        settle()
        start = time.perf_counter()
        for _ in range(batch):
            call()
        settle()
        return (time.perf_counter() - start) / batch

    batch = 1 if evict else max(1, int(SHORTEST_SAMPLE / once(1)))
    if batch > 1 and device.type == "cuda":
        batch *= 4  # Spreads the cost of the last wait.
    return lambda count: [once(batch) for _ in range(count)]


def _medians(samplers: dict[str, Sampler], rounds: int, repeats: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(rounds):
        for name, sample in samplers.items():
            samples[name] += sample(repeats)
    return {name: statistics.median(times) for name, times in samples.items()}


def measure(contest: Contest, device: torch.device) -> tuple[dict[str, float], dict[str, float]]:
    """Each candidate's median seconds, and its eager wall time if the first came from a CUDA graph."""
    calls = contest.candidates
    for name in contest.unchecked:
        calls[name]()
    if device.type == "cpu" or contest.clock == "wall":
        samplers = {name: _wall_sampler(call, device, contest.evict) for name, call in calls.items()}
        return _medians(samplers, contest.rounds, contest.repeats), {}
    prepare = _captured if contest.clock == "graph" else lambda call: call
    samplers = {name: _event_sampler(prepare(call), device) for name, call in calls.items()}
    settled = time.perf_counter() + SETTLING
    while time.perf_counter() < settled:
        _medians(samplers, 1, contest.repeats)
    seconds = _medians(samplers, contest.rounds, contest.repeats)
    if contest.clock == "events" or not contest.eager:
        return seconds, {}
    return seconds, _medians({name: _wall_sampler(call, device) for name, call in calls.items()}, 1, 3)
