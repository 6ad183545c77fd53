"""quantize: choose scales for an expert, and let reorder store its codes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from ..core.spec import specify
from ..core.types import E8M0, F32, F64, FLOATS
from ..formats.schemes import SCHEMES, Scheme, scheme_name
from ..layout.form import Form
from ..layout.packed import Packed, form_of, tensors_of
from ..problems.grouped_gemm import require_factor
from ..runtime.operator import define, define_packing
from .reorder import reorder

K_FASTEST = "acb"
_ARGUMENT = "quantize: weights"
_DTYPES = [type.dtype for type in (*FLOATS, F64)]


def quantize(weights: Tensor, scheme: str) -> Packed:
    """Weights [G, K, N] in one of the schemes int8, w8a8, int4, mxfp4, fp8 and fp8_block, for `grouped_gemm` and `moe`.

    The result stands for `weights` in their own dtype, and is frozen. Pass stacked `nn.Linear` weights as `w.mT`.
    """
    name = scheme_name(scheme)
    _check_kind(weights, _ARGUMENT)
    return cast(Packed, _QUANTIZE(weights.detach(), name))


def check_weights(weights: Tensor, argument: str) -> None:
    """Refuse whatever `quantize` cannot take, without a temporary."""
    _check_kind(weights, argument)
    try:
        require_factor(specify(weights), "it", len(weights) or 1)
    except InvalidArguments as error:
        raise InvalidArguments(f"{argument}: {error}") from None
    if weights.numel():
        extremes = torch.stack((weights.detach().amin((1, 2)), weights.detach().amax((1, 2))))
        for expert in (~extremes.float().isfinite()).any(0).nonzero().flatten().tolist():
            value = "NaN" if extremes[:, expert].isnan().any() else "a value that is infinite in f32"
            raise InvalidArguments(f"{argument} holds {value} in expert {expert}; expected finite weights")


def _check_kind(weights: Tensor, argument: str) -> None:
    if not isinstance(weights, Tensor) or hasattr(type(weights), "__tensor_flatten__"):  # A Packed or a DTensor, say.
        raise InvalidArguments(f"{argument} is a {type(weights).__name__}; expected an ordinary tensor")
    if weights.layout is not torch.strided or weights.is_nested:
        raise InvalidArguments(f"{argument} is sparse or nested; expected a dense tensor")
    if weights.ndim != 3 or weights.dtype not in _DTYPES:
        raise InvalidArguments(
            f"{argument} is {weights.dtype} of shape {list(weights.shape)}; "
            "expected dense [G, K, N] in f32, bf16, f16 or f64"
        )


def _join(weights: Tensor, scheme: str) -> Packed:
    buffer, *tables = _PARTS(weights, scheme)
    form = _form(scheme, weights.shape, SCHEMES[scheme].block)
    return Packed(buffer, str(form), weights.dtype, *tables)


def _result(weights: Tensor, scheme: str) -> Packed:
    name = scheme_name(scheme)
    _check_kind(weights, _ARGUMENT)
    return allocate(name, weights.shape, weights.dtype, weights.device, SCHEMES[name].block)


def _kernel(weights: Tensor, scheme: str) -> list[Tensor]:
    result = _result(weights, scheme)  # First, so that a size past the memory fails before anything is read.
    check_weights(weights, _ARGUMENT)
    recipe, (groups, rows, columns) = SCHEMES[scheme_name(scheme)], weights.shape
    if not weights.numel():
        return [part.fill_(1) for part in tensors_of(result)]
    step = 1 + (rows * columns * recipe.type.bits % 8 != 0)  # A 4-bit expert of odd size shares a byte with the next.
    for first in range(0, groups, step):
        experts, out = weights[first : first + step], _slice(result, first, min(first + step, groups))
        scales, zero_points = _choose(*_ranges(experts, recipe.block or (rows, 1)), recipe)
        for part, values in ((out.scales, scales), (out.zero_points, zero_points)):
            if part is not None and values is not None:
                part.copy_(values)
        reorder(experts, out=out)
    return tensors_of(result)


def _form(scheme: str, shape: torch.Size, block: Sequence[int] | None) -> Form:
    return Form.checked([int(size) for size in shape], SCHEMES[scheme].type, K_FASTEST, block, scheme=scheme)


def allocate(
    scheme: str, shape: torch.Size, dtype: torch.dtype, device: torch.device, block: Sequence[int] | None
) -> Packed:
    """Quantized weights that are yet to be written. K is fastest in the codes, the scales and the zero points."""
    recipe, form = SCHEMES[scheme], _form(scheme, shape, block)
    groups, rows, columns = form.shape
    down, across = (math.ceil(rows / block[0]), math.ceil(columns / block[1])) if block else (1, columns)

    def table(dtype: torch.dtype) -> Tensor:
        return torch.empty(groups, across, down, dtype=dtype, device=device).mT

    scales = table(torch.uint8 if recipe.scale_type is E8M0 else recipe.scale_type.storage)
    return Packed(form.empty(device), str(form), dtype, scales, table(torch.uint8) if recipe.zero_points else None)


def _slice(weights: Packed, first: int, stop: int) -> Packed:
    """A view of some experts."""
    form = form_of(weights)
    part = dataclasses.replace(form, shape=(stop - first, *form.shape[1:]))
    start = first * math.prod(form.shape[1:]) * form.type.bits // 8
    tables = (None if table is None else table[first:stop] for table in (weights.scales, weights.zero_points))
    return Packed(weights.buffer[start : start + part.nbytes], str(part), weights.dtype, *tables)


def _ranges(experts: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each block's values and zero, in f32."""
    (_, rows, columns), (height, width) = experts.shape, block
    if height < rows and not experts.is_contiguous():
        experts = reorder(experts)  # PyTorch reduces short runs of memory ten times slower than it does whole rows.
    if rows % height or columns % width:
        experts = torch.nn.functional.pad(experts, (0, -columns % width, 0, -rows % height))
    blocks = experts.unflatten(2, (-1, width)).unflatten(1, (-1, height))
    return blocks.amin(2).amin(-1).float().clamp(max=0), blocks.amax(2).amax(-1).float().clamp(min=0)


def _choose(low: Tensor, high: Tensor, recipe: Scheme) -> tuple[Tensor, Tensor | None]:
    """Scales, as they are stored, and zero points. A scale is never subnormal, and is 1 for a block of zeros."""
    top = recipe.type.max
    if recipe.scale_type is E8M0:
        # The least power of two that leaves values under 7. Clipping those to 6 errs no more than rounding 5 does.
        exponents = torch.frexp(torch.maximum(-low, high) / (top + 1)).exponent
        return (exponents.clamp(-126, 125) + 127).to(torch.uint8), None
    scales = high / top - low / top if recipe.zero_points else torch.maximum(-low, high) / top
    scales = scales.clamp(min=torch.finfo(F32.storage).tiny).where(high > low, 1.0).to(recipe.scale_type.storage)
    return scales, (-low / scales).round().clamp(max=top) if recipe.zero_points else None


_PARTS = define(
    "_quantize_parts(Tensor weights, str scheme) -> Tensor[]",
    _kernel,
    lambda weights, scheme: tensors_of(_result(weights, scheme)),
)
_QUANTIZE = define_packing("_quantize(Tensor weights, str scheme) -> Tensor", _join)
