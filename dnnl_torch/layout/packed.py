"""`Packed`: blocked, 4-bit, compensated or quantized data that can stand where PyTorch expects a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..core.errors import InvalidArguments, Unimplemented
from ..core.spec import specify
from ..core.torch_internals import in_dispatch_mode, mark_parameter, tracking_versions, wrapper_subclass
from ..core.types import F64, FLOATS, DataType
from .compensation import ENTRY_BYTES, Compensation
from .form import Form
from .scales import spread_scales, spread_zero_points

aten = torch.ops.aten
_PARTS = ("buffer", "scales", "zero_points")
_MEANINGS = [type.dtype for type in (*FLOATS, F64)]


class Packed(Tensor):
    """Data in a oneDNN layout, standing for `scales * (data - zero_points)` where it has those.

    `reorder`, `quantize` and `from_buffer` make one, and `reorder` turns one back into an ordinary tensor.
    `from_buffer`'s arguments are its attributes, and `shape` is the logical one.
    """

    __module__ = "dnnl_torch"  # Saved files name the class by this path.

    buffer: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    _form: str
    _transposed: Packed | None = None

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
    ) -> Packed:
        """The stored form, whose version is in the text `form`. It may come from a file, so all of it is checked."""
        parsed = Form.parse(str(form))
        _check_parts(parsed, buffer, scales, zero_points)
        dtype = _meaning(parsed, dtype, scaled=scales is not None or zero_points is not None)
        return _wrap(parsed, dtype, *_each(Tensor.detach, (buffer, scales, zero_points)))

    def __init__(self, *arguments: Any) -> None:
        """`__new__` has done it all."""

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
        self.buffer, self.scales, self.zero_points, self._form = parts(other)
        self._transposed = None

    @property
    def mT(self) -> Tensor:  # type: ignore[override]
        """Kept unless traced: making it costs as much as a launch, and torch.compile's guards need it to last."""
        if (self.requires_grad and torch.is_grad_enabled()) or type(self.buffer) is not Tensor or in_dispatch_mode():
            return self.transpose(-2, -1)
        if self._transposed is None or self._transposed.requires_grad:
            self._transposed = _transpose(self, -2, -1)
        return self._transposed

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of the buffer, the scales and the zero points together."""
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

    def apply_(self, callable: Any) -> NoReturn:
        _unsupported("apply_")

    def __dlpack__(self, *arguments: Any, **options: Any) -> NoReturn:
        _unsupported("DLPack")

    def __repr__(self) -> str:  # type: ignore[override]
        form = form_of(self)
        shown = {
            "shape": list(form.shape),
            "data_type": self.data_type,
            "tag": self.tag,
            "dtype": is_scaled(self) and self.dtype,
            "scales": self.scales is not None and list(self.scales.shape),
            "zero_points": self.zero_points is not None and list(self.zero_points.shape),
            "block": form.block,
            "compensation": form.compensation,
            "scheme": form.scheme,
            "device": self.device.type != "cpu" and str(self.device),
        }
        fields = (f"{name}={value!r}" for name, value in shown.items() if value not in (None, False))
        return f"Packed({', '.join(fields)})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        flags = {"requires_grad": self.requires_grad, "parameter": isinstance(self, torch.nn.Parameter)}
        return Packed, (self.buffer, self._form, self.dtype, self.scales, self.zero_points), flags

    def __setstate__(self, flags: dict[str, bool]) -> None:
        self.requires_grad_(bool(flags["requires_grad"]))
        mark_parameter(self, bool(flags["parameter"]))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return [name for name in _PARTS if getattr(self, name) is not None], (self._form, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[str, torch.dtype], size: Any, stride: Any
    ) -> Packed:
        form, dtype = context
        return _wrap(Form.parse(form), dtype, *map(inner.get, _PARTS), geometry=(size, stride))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _OPERATORS:
            return _OPERATORS[func](*args, **(kwargs or {}))
        # Under inference_mode, composite operators such as `to` and `mT` arrive whole.
        if (result := func.decompose(*args, **(kwargs or {}))) is NotImplemented:
            _unsupported(str(func))
        return result


torch.serialization.add_safe_globals([Packed])


def form_of(packed: Packed) -> Form:
    return Form.parse(packed._form)


def is_scaled(packed: Packed) -> bool:
    return packed.scales is not None or packed.zero_points is not None


def parts(tensor: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, str]:
    """Data, scales, zero points and a `Form`'s text, as private operators take them. An ordinary tensor's is ""."""
    if isinstance(tensor, Packed):
        return tensor.buffer, tensor.scales, tensor.zero_points, tensor._form
    return tensor, None, None, ""


def allocate(form: Form, device: torch.device) -> Packed:
    """A `Packed` without scales, whose data is yet to be written."""
    return _wrap(form, form.type.storage, form.empty(device), None, None)


def like(packed: Packed, type: DataType) -> Packed:
    """`allocate`, with another's shape, tag and device."""
    form = form_of(packed)
    return allocate(Form(form.shape, type, form.tag), packed.device)


