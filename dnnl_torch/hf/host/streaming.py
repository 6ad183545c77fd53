"""Run a layer of experts on the GPU, on a copy of its weights that is made while the layer before it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ...core.records import leaves, map_leaves
from ..model_internals import forward_pass
from ..torch_internals import backward_pass
from . import link
from .placement import place_of

# These are of the order of a PCIe 4 or 5 link, and of one core with a few rows for each expert. Near the point where
# the two ways take equally long, it matters little which is chosen.
_LINK_BYTES_PER_SECOND = 40e9
_THREAD_FLOPS = 35e9
_MOST_OF_THE_DEVICE = 0.5
"""The share of a GPU's memory that two layers may take."""

_NAMES = {f"{name}_proj{end}" for name in ("gate_up", "up", "down") for end in ("", "_bias")}


def pays(module: nn.Module, rows: int, device: torch.device) -> bool:
    """Whether the host would take longer to multiply this many token-expert pairs than to send all the weights."""
    tensors = _tensors(module)
    matrices = [tensor for tensor in tensors.values() if tensor.ndim == 3]
    flops = 2 * rows * sum(each.shape[1] * each.shape[2] for each in matrices)
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    if flops / (_THREAD_FLOPS * torch.get_num_threads()) <= nbytes / _LINK_BYTES_PER_SECOND:
        return False
    # A gate or a norm with tensors of its own would find them on the host.
    is_whole = {name for name, _ in (*module.named_parameters(), *module.named_buffers())} <= _NAMES
    return is_whole and 2 * nbytes <= _MOST_OF_THE_DEVICE * link.capacity(device)


def stream(module: nn.Module, layer: Callable[..., Tensor], arguments: Sequence[object]) -> Tensor:
    """`layer(copies, *arguments)` on the first argument's device, where `copies` has the module's tensors by name."""
    job = _Job(module, _tensors(module), layer, map_leaves(arguments, Tensor, lambda tensor: _Hole()))
    result: Tensor = _Streamed.apply(job, *leaves(arguments, Tensor), *job.sources.values())  # type: ignore[no-untyped-call]
    return result


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False))


class _Hole:
    """Where a tensor goes among a job's arguments."""


class _Job(NamedTuple):
    module: nn.Module
    sources: dict[str, Tensor]
    layer: Callable[..., Tensor]
    arguments: list[object]

    def run(self, copies: Mapping[str, Tensor], given: Sequence[Tensor]) -> Tensor:
        tensors = iter(given)
        return self.layer(copies, *map_leaves(self.arguments, _Hole, lambda hole: next(tensors)))

    def fetch(self, device: torch.device, step: int) -> dict[str, Tensor]:
        """The weights on the device. Those of the layer `step` places on start to follow.

        An upload serves only the pass that began it: an optimizer may change the weights between two, unnoticed.
        """
        place, current = place_of(self.module), _current_pass()
        upload = place.residence.take_upload(current)
        if upload is None or upload.device != device or not _are_same(upload.sources, self.sources):
            del upload  # Its memory may serve the next.
            upload = link.Upload(self.sources, device)
        copies = upload.result()
        following = None if current is None else place.neighbour(step)
        if following is None:
            upload.release_sources()
        else:
            is_same = following is self.module
            place.residence.keep_upload(current, upload if is_same else link.Upload(_tensors(following), device))
        return copies


def _current_pass() -> object:
    """None outside both a backward pass and a model's `forward`."""
    return forward_pass() if (number := backward_pass()) is None else number


def _are_same(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)


class _Streamed(torch.autograd.Function):
    """It saves no copy of the weights, or every layer's would be on the GPU by the end of the forward pass.

    The backward pass fetches them again, and repeats the layer while the next copy is under way.
    """

    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Tensor) -> Tensor:
        given = tensors[: -len(job.sources)]
        ctx.job, device = job, given[0].device
        ctx.save_for_backward(*given)
        # Within a backward pass this is a checkpoint's repeat, and the same layer's gradient comes next.
        copies = job.fetch(device, step=1 if backward_pass() is None else 0)
        return job.run(copies, [tensor.to(device) for tensor in given])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        job: _Job = ctx.job
        given, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        copies = job.fetch(grad.device, step=-1)
        local = [*(tensor.to(grad.device) for tensor in given), *copies.values()]
        inputs = [tensor.detach().requires_grad_(need) for tensor, need in zip(local, needs, strict=True)]
        with torch.enable_grad():
            result = job.run(dict(zip(copies, inputs[len(given) :], strict=True)), inputs[: len(given)])
        found = iter(torch.autograd.grad(result, [each for each in inputs if each.requires_grad], grad))
        origins = (*given, *job.sources.values())
        return None, *(next(found).to(each.device) if need else None for each, need in zip(origins, needs, strict=True))
