"""Cheap launches of Triton kernels. The host code's private Triton calls are here and in compiler_threads.py.

Importing this imports Triton, so back ends do it inside `plan`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence, Sized
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton import JITFunction, knobs
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITCallable
from triton.tools.tensor_descriptor import TensorDescriptor

from ...core import torch_internals
from ...core.spec import Spec
from ...core.types import DataType
from .compiler_threads import load_compiler
from .rehearsal import is_rehearsing

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")
Retype = Callable[[Any], object]


def triton_type(data_type: DataType) -> tl.dtype:
    return getattr(tl, data_type.triton or "uint8")


class _Constant(tl.constexpr):
    """The compiler looks through a constexpr by itself, but the interpreter does not."""

    value: Sized

    def __getattr__(self, name: str) -> object:
        return getattr(self.__dict__.get("value"), name)

    def __len__(self) -> int:
        return len(self.value)


def constants(record: Record) -> Record:
    """A frozen dataclass whose fields device code can put in shapes and hand to other functions."""

    def wrapped(value: object) -> object:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return _Constant(constants(value))
        if type(value) is tuple:
            return _Constant(value)
        return tl.constexpr(value) if type(value) in (int, str) else value

    return dataclasses.replace(record, **{name: wrapped(value) for name, value in vars(record).items()})


def _addresses(value: object) -> object:
    """The launcher asks the driver about each tensor, and takes an address as it is."""
    if isinstance(value, tuple):
        return tuple(map(_addresses, value))
    return value.data_ptr() if isinstance(value, Tensor) else value


def hash_callees_first(function: object, callers: tuple[object, ...] = ()) -> None:
    """Triton 3.6 gives a function another hash if one that it calls has been hashed before. Its cache on disk would
    then serve only a process that uses the kernels in the same order.
    """
    if not isinstance(function, JITCallable) or function.hash or any(function is caller for caller in callers):
        return
    names = function.fn.__code__.co_names
    for used in map(function.__globals__.get, names):
        for callee in map(vars(used).get, names) if isinstance(used, ModuleType) else (used,):
            hash_callees_first(callee, (*callers, function))
    _ = function.cache_key


class _Compiled(NamedTuple):
    owner: object  # From Triton 3.8 `function` is unloaded with it, and Triton keeps only one of two threads' copies.
    launcher: Callable[..., None]
    function: int
    metadata: object
    trailing: Sequence[object]


class Launch:
    """A kernel bound to its grid and, by name, to its trailing arguments and options. Call it with the leading ones.

    Only the first call lets Triton specialize. Later ones must match it in types, alignment and which arguments are
    None, as the calls of one plan do; they may give a tensor's address in its place. `retype` gives the first
    argument its element types, where it comes as bytes.
    """

    def __init__(
        self,
        kernel: JITFunction,
        grid: Sequence[int],
        device: torch.device,
        retype: Retype | None = None,
        /,
        **bound: object,
    ) -> None:
        self._kernel, self._device, self._retype = kernel, device, retype
        self._bound = {
            "enable_fp_fusion": True,  # Triton 3.10 turns the default off.
            "sanitize_overflow": knobs.runtime.debug,  # Otherwise Triton writes these checks only to delete them.
            **bound,
        }
        self._grid = (*grid, 1, 1)[:3]
        hash_callees_first(kernel)
        self._compiled: _Compiled | None = None

    def __call__(self, *leading: object) -> None:
        if is_rehearsing():
            self._prepare(leading)
        elif self._compiled is None or torch_internals.current_device() != self._device.index:
            self._through_triton(leading)
        else:
            _, run, function, metadata, trailing = self._compiled
            stream = torch_internals.current_stream(self._device.index)
            run(*self._grid, stream, function, metadata, None, None, None, *leading, *trailing)

    def _retyped(self, leading: tuple[object, ...]) -> tuple[object, ...]:
        return (self._retype(leading[0]), *leading[1:]) if self._retype else leading

    def _prepare(self, leading: tuple[object, ...]) -> None:
        """Take the kernel if Triton has it, and else have it start to compile. A real call meets any failure again."""
        if self._compiled is not None or 0 in self._grid or self._device.type != "cuda":
            return
        with torch.cuda.device(self._device), contextlib.suppress(Exception):
            load_compiler()
            compiled = self._kernel.run(*self._retyped(leading), grid=self._grid, warmup=True, **self._bound)
            if isinstance(compiled, CompiledKernel):
                compiled._init_handles()
                self._keep(compiled, len(leading))

    def _through_triton(self, leading: tuple[object, ...]) -> None:
        if 0 in self._grid:
            return
        leading = self._retyped(leading)
        if self._device.type != "cuda":
            with np.errstate(all="ignore"):  # The interpreter computes masked lanes too.
                self._kernel[self._grid](*leading, **self._bound)
            return
        with torch.cuda.device(self._device):
            if self._compiled is not None:
                return self(*leading)
            compiled = self._kernel[self._grid](*leading, **self._bound)
        if compiled is not None:  # The interpreter compiles nothing.
            self._keep(compiled, len(leading))

    def _keep(self, compiled: CompiledKernel, leading_count: int) -> None:
        parameters = self._kernel.params[leading_count:]
        trailing = [_addresses(self._bound.get(parameter.name, parameter.default)) for parameter in parameters]
        self._compiled = _Compiled(compiled, compiled.run, compiled.function, compiled.packed_metadata, trailing)


class TmaDescriptors:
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

    def __call__(self, tensor: Tensor) -> object:
        descriptor = object.__new__(type(self._template))  # The template has passed the constructor's slow checks.
        base = tensor if tensor.dtype is self._dtype else tensor.view(self._dtype)
        descriptor.__dict__.update(self._template.__dict__, base=base)
        return descriptor


def _gluon_descriptor(fields: tuple[object, ...], data_type: DataType) -> object:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

    return GluonDescriptor(*fields, NVMMASharedLayout.get_default_for(fields[-1], triton_type(data_type)))
