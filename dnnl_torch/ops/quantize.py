"""quantize: choose scales for an expert, and let reorder store its codes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Generic, cast

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from ..core.errors import InvalidArguments
from ..core.spec import T, spec_of
from ..core.types import E8M0, WIDE_DTYPES
from ..formats.format import WHOLE, Ranges, Table
from ..formats.schemes import SCHEMES, scheme_name
from ..formats.stored import Stored, with_tables
from ..layout import packed
from ..layout.form import Form
from ..layout.packed import Packed
from ..layout.tags import Tag
from ..problems.checks import require_factor
from ..runtime.autograd import Runner
from ..runtime.library import register, register_packing
from ..runtime.operator import Operator
from ..runtime.signature import Signature
from .reorder import reorder

_ARGUMENT = "quantize: weights"
_BATCH_WEIGHTS = 1 << 20  # Small experts are taken several at a time, or the calls would cost more than the work.


class _QuantizeCall(NamedTuple, Generic[T]):
    weights: T
    scheme: str


Call = _QuantizeCall[Tensor]


def quantize(weights: Tensor, scheme: str) -> Packed:
    """Weights [G, K, N] or [K, N] in one of the schemes int8, w8a8, int4, w4a8, mxfp4, nvfp4, fp8 and fp8_block.

    The result stands for `weights` in their own dtype, and is frozen. Pass `nn.Linear`'s weights as `w.mT`.
    """
    name = scheme_name(scheme)
    _check_kind(weights, _ARGUMENT)
    return cast(Packed, _QUANTIZE(_QuantizeCall(weights.detach(), name)))


def k_fastest(ndim: int) -> str:
    """The tag of quantized weights."""
    return "acb" if ndim == 3 else "ba"


def check_weights(weights: Tensor, argument: str) -> None:
    """Refuse whatever `quantize` cannot take, without a temporary."""
    _check_kind(weights, argument)
    is_dense, weights = weights.ndim == 2, _as_groups(weights)
    try:
        require_factor(spec_of(weights), "it", len(weights) or 1)
    except InvalidArguments as error:
        raise InvalidArguments(f"{argument}: {error}") from None
    if weights.numel():
        extremes = torch.stack((weights.detach().amin((1, 2)), weights.detach().amax((1, 2))))
        for expert in (~extremes.float().isfinite()).any(0).nonzero().flatten().tolist():
            value = "NaN" if extremes[:, expert].isnan().any() else "a value that is infinite in f32"
            where = "" if is_dense else f" in expert {expert}"
            raise InvalidArguments(f"{argument} holds {value}{where}; expected finite weights")


def _check_kind(weights: Tensor, argument: str) -> None:
    if not isinstance(weights, Tensor) or hasattr(type(weights), "__tensor_flatten__"):  # A Packed or a DTensor, say.
        raise InvalidArguments(f"{argument} is a {type(weights).__name__}; expected an ordinary tensor")
    if weights.layout is not torch.strided or weights.is_nested:
        raise InvalidArguments(f"{argument} is sparse or nested; expected a dense tensor")
    if weights.ndim not in (2, 3) or weights.dtype not in WIDE_DTYPES:
        raise InvalidArguments(
            f"{argument} is {weights.dtype} of shape {list(weights.shape)}; "
            "expected dense [G, K, N] or [K, N] in f32, bf16, f16 or f64"
        )


def _as_groups(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0) if tensor.ndim == 2 else tensor


def _form(scheme: str, shape: torch.Size, block: Sequence[int] | None) -> Form:
    return Form.checked(
        [int(size) for size in shape], SCHEMES[scheme].codes, k_fastest(len(shape)), block, scheme=scheme
    )


def allocate(
    scheme: str, shape: torch.Size, dtype: torch.dtype, device: torch.device, block: Sequence[int] | None
) -> Packed:
    """Quantized weights that are yet to be written. K is fastest in the codes and in each table."""
    form, tables = _form(scheme, shape, block), SCHEMES[scheme].tables
    *groups, rows, columns = form.shape

    def empty(table: Table) -> Tensor:
        height, width = (block or (WHOLE, 1)) if table.block == tables["scales"].block else table.block
        counts = math.ceil(columns / width), 1 if height == WHOLE else math.ceil(rows / height)
        return torch.empty(
            *groups, *counts, dtype=torch.uint8 if table.type is E8M0 else table.type.storage, device=device
        ).mT

    parts = Stored(form.empty(device), form=str(form), **{name: empty(table) for name, table in tables.items()})
    return packed.from_stored(parts, dtype)


def _result(call: Call) -> Packed:
    weights, name = call.weights, scheme_name(call.scheme)
    _check_kind(weights, _ARGUMENT)
    return allocate(name, weights.shape, weights.dtype, weights.device, SCHEMES[name].block)


def _write_parts(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> list[Tensor]:
    result = _result(call)  # First, so that a size past the memory fails before anything is read.
    check_weights(weights := call.weights, _ARGUMENT)
    format, weights = SCHEMES[scheme_name(call.scheme)], _as_groups(weights)
    groups, rows, columns = weights.shape
    assert format.choose
    if not weights.numel():
        return [part.fill_(1) for part in packed.tensors_of(result)]
    step = max(_BATCH_WEIGHTS // (rows * columns), 1)
    if step * rows * columns * format.codes.bits % 8:  # A 4-bit expert of odd size shares a byte with the next.
        step += 1
    for first in range(0, groups, step):
        experts, part = weights[first : first + step], _slice(result, first, min(first + step, groups))
        for name, entries in format.choose(_ranges(experts, format.block or (rows, 1)), format).items():
            getattr(part, name).copy_(entries)
        _write_codes(experts, part)
    return packed.tensors_of(result)


def _write_codes(experts: Tensor, part: Packed) -> None:
    """`reorder` divides by one table of scales, so two levels are multiplied out for it."""
    parts = packed.stored(part)
    if parts.scales is not None and parts.second_scales is not None:
        scales = parts.scales.float() * parts.second_scales
        part = packed.from_stored(Stored(parts.data, scales, parts.zero_points, parts.form))
    reorder(experts, out=part)


def _slice(weights: Packed, first: int, stop: int) -> Packed:
    """A view of some experts. Dense weights count as one."""
    form = packed.form_of(weights)
    part = dataclasses.replace(form, shape=(stop - first, *form.shape[-2:]), tag=Tag((0, 2, 1)))
    start = first * math.prod(form.shape[-2:]) * form.type.bits // 8
    tables = {name: _as_groups(table)[first:stop] for name, table in packed.stored(weights).tables().items()}
    return packed.from_stored(
        with_tables(weights.buffer[start : start + part.nbytes], tables, str(part)), weights.dtype
    )


def _ranges(experts: Tensor, block: tuple[int, int]) -> Ranges:
    (_, rows, columns), (height, width) = experts.shape, block
    if height < rows and not experts.is_contiguous():
        experts = reorder(experts)  # PyTorch reduces short runs of memory ten times slower than it does whole rows.
    if rows % height or columns % width:
        experts = torch.nn.functional.pad(experts, (0, -columns % width, 0, -rows % height))
    blocks = experts.unflatten(2, (-1, width)).unflatten(1, (-1, height))
    return Ranges(blocks.amin(2).amin(-1).float().clamp(max=0), blocks.amax(2).amax(-1).float().clamp(min=0))


class _QuantizeParts(Operator[Call]):
    """Its results are the buffer and the tables."""

    name = "_quantize_parts"
    signature = Signature(_QuantizeCall)
    results = None

    def prepare(self, call: Call, out: Tensor | None) -> Runner[Call]:
        return _write_parts

    def fake(self, call: Call, out: Tensor | None) -> list[Tensor]:
        return packed.tensors_of(_result(call))


def _join(call: Call) -> Packed:
    (buffer, *tables), format = _PARTS(call), SCHEMES[call.scheme]
    form = _form(call.scheme, call.weights.shape, format.block)
    return packed.from_stored(
        Stored(buffer, form=str(form), **dict(zip(format.tables, tables, strict=True))), call.weights.dtype
    )


_PARTS = register(_QuantizeParts())
_QUANTIZE = register_packing("_quantize", _PARTS.signature, _join)
