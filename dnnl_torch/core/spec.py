"""What dispatch may know about a tensor: everything but its values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
        return tensor.as_strided(self.shape, self.strides)


def has_memory(tensor: Tensor) -> bool:
    return tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()


def specify(value: Any, *, has_data: bool = True) -> Any:
    """An argument as a descriptor's builder sees it: tensors become specs, and lists tuples."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested:
            raise InvalidArguments("an operand is sparse or nested; expected a dense tensor")
        if has_data and value.numel() and not value.is_meta and not has_memory(value):
            raise InvalidArguments(
                f"an operand of shape {list(value.shape)} has no memory; its storage was freed, "
                "or a Packed was assigned to its .data"
            )
        alignment = math.gcd(value.data_ptr(), ALIGNMENT) if has_data else ALIGNMENT
        return Spec(
            tuple(value.shape), value.stride(), data_type(value.dtype, "an operand's dtype"), value.device, alignment
        )
    if isinstance(value, list) or type(value) is tuple:
        return tuple(specify(item, has_data=has_data) for item in value)
    return value


_OWN_SIGNATURE = frozenset({type(None), str, torch.dtype, DataType})


def signature(value: Any) -> Any:
    """A cheap hashable stand-in: arguments with equal signatures are specified alike."""
    kind = type(value)
    if kind in _OWN_SIGNATURE:
        return value
    if isinstance(value, Tensor):
        misalignment = at % ALIGNMENT if (at := value.data_ptr()) > FAR_ADDRESS or has_memory(value) else None
        return value.shape, value.stride(), value.dtype, value.device, misalignment
    if kind is tuple or isinstance(value, list):
        return tuple(map(signature, value))
    if isinstance(value, (float, int)):
        return kind, repr(value)  # == would confuse 1 with 1.0 and 0.0 with -0.0, and never find a NaN.
    return value
