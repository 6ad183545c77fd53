"""What dispatch may know about a tensor: everything but its values."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import torch_internals
from .errors import InvalidArguments
from .types import DataType, data_type

ALIGNMENT = 16
"""Bytes. The widest load of a GPU thread, and what TMA asks of bases and strides."""


FAR_ADDRESS = 1 << 36
"""A view of freed storage, such as FSDP leaves, has its bare offset for an address. No offset is this large."""


class Spec(NamedTuple):
    """A strided view from some tensor's data pointer on. Strides count elements, even 4-bit ones."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    type: DataType
    device: torch.device
    alignment: int = ALIGNMENT  # The largest power of two, up to ALIGNMENT, that divides its address.

    @classmethod
    def dense(
        cls, shape: Sequence[int], type: DataType, device: torch.device, order: Sequence[int] | None = None
    ) -> Spec:
        """A new tensor whose dimensions lie in `order`, slowest first. The default is row-major."""
        strides, step = [0] * len(shape), 1
        for dim in reversed(order or range(len(shape))):
            strides[dim] = step
            step = step * torch.sym_max(shape[dim], 1)
        return cls(tuple(shape), tuple(strides), type, device)

    @property
    def aligned(self) -> bool:
        return self.alignment == ALIGNMENT

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions as they lie in memory, slowest first."""
        return tuple(sorted(range(self.ndim), key=lambda dim: -self.strides[dim]))

    @property
    def span(self) -> int:
        """Elements from the first to one past the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return last + 1 if self.numel else 0

    @property
    def mT(self) -> Spec:
        (*shape, rows, columns), (*strides, down, across) = self.shape, self.strides
        return self._replace(shape=(*shape, columns, rows), strides=(*strides, across, down))

    def broadcast_to(self, shape: Sequence[int], argument: str) -> Spec:
        """The same data seen in `shape`, with stride 0 wherever it repeats."""
        missing = len(shape) - self.ndim
        if missing < 0 or any(
            have != want and have != 1 for have, want in zip(self.shape, shape[missing:], strict=True)
        ):
            raise InvalidArguments(
                f"{argument} has shape {list(self.shape)}, which does not broadcast to {list(shape)}"
            )
        strides = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=tuple(shape), strides=(0,) * missing + tuple(strides))

    def require_device(self, device: torch.device, argument: str) -> None:
        if self.device != device:
            raise InvalidArguments(f"{argument} is on {self.device}; expected {device}, like the first operand")

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.type.storage, device=self.device)

    def allocator(self) -> Callable[[], Tensor]:
        """`empty`, at a third of the cost. It is for plans, as modes and fake tensors do not see it."""
        return torch_internals.allocator(self.shape, self.strides, self.type.storage, self.device)

    def view(self, tensor: Tensor) -> Tensor:
        """`tensor`'s memory as this spec describes it."""
        return tensor.view(self.type.storage).as_strided(self.shape, self.strides)


T = TypeVar("T")
"""In the record of a call: a `Tensor` when it runs, and a `Spec` when it is described."""


def has_memory(tensor: Tensor) -> bool:
    return tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()


def spec_of(tensor: Tensor, *, has_data: bool = True) -> Spec:
    """Without `has_data` the tensor may be fake, and counts as aligned."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InvalidArguments("an operand is sparse or nested; expected a dense tensor")
    if has_data and tensor.numel() and not tensor.is_meta and not has_memory(tensor):
        raise InvalidArguments(
            f"an operand of shape {list(tensor.shape)} has no memory; its storage was freed, "
            "or a Packed was assigned to its .data"
        )
    alignment = math.gcd(tensor.data_ptr(), ALIGNMENT) if has_data else ALIGNMENT
    type = data_type(tensor.dtype, "an operand's dtype")
    return Spec(tuple(tensor.shape), tensor.stride(), type, tensor.device, alignment)


def specify(value: object, *, has_data: bool = True) -> Any:
    """A call as its `describe` function sees it: the same records, with specs for tensors and tuples for lists."""
    if isinstance(value, Tensor):
        return spec_of(value, has_data=has_data)
    if isinstance(value, (list, tuple)) and not isinstance(value, Spec):
        items = [specify(item, has_data=has_data) for item in value]
        return getattr(value, "_make", tuple)(items)
    return value


_OWN_FINGERPRINT = frozenset({type(None), str, torch.dtype, DataType, Spec})


def fingerprint(value: object) -> Hashable:
    """A cheap hashable stand-in: values with equal fingerprints are specified alike."""
    if (kind := type(value)) in _OWN_FINGERPRINT:
        return value
    if isinstance(value, Tensor):
        misalignment = at % ALIGNMENT if (at := value.data_ptr()) > FAR_ADDRESS or has_memory(value) else None
        return value.shape, value.stride(), value.dtype, value.device, misalignment
    if isinstance(value, (list, tuple)):
        return tuple(map(fingerprint, value))
    if isinstance(value, (float, int)):
        return kind.__name__, repr(value)  # == would confuse 1 with 1.0 and 0.0 with -0.0, and never find a NaN.
    return value
