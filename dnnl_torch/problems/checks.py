"""Refusals that several primitives share, and the limits behind them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping

from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..core.types import BOOL, E8M0, F32, S32, S64, WIDE_DTYPES

MAX_GROUPS = 2**16 - 1

MAX_SIZE = 2**30
"""Of one dimension. Kernels count along each in 32 bits, and address elements in 64."""


def given(**arguments: Spec | None) -> dict[str, Spec]:
    return {name: spec for name, spec in arguments.items() if spec is not None}


def require_tensors(arguments: Mapping[str, object]) -> None:
    """Each is a tensor, on the device of the first."""
    device = None
    for name, spec in arguments.items():
        if not isinstance(spec, Spec):
            shown = "a list" if isinstance(spec, tuple) else f"{spec!r:.60}"
            raise InvalidArguments(f"{name} is {shown}; expected a tensor")
        spec.require_device(device := device or spec.device, name)


def require_shape(spec: Spec, shape: tuple[int, ...], argument: str, letters: str) -> None:
    if spec.shape != shape:
        is_transposed = spec.ndim == len(shape) == 3 and spec.mT.shape == shape
        hint = f". Pass weights stacked from nn.Linear as {argument}.mT" if is_transposed else ""
        raise InvalidArguments(f"{argument} has shape {list(spec.shape)}; expected {letters} = {list(shape)}{hint}")


def require_rank(spec: Spec, ranks: tuple[int, ...], argument: str, letters: str) -> None:
    if spec.ndim not in ranks:
        raise InvalidArguments(f"{argument} has shape {list(spec.shape)}; expected {letters}")


def require_indices(spec: Spec, argument: str) -> None:
    if spec.type not in (S32, S64):
        raise InvalidArguments(f"{argument} has type {spec.type}; expected int32 or int64")


def require_floats(spec: Spec, argument: str, alternative: str = "") -> None:
    if spec.type.dtype not in WIDE_DTYPES:
        raise InvalidArguments(f"{argument} has type {spec.type}; expected f32, bf16, f16 or f64{alternative}")


def require_groups(groups: int) -> None:
    if isinstance(groups, int) and not 0 < groups <= MAX_GROUPS:
        raise InvalidArguments(f"there are {groups} groups; expected from 1 to the limit of {MAX_GROUPS}")


def require_factor(spec: Spec, argument: str, groups: int) -> None:
    """Of a type that products take, and within the limits. A symbolic size is checked when the call runs."""
    if spec.type in (BOOL, E8M0):
        raise InvalidArguments(f"{argument} has type {spec.type}; expected a type that can be multiplied and summed")
    require_groups(groups)
    if any(isinstance(size, int) and size > MAX_SIZE for size in spec.shape):
        raise InvalidArguments(f"{argument} has shape {list(spec.shape)}; the limit is {MAX_SIZE} in each dimension")


def whole_number(value: int, argument: str, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise InvalidArguments(f"{argument} is {_shown(value)}; expected an integer, {least} or more")
    return int(value)


def finite_number(value: float, argument: str) -> float:
    """One that f32 can hold, since kernels take it so."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not abs(value) <= F32.max:
        raise InvalidArguments(f"{argument} is {_shown(value)}; expected a finite number")
    return float(value)


def _shown(value: object) -> str:
    return "a tensor" if isinstance(value, Spec) else f"{value!r:.60}"
