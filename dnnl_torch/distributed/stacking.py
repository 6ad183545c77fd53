"""Check that all that an experts module holds for each expert is in parameters stacked on dimension 0."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..core.errors import InvalidArguments
from ..layout.packed import Packed, form_of
from .shards import has_whole_experts

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def stacked_parameters(experts: nn.Module) -> dict[str, nn.Parameter]:
    """A parameter that is tied appears under each of its names."""
    return dict(experts.named_parameters(recurse=False, remove_duplicate=False))


def experts_per_rank(experts: nn.Module, mesh: DeviceMesh) -> int:
    """Raises on every rank if the module cannot be sharded."""
    parameters = stacked_parameters(experts)
    state = dict(_other_state(experts))
    layout = {name: _layout(value) for name, value in parameters.items()}
    layouts = [(layout, state)] * mesh.size()
    dist.all_gather_object(layouts, (layout, state), group=mesh.get_group())
    if any(other != layout for other, _ in layouts):
        theirs = [other for other, _ in layouts]
        raise InvalidArguments(f"ExpertParallel: the parameters are {theirs}, rank by rank; expected the same on all")
    counts = {len(value) if value.ndim else 0 for value in parameters.values()}
    if len(counts) != 1 or not any(value.ndim == 3 for value in parameters.values()):
        raise InvalidArguments(f"ExpertParallel: {type(experts).__name__} has no weights stacked by expert")
    count = counts.pop()
    for name, value in experts.named_parameters():
        if name not in parameters:  # It might be indexed by expert, and a rank's ids are its own.
            raise InvalidArguments(f"ExpertParallel: {name} belongs to a submodule; expected only stacked parameters")
        if isinstance(value, DTensor):
            raise InvalidArguments(f"ExpertParallel: {name} is a DTensor; expected a plain tensor")
        if isinstance(value, Packed) and not has_whole_experts(value):
            raise InvalidArguments(f"ExpertParallel: {name} is {value!r}; expected each expert in bytes of its own")
    if count % mesh.size():
        raise InvalidArguments(f"ExpertParallel: there are {count} experts; expected a multiple of {mesh.size()} ranks")
    if mesh.size() > 1:
        for _, shapes in layouts:
            _require_shared(shapes, count)
    return count // mesh.size()


def _layout(value: Tensor) -> tuple[object, ...]:
    form = [str(form_of(value))] if isinstance(value, Packed) else []
    return *value.shape, value.dtype, value.requires_grad, *form


def _require_shared(shapes: dict[str, tuple[int, ...]], count: int) -> None:
    """Such state stays whole on every rank, where a rank's own ids would pick the wrong entries of it.

    It is not cut up, since its shape cannot tell a scale for each expert from a table of ids, or from a scale for each
    feature. The extra entry is for "no expert".
    """
    for name, shape in shapes.items():
        if count in shape or count + 1 in shape:
            raise InvalidArguments(
                f"ExpertParallel: {name} has shape {list(shape)} and is no parameter, with {count} experts; "
                "expected what each expert holds to be in a stacked nn.Parameter, which may have requires_grad=False"
            )


def _other_state(experts: nn.Module) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each buffer, array and container in the module and its children."""
    for name, buffer in experts.named_buffers():
        yield name, tuple(buffer.shape)
    for path, module in experts.named_modules():
        if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
            yield path, (len(module),)
        for name, value in vars(module).items():
            full_name = f"{path}.{name}" if path else name
            if isinstance(value, (Tensor, np.ndarray)):
                yield full_name, tuple(value.shape)
            elif type(value) in (list, tuple, dict) and name not in _MODULE_ATTRIBUTES:
                yield full_name, (len(value),)
