"""`Packed`: blocked, 4-bit, compensated or quantized data that can stand where PyTorch expects a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple, NoReturn, SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.errors import InvalidArguments, Unimplemented
from ..core.torch_internals import (
    Overload,
    in_dispatch_mode,
    mark_parameter,
    tracking_versions,
    without_subclass_functions,
    wrapper_subclass,
)
from ..formats.stored import FURTHER_TABLES, TABLES, Stored, with_tables
from .compensation import Compensation
from .form import Form
from .parts import check_parts, shown_dtype

aten = torch.ops.aten
_PARTS = ("buffer", *TABLES)


class _Transposed(NamedTuple):
    """A kept `mT`. It is stale once the `.data` of a part has been replaced, which that part's address shows."""

    view: Packed
    parts: list[Tensor]  # Of both the view and its base.
    addresses: list[int]


class Packed(Tensor):
    """Data in a oneDNN layout, standing for `scales * (data - zero_points)` where it has those.

    `reorder`, `quantize` and `from_buffer` make one, and `reorder` turns one back into an ordinary tensor.
    `from_buffer`'s arguments are its attributes, and `shape` is the logical one.
    """

    __module__ = "dnnl_torch"  # Saved files name the class by this path.

    buffer: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    second_scales: Tensor | None
    float_offsets: Tensor | None
    permutation: Tensor | None
    offset_scales: Tensor | None
    _form: str
    _is_scaled: bool
    _stored: Stored[Tensor]
    _parts: tuple[Tensor, ...]  # The buffer, and the tables that it has.
    _transposed: _Transposed | None

    @staticmethod
    def from_buffer(
        buffer: Tensor,
        shape: Sequence[int],
        data_type: torch.dtype | str,
        tag: str | None,
        *,
        dtype: torch.dtype | None = None,
        scales: Tensor | None = None,
        zero_points: Tensor | None = None,
        block: Sequence[int] | None = None,
        compensation: Compensation | None = None,
    ) -> Packed:
        """Wrap flat uint8 bytes that are laid out as oneDNN would, without copying them.

        `scales` and `zero_points` are shaped as for `reorder`. With either, `dtype` is the float type that the data
        stands for, by default bfloat16.
        """
        return Packed(buffer, str(Form.checked(shape, data_type, tag, block, compensation)), dtype, scales, zero_points)

    def __new__(
        cls,
        buffer: Tensor,
        form: str,
        dtype: torch.dtype | None = None,
        scales: Tensor | None = None,
        zero_points: Tensor | None = None,
        further_tables: dict[str, Tensor] | None = None,
    ) -> Packed:
        """The stored form, whose version is in the text `form`. It may come from a file, so all of it is checked."""
        parsed = Form.parse(str(form))
        parts = Stored(buffer, scales, zero_points, str(parsed), **further_tables or {})
        for name, part in {"buffer": buffer, **parts.tables()}.items():
            if isinstance(part, Packed) or not isinstance(part, Tensor):
                raise InvalidArguments(f"{name} is {part!r:.100}; expected an ordinary tensor")
        check_parts(parsed, parts)
        return _wrap(parts.map(Tensor.detach), shown_dtype(parsed, dtype, scaled=bool(parts.tables())))

    def __init__(self, *arguments: object, **keywords: object) -> None:
        """`__new__` has done it all."""

    def __setattr__(self, name: str, value: object) -> None:
        """Views of it, such as `mT`, hold parts of their own and would keep the old one."""
        if name in _PARTS:
            raise AttributeError(f"a Packed's {name} cannot be replaced; write into it with copy_, or use from_buffer")
        super().__setattr__(name, value)

    @property
    def data_type(self) -> str:
        return form_of(self).type.name

    @property
    def tag(self) -> str:
        return str(form_of(self).tag)

    @property
    def block(self) -> tuple[int, int] | None:
        return form_of(self).block

    @property
    def compensation(self) -> Compensation | None:
        return form_of(self).compensation

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """PyTorch's own would take the other's shape and device, and leave the old buffer."""
        if not isinstance(other, Packed):
            _unsupported("taking an ordinary tensor as its data")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        _hold(self, stored(other))

    @property
    def mT(self) -> Tensor:  # type: ignore[override]
        """Kept unless traced: making it costs as much as a launch, and torch.compile's guards need it to last."""
        with without_subclass_functions():
            if (
                (self.requires_grad and torch.is_grad_enabled())
                or type(self.buffer) is not Tensor
                or in_dispatch_mode()
            ):
                return self.transpose(-2, -1)
            kept = self._transposed
            if kept is None or kept.view.requires_grad or kept.addresses != list(map(Tensor.data_ptr, kept.parts)):
                parts = tensors_of(self) + tensors_of(view := _transpose(self, -2, -1))
                kept = self._transposed = _Transposed(view, parts, list(map(Tensor.data_ptr, parts)))
        return kept.view

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of the buffer and its tables together."""
        return sum(part.nbytes for part in tensors_of(self))

    def share_memory_(self) -> Packed:
        """PyTorch's own would copy from the wrapper's storage, which has no memory."""
        for part in tensors_of(self):
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in tensors_of(self))

    def tolist(self) -> NoReturn:
        _unsupported("tolist")

    def numpy(self, *, force: bool = False) -> NoReturn:
        _unsupported("numpy")

    def apply_(self, callable: object) -> NoReturn:
        _unsupported("apply_")

    def __dlpack__(self, *arguments: object, **options: object) -> NoReturn:
        _unsupported("DLPack")

    def __repr__(self) -> str:  # type: ignore[override]
        form = form_of(self)
        shown = {
            "shape": list(form.shape),
            "data_type": self.data_type,
            "tag": self.tag,
            "dtype": is_scaled(self) and self.dtype,
            **{name: list(table.shape) for name, table in stored(self).tables().items()},
            "block": form.block,
            "compensation": form.compensation,
            "scheme": form.scheme,
            "device": self.device.type != "cpu" and str(self.device),
        }
        fields = (f"{name}={value!r}" for name, value in shown.items() if value not in (None, False))
        return f"Packed({', '.join(fields)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        flags = {"requires_grad": self.requires_grad, "parameter": isinstance(self, torch.nn.Parameter)}
        arguments = self.buffer, self._form, self.dtype, self.scales, self.zero_points
        further = further_tables(self)
        return Packed, (*arguments, further) if further else arguments, flags

    def __setstate__(self, flags: dict[str, bool]) -> None:
        self.requires_grad_(bool(flags["requires_grad"]))
        mark_parameter(self, bool(flags["parameter"]))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return [name for name in _PARTS if getattr(self, name) is not None], (self._form, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[str, torch.dtype], size: Sequence[int], stride: Sequence[int]
    ) -> Packed:
        form, dtype = context
        tables = {name: inner[name] for name in TABLES if name in inner}
        return _wrap(with_tables(inner["buffer"], tables, form), dtype, (size, stride))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        """For functions that PyTorch would take apart into views and products before `__torch_dispatch__` saw them."""
        with without_subclass_functions():
            result = FUNCTIONS[func](*args, **kwargs or {}) if func in FUNCTIONS else NotImplemented
            return func(*args, **kwargs or {}) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Overload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func in OPERATORS:
            return OPERATORS[func](*args, **(kwargs or {}))
        # Under inference_mode, composite operators such as `to` and `mT` arrive whole.
        if (result := func.decompose(*args, **(kwargs or {}))) is NotImplemented:
            _unsupported(str(func))
        return result


torch.serialization.add_safe_globals([Packed])


parts_of, form_text_of = attrgetter("_parts"), attrgetter("_form")
"""For `map` over many a `Packed`, with no Python frame for each."""


def form_of(packed: Packed) -> Form:
    return Form.parse(packed._form)


def is_scaled(packed: Packed) -> bool:
    return packed._is_scaled


def stored(tensor: Tensor) -> Stored[Tensor]:
    """Any tensor as operators take it."""
    if type(tensor) is not Packed:
        return Stored(tensor)
    if not is_dynamo_compiling():  # It follows only the tensors that `__tensor_flatten__` names.
        return tensor._stored
    further = tensor.second_scales, tensor.float_offsets, tensor.permutation, tensor.offset_scales
    return Stored(tensor.buffer, tensor.scales, tensor.zero_points, tensor._form, *further)


def unwrapped(given: Stored[Tensor]) -> Stored[Tensor]:
    """For data that may be a `Packed`, with tables from the caller. One that has its own takes no others."""
    if type(given.data) is not Packed:
        return given
    own = stored(given.data)
    if given.scales is None and given.zero_points is None:
        return own
    if is_scaled(given.data):
        raise InvalidArguments("scales or zero points are given for a Packed that has its own")
    return Stored(own.data, given.scales, given.zero_points, own.form)


def from_stored(parts: Stored[Tensor], dtype: torch.dtype | None = None) -> Packed:
    """The way back from `stored`, with every check."""
    further = {name: table for name, table in parts.tables().items() if name in FURTHER_TABLES}
    return Packed(parts.data, parts.form, dtype, parts.scales, parts.zero_points, further)


def further_tables(packed: Packed) -> dict[str, Tensor]:
    return {name: table for name in FURTHER_TABLES if (table := getattr(packed, name)) is not None}


def tensors_of(tensor: Tensor) -> list[Tensor]:
    parts = stored(tensor)
    return [parts.data, *parts.tables().values()]


def wrap_buffer(buffer: Tensor, form: Form) -> Packed:
    """A `Packed` without tables, around a buffer that was made for `form`."""
    return _wrap(Stored(buffer, form=str(form)), form.type.storage)


def _wrap(
    parts: Stored[Tensor], dtype: torch.dtype, geometry: tuple[Sequence[int], Sequence[int]] | None = None
) -> Packed:
    form = Form.parse(parts.form)
    size, strides = geometry or (form.shape, form.strides)
    packed = wrapper_subclass(Packed, size, strides, dtype, parts.data.device)
    _hold(packed, parts)
    return packed


def _hold(packed: Packed, parts: Stored[Tensor]) -> None:
    tables = {name: getattr(parts, name) for name in TABLES}
    present = parts.data, *parts.tables().values()
    vars(packed).update(tables, buffer=parts.data, _form=parts.form, _transposed=None)
    vars(packed).update(_stored=parts, _parts=present, _is_scaled=len(present) > 1)


def _view(packed: Packed, form: Form, of_table: Callable[[Tensor], Tensor] = Tensor.detach) -> Packed:
    """Operators save the parts for their backward, so those share their version counters too."""
    with tracking_versions():
        tables = {name: of_table(table) for name, table in stored(packed).tables().items()}
        parts = with_tables(packed.buffer.detach(), tables, str(form))
    if torch.is_inference_mode_enabled() and not packed.is_inference():
        with torch.inference_mode(False):  # An inference tensor could not take its base's counter.
            return _wrap(parts, packed.dtype)
    return _wrap(parts, packed.dtype)


def _map(function: Callable[[Tensor], Tensor], packed: Packed, dtype: torch.dtype | None = None) -> Packed:
    dtype = shown_dtype(form_of(packed), dtype, scaled=is_scaled(packed)) if dtype else packed.dtype
    return _wrap(stored(packed).map(function), dtype)


def _move(function: Callable[..., Tensor]) -> Callable[..., Packed]:
    """An operator that takes tensor options. The layout stays, whatever `memory_format` says."""

    def moved(
        packed: Packed, dtype: torch.dtype | None = None, memory_format: object = None, **options: object
    ) -> Packed:
        return _map(lambda part: function(part, **options), packed, dtype)

    return moved


def _transpose(packed: Packed, first: int = 0, second: int = -1) -> Packed:
    last_two = {packed.ndim - 2, packed.ndim - 1}
    if packed.ndim < 2 or {dim % packed.ndim for dim in (first, second)} != last_two:
        _unsupported("a transpose of other than its last two dimensions")
    return _view(packed, form_of(packed).mT, lambda part: part.mT if part.ndim else part.detach())


def _copy(packed: Tensor, other: Tensor, non_blocking: bool = False) -> Tensor:
    def kinds(tensor: Tensor) -> object:
        return stored(tensor).map(lambda part: (part.shape, part.dtype))

    if kinds(packed) != kinds(other):
        sides = (repr(side) if isinstance(side, Packed) else "an ordinary tensor" for side in (other, packed))
        _unsupported("a copy from {} to {}".format(*sides))
    with tracking_versions():
        for part, new in zip(tensors_of(packed), tensors_of(other), strict=True):
            part.copy_(new, non_blocking)
    return packed


def _unsupported(operation: str) -> NoReturn:
    raise Unimplemented(
        f"a Packed does not support {operation}; "
        "dnnl_torch.reorder(packed, out_dtype=torch.float32) gives an ordinary tensor"
    )


FUNCTIONS: dict[object, Callable[..., object]] = {}
"""Filled by ops/dense.py. Each gives `NotImplemented` for arguments that it leaves to PyTorch."""

OPERATORS: dict[Overload, Callable[..., object]] = {
    aten.alias.default: lambda packed: _view(packed, form_of(packed)),
    aten.detach.default: lambda packed: _view(packed, form_of(packed)),
    aten.clone.default: _move(aten.clone.default),
    aten._to_copy.default: _move(aten._to_copy.default),
    aten.empty_like.default: _move(aten.empty_like.default),
    aten._pin_memory.default: lambda packed, device=None: _map(Tensor.pin_memory, packed),
    aten.is_pinned.default: lambda packed, device=None: packed.buffer.is_pinned(),
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.copy_.default: _copy,
}
