"""A step whose experts run on the host, as a CUDA graph for each stretch between two of their layers.

Each graph ends by copying the tokens to pinned memory, and the next begins by copying the host's result from there.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

import torch
from torch import Tensor

from ...core.records import map_leaves
from ..host import link
from ..host.crossing import Layer, crossing_by
from . import tape

Replay: TypeAlias = Callable[[], None]
Capturing: TypeAlias = Callable[[], AbstractContextManager[Replay]]
"""It captures what is launched within it, and gives what replays that."""


def record(step: Callable[[], Tensor], device: torch.device, capturing: Capturing) -> tuple[Replay, Tensor]:
    """What replays the step, and where it leaves the result. A step that never leaves the device is one graph."""
    with contextlib.ExitStack() as stack:
        recorder = _Recorder(stack, capturing)
        recorder.resume()
        with crossing_by(recorder.cross):
            result = step()
    first, *others = recorder.graphs
    if not others:
        return first, result
    return functools.partial(_replay, device, first, list(zip(recorder.work, others, strict=True))), result


def _replay(device: torch.device, first: Replay, rest: Sequence[tuple[Replay | None, Replay]]) -> None:
    wait = link.waiter(device)
    first()
    for work, graph in rest:
        if work is not None:
            wait()
            work()
        graph()


class _Recorder:
    """All layers share one buffer each way, as the host and the device take turns."""

    def __init__(self, stack: contextlib.ExitStack, capturing: Capturing) -> None:
        self.graphs: list[Replay] = []
        self.work: list[Replay | None] = []  # What the host does after each graph but the last.
        self._stack, self._capturing = stack, capturing
        self._buffers: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def resume(self) -> None:
        self.graphs.append(self._stack.enter_context(self._capturing()))

    def cross(self, layer: Layer, tokens: Sequence[Tensor], operands: Sequence[object]) -> Tensor:
        # One copy is quicker than several. With the widest type first, each part is aligned.
        order = sorted(range(len(tokens)), key=lambda index: -tokens[index].element_size())
        joined = torch.cat([tokens[index].contiguous().view(-1).view(torch.uint8) for index in order])
        inbox, outbox = self._buffers_for(joined.nbytes, tokens[0].nbytes)
        inbox.copy_(joined, non_blocking=True)
        self._stack.close()
        parts = dict(zip(order, inbox.zero_().split([tokens[index].nbytes for index in order]), strict=True))
        received = [_seen_as(parts[index], like) for index, like in enumerate(tokens)]
        self.work.append(_host_work(layer, [*received, *map_leaves(operands, Tensor, tape.alias)], outbox))
        self.resume()
        return tokens[0].new_empty(tokens[0].shape).copy_(_seen_as(outbox, tokens[0]), non_blocking=True)

    def _buffers_for(self, inward: int, outward: int) -> tuple[Tensor, Tensor]:
        if (inward, outward) not in self._buffers:
            self._stack.close()  # Memory cannot be pinned during a capture.
            self._buffers[inward, outward] = link.staging(inward), link.staging(outward)
            self.work.append(None)
            self.resume()
        return self._buffers[inward, outward]


def _seen_as(buffer: Tensor, like: Tensor) -> Tensor:
    return buffer.view(like.dtype).view(like.shape)


def _host_work(layer: Layer, arguments: Sequence[object], outbox: Tensor) -> Replay:
    """The layer's kernels, bound to their tensors. Any Python between them would run with cold caches."""
    kernels, result = tape.record(lambda: tape.launched(layer)(*arguments))
    assert result.is_contiguous() and result.nbytes == outbox.nbytes

    def work() -> None:
        kernels()
        ctypes.memmove(outbox.data_ptr(), result.data_ptr(), result.nbytes)

    return work
