"""The quantization schemes."""

from __future__ import annotations

from typing import NamedTuple

from ..core.errors import InvalidArguments
from ..core.types import BF16, E4M3, E8M0, F4, F32, S8, U4, DataType
from ..problems.products import Dynamic


class Scheme(NamedTuple):
    """How weights [G, K, N] are stored, and what happens to the activations that meet them."""

    type: DataType
    scale_type: DataType
    block: tuple[int, int] | None = None  # None is a scale for each column.
    zero_points: bool = False
    dynamic: Dynamic | None = None


SCHEMES = {
    "int8": Scheme(S8, F32),
    "w8a8": Scheme(S8, F32, dynamic=Dynamic(S8)),
    "int4": Scheme(U4, BF16, (32, 1), zero_points=True),
    "mxfp4": Scheme(F4, E8M0, (32, 1)),
    "fp8": Scheme(E4M3, F32, dynamic=Dynamic(E4M3)),
    "fp8_block": Scheme(E4M3, F32, (128, 128), dynamic=Dynamic(E4M3, 128)),
}


def scheme_name(given: object) -> str:
    name = given.strip().lower() if isinstance(given, str) else ""
    if name not in SCHEMES:
        raise InvalidArguments(f"scheme is {given!r}; the schemes are {', '.join(SCHEMES)}")
    return name
