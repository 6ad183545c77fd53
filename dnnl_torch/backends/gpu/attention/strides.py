"""Strides as triton_kernels/attention/strides.py takes them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ....core.spec import Spec

_SPECIALIZED = 16


def outer_strides(spec: Spec) -> tuple[int, ...]:
    """All but the last. That of a dimension of size 1 may be anything, so it counts as 0."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(spec.shape[:-1], spec.strides, strict=False))


def stretch_for(specs: Iterable[Spec]) -> int:
    """Strides are mostly multiples of the last size, so counting that in gives the same for any other sizes."""
    numbers = (number for spec in specs for number in (spec.shape[-1], *outer_strides(spec)))
    return _SPECIALIZED // math.gcd(_SPECIALIZED, *numbers)


def stretched(spec: Spec, stretch: int) -> tuple[int, ...]:
    return tuple(stride * stretch for stride in outer_strides(spec))
