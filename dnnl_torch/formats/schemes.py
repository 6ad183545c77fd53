"""The formats that `quantize` writes, by name, and how each chooses its scales."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from ..core.types import BF16, E4M3, E8M0, F4, F32, S8, U4, U8, DataType
from .format import Dynamic, Format, Ranges, Table


def _stored_scales(scales: Tensor, ranges: Ranges, format: Format) -> Tensor:
    """A scale is never subnormal, and is 1 for a block of zeros."""
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny).where(ranges.high > ranges.low, 1.0)
    return scales.to(format.tables["scales"].type.storage)


def _symmetric(ranges: Ranges, format: Format) -> dict[str, Tensor]:
    return {"scales": _stored_scales(torch.maximum(-ranges.low, ranges.high) / format.codes.max, ranges, format)}


def _with_zero_points(ranges: Ranges, format: Format) -> dict[str, Tensor]:
    top = format.codes.max
    scales = _stored_scales(ranges.high / top - ranges.low / top, ranges, format)  # The difference could overflow.
    return {"scales": scales, "zero_points": (-ranges.low / scales).round().clamp(max=top)}


def _powers_of_two(ranges: Ranges, format: Format) -> dict[str, Tensor]:
    """The least that leaves f4's values under 7. Clipping those to 6 errs no more than rounding 5 does."""
    exponents = torch.frexp(torch.maximum(-ranges.low, ranges.high) / (format.codes.max + 1)).exponent
    return {"scales": (exponents.clamp(-126, 125) + 127).to(torch.uint8)}


def _two_levels(ranges: Ranges, format: Format) -> dict[str, Tensor]:
    """A matrix's scale takes its largest block's to the top of e4m3. A block's is at least e4m3's least subnormal."""
    wanted, least = torch.maximum(-ranges.low, ranges.high) / format.codes.max, 2.0**-9
    second = (wanted.amax((1, 2), keepdim=True) / E4M3.max).clamp(min=torch.finfo(torch.float32).tiny / least)
    return {"scales": (wanted / second).clamp(least, E4M3.max), "second_scales": second}


_INT8 = Format(S8, Table(F32), choose=_symmetric)
_INT4 = Format(U4, Table(BF16, (32, 1)), Table(U8, (32, 1)), choose=_with_zero_points)

SCHEMES = {
    "int8": _INT8,
    "w8a8": replace(_INT8, activations=Dynamic(S8)),
    "int4": _INT4,
    "w4a8": replace(_INT4, activations=Dynamic(S8, 32)),
    "mxfp4": Format(F4, Table(E8M0, (32, 1)), choose=_powers_of_two),
    "nvfp4": Format(F4, Table(E4M3, (16, 1)), second_scales=Table(F32), choose=_two_levels),
    "fp8": Format(E4M3, Table(F32), activations=Dynamic(E4M3), choose=_symmetric),
    "fp8_block": Format(E4M3, Table(F32, (128, 128)), activations=Dynamic(E4M3, 128), choose=_symmetric),
}

GGUF = "gguf"
"""The scheme of GGUF's integers, which `quantize` does not write. They are `w4a8` on a CPU only."""


def codes_of(scheme: str) -> tuple[DataType, ...]:
    return (U4, S8) if scheme == GGUF else (SCHEMES[scheme].codes,)


def activations_of(scheme: str, device: torch.device) -> Dynamic | None:
    if scheme == GGUF:
        return SCHEMES["w4a8" if device.type == "cpu" else "int4"].activations
    return SCHEMES[scheme].activations


def scheme_name(given: object) -> str:
    name = given.strip().lower() if isinstance(given, str) else ""
    if name not in SCHEMES:
        raise InvalidArguments(f"scheme is {given!r}; the schemes are {', '.join(SCHEMES)}")
    return name