def refuse_gradient(result: Tensor, *operands: Tensor | None) -> Tensor:
    """`result`, whose backward raises if it is asked for the gradient of a `Packed` among `operands`."""
    for operand in operands:
        if isinstance(operand, Packed) and operand.requires_grad and torch.is_grad_enabled():
            result = result + _Frozen.apply(operand) if result.is_floating_point() else result
    return result


class _Frozen(torch.autograd.Function):
    """Zero. It is a node of its own so that it runs only when that very gradient is wanted."""

    @staticmethod
    def forward(ctx: Any, packed: Packed) -> Tensor:
        return torch.zeros((), device=packed.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise Unimplemented("quantized or packed weights have no gradient; freeze them with requires_grad_(False)")


def _check_parts(form: Form, buffer: Tensor, scales: Tensor | None, zero_points: Tensor | None) -> None:
    for name, part in zip(_PARTS, (buffer, scales, zero_points), strict=True):
        if isinstance(part, Packed) or not (isinstance(part, Tensor) or (part is None and name != "buffer")):
            raise InvalidArguments(f"{name} is {part!r:.100}; expected an ordinary tensor")
    data = form.locate(specify(buffer, has_data=False), "buffer")
    alignment = ENTRY_BYTES if form.tables else form.type.storage.itemsize
    if buffer.storage_offset() % alignment:
        raise InvalidArguments(f"buffer starts at byte {buffer.storage_offset()}; expected a multiple of {alignment}")
    if scales is not None:
        spread_scales(specify(scales, has_data=False), data, form.block, "scales")
    if zero_points is not None:
        spread_zero_points(specify(zero_points, has_data=False), data, form.block, "zero_points")
    if form.scheme and scales is None:
        raise InvalidArguments(f"scales is None; scheme {form.scheme} has them")
    if form.block and scales is None and zero_points is None:
        raise InvalidArguments(f"block is {form.block}; there are no scales or zero points for it to describe")


def _meaning(form: Form, dtype: torch.dtype | None, *, scaled: bool) -> torch.dtype:
    """The dtype that a `Packed` shows."""
    if not scaled:
        if dtype not in (None, form.type.storage):
            raise InvalidArguments(
                f"dtype is {dtype!r}, and the data is {form.type} without scales; dnnl_torch.reorder converts it"
            )
        return form.type.storage
    if dtype not in (None, *_MEANINGS):
        raise InvalidArguments(f"dtype is {dtype!r}; scaled data stands for one of {', '.join(map(str, _MEANINGS))}")
    return dtype or torch.bfloat16


def _wrap(form: Form, dtype: torch.dtype, *tensors: Any, geometry: tuple[Any, Any] | None = None) -> Packed:
    size, strides = geometry or (form.shape, form.strides)
    packed: Packed = wrapper_subclass(Packed, size, strides, dtype, tensors[0].device)
    packed.buffer, packed.scales, packed.zero_points = tensors
    packed._form = str(form)
    return packed


def tensors_of(packed: Tensor) -> list[Tensor]:
    return [part for part in parts(packed)[:3] if part is not None]


def _each(function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else function(tensor) for tensor in tensors]


def _view(packed: Packed, form: Form, turn: Callable[[Tensor], Tensor] = Tensor.detach) -> Packed:
    """Operators save the parts for their backward, so those share their version counters too."""
    with tracking_versions():
        tensors = packed.buffer.detach(), *_each(turn, (packed.scales, packed.zero_points))
    if torch.is_inference_mode_enabled() and not packed.is_inference():
        with torch.inference_mode(False):  # An inference tensor could not take its base's counter.
            return _wrap(form, packed.dtype, *tensors)
    return _wrap(form, packed.dtype, *tensors)


def _map(function: Callable[[Tensor], Tensor], packed: Packed, dtype: torch.dtype | None = None) -> Packed:
    form = form_of(packed)
    dtype = _meaning(form, dtype, scaled=is_scaled(packed)) if dtype else packed.dtype
    return _wrap(form, dtype, *_each(function, parts(packed)[:3]))


def _move(function: Callable[..., Tensor]) -> Callable[..., Packed]:
    """An operator that takes tensor options. The layout stays, whatever `memory_format` says."""

    def moved(packed: Packed, dtype: torch.dtype | None = None, memory_format: Any = None, **options: Any) -> Packed:
        return _map(lambda part: function(part, **options), packed, dtype)

    return moved


def _transpose(packed: Packed, first: int = 0, second: int = -1) -> Packed:
    last_two = {packed.ndim - 2, packed.ndim - 1}
    if packed.ndim < 2 or {dim + packed.ndim * (dim < 0) for dim in (first, second)} != last_two:
        _unsupported("a transpose of other than its last two dimensions")
    return _view(packed, form_of(packed).mT, lambda part: part.mT if part.ndim else part.detach())


def _copy(packed: Tensor, other: Tensor, non_blocking: bool = False) -> Tensor:
    def kinds(tensor: Tensor) -> list[Any]:
        *tensors, form = parts(tensor)
        return [form, *(part is not None and (part.shape, part.dtype) for part in tensors)]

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


_OPERATORS: dict[Any, Callable[..., Any]] = {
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
