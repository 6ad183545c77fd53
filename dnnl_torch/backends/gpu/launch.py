"""Cheap launches of Triton kernels. Every private Triton call of the host code is here.

Importing this imports Triton, so back ends do it inside `plan`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...core import torch_internals
from ...core.spec import Spec
from ...core.types import DataType

Retype = Callable[[Any], Any]


def triton_type(data_type: DataType) -> Any:
    return getattr(tl, data_type.triton or "uint8")


class _Constant(tl.constexpr):
    """The compiler looks through a constexpr by itself, but the interpreter does not."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("value"), name)

    def __len__(self) -> int:
        return len(self.value)


def constants(record: Any) -> Any:
    """A frozen dataclass whose fields device code can put in shapes and hand to other functions."""

    def wrapped(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return _Constant(constants(value))
        if type(value) is tuple:
            return _Constant(value)
        return tl.constexpr(value) if type(value) in (int, str) else value

    return dataclasses.replace(record, **{name: wrapped(value) for name, value in vars(record).items()})


def _addresses(value: Any) -> Any:
    """The launcher asks the driver about each tensor, and takes an address as it is."""
    if isinstance(value, tuple):
        return tuple(map(_addresses, value))
    return value.data_ptr() if isinstance(value, Tensor) else value


class Launch:
    """A kernel bound to its grid and, by name, to its trailing arguments and options. Call it with the leading ones.

    Only the first call lets Triton specialize. Later ones must match it in types, alignment and which arguments are
    None, as the calls of one plan do; they may give a tensor's address in its place. `retype` gives the first
    argument its element types, where it comes as bytes.
    """

    def __init__(
        self, kernel: Any, grid: Sequence[int], device: torch.device, retype: Retype | None = None, **bound: Any
    ) -> None:
        self._kernel, self._bound, self._device, self._retype = kernel, bound, device, retype
        self._grid = (*grid, 1, 1)[:3]
        self._compiled: tuple[Any, ...] | None = None

    def __call__(self, *leading: Any) -> None:
        if self._compiled is None or torch_internals.current_device() != self._device.index:
            self._through_triton(leading)
        else:
            run, function, metadata, trailing = self._compiled
            stream = torch_internals.current_stream(self._device.index)
            run(*self._grid, stream, function, metadata, None, None, None, *leading, *trailing)

    def _through_triton(self, leading: tuple[Any, ...]) -> None:
        if 0 in self._grid:
            return
        if self._retype:
            leading = (self._retype(leading[0]), *leading[1:])
        if self._device.type != "cuda":
            with np.errstate(all="ignore"):  # The interpreter computes masked lanes too.
                self._kernel[self._grid](*leading, **self._bound)
            return
        with torch.cuda.device(self._device):
            if self._compiled is not None:
                return self(*leading)
            compiled = self._kernel[self._grid](*leading, **self._bound)
        if compiled is not None:  # The interpreter compiles nothing.
            parameters = self._kernel.params[len(leading) :]
            trailing = [self._bound.get(parameter.name, parameter.default) for parameter in parameters]
            self._compiled = compiled.run, compiled.function, compiled.packed_metadata, _addresses(tuple(trailing))


class Window:
    """Turns tensors that lie as `spec` says into TMA descriptors for tiles of shape `block`.

    A ragged one is addressed by `triton.tools.ragged_tma`, and clips rows at the end of a group.
    """

    def __init__(self, spec: Spec, block: Sequence[int], *, ragged: bool = False, gluon: bool = False) -> None:
        shape, strides, block = list(spec.shape), list(spec.strides), list(block)
        if ragged:
            # Two more dimensions, whose offsets wrap around, move the hardware's bound to any row.
            shape = [0x7FFF0000, 0x7FFF0000, 1 << 30, *shape[1:]]
            strides, block = [(1 << 34) - strides[0], strides[0], *strides], [1, 1, *block]
        fields = (torch.empty(0, dtype=spec.type.storage, device="cpu"), shape, strides, block)
        self._dtype = spec.type.storage
        self._template = _gluon_descriptor(fields, spec.type) if gluon else TensorDescriptor(*fields)

    def __call__(self, tensor: Tensor) -> Any:
        descriptor = object.__new__(type(self._template))  # The template has passed the constructor's slow checks.
        base = tensor if tensor.dtype is self._dtype else tensor.view(self._dtype)
        descriptor.__dict__.update(self._template.__dict__, base=base)
        return descriptor


def _gluon_descriptor(fields: tuple[Any, ...], data_type: DataType) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

    return GluonDescriptor(*fields, NVMMASharedLayout.get_default_for(fields[-1], triton_type(data_type)))
