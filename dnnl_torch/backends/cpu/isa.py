"""The compiled extension, and which of its kernel families this CPU may run."""

from __future__ import annotations

import dataclasses
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch  # Before the extension, which then shares its OpenMP threads.

from ...core.errors import InvalidArguments, Reason
from ...core.spec import Spec

CAP_VARIABLE = "DNNL_TORCH_MAX_CPU_ISA"


def _load_extension() -> tuple[Any, str]:
    try:
        return importlib.import_module("dnnl_torch._C"), ""
    except ImportError as error:
        return None, (
            f"the C++ extension did not load ({error}); a source checkout hides an installed package, so run from"
            " another folder, or build in place with `pip install -e .`"
        )


def _read_cap() -> str:
    given = os.environ.get(CAP_VARIABLE, "")
    cap = given.strip().lower() or "all"
    if cap not in (*FAMILIES, "all"):
        raise InvalidArguments(f"{CAP_VARIABLE} is {given!r}; expected one of {', '.join(FAMILIES)} or all")
    return FAMILIES[0] if cap == "all" else cap


native, _load_error = _load_extension()
"""The module dnnl_torch._C. It is there whenever some family draws no objection."""

FEATURES: frozenset[str] = frozenset(native.FEATURES if native else ())
"""What the CPU supports, of the features that some kernel asks about."""

_BUILDS: list[tuple[str, str]] = native.ISAS if native else []  # A name and the features missing here, plainest first.
_USUAL = ("rvv", "avx512", "avx2", "portable")

FAMILIES = (*sorted({name.partition("_")[0] for name, _ in _BUILDS}.difference(_USUAL)), *_USUAL)
"""Best first: any that setup.py has gained, then those that `explain` always names."""

_CAP = _read_cap()


def _builds(family: str) -> dict[int, str]:
    return {index: missing for index, (name, missing) in enumerate(_BUILDS) if name.partition("_")[0] == family}


def why_not(family: str) -> str:
    """Why `family` cannot run here, or "" if it can."""
    if not native:
        return _load_error
    if not (builds := _builds(family)):
        return f"the extension was built for another architecture, or by a compiler without {family}"
    if missing := builds[min(builds)]:
        return f"this CPU lacks {missing}"
    if FAMILIES.index(family) < FAMILIES.index(_CAP):
        return f"{CAP_VARIABLE} is {_CAP}"
    return ""


def usable_families() -> tuple[str, ...]:
    """Best first."""
    return tuple(family for family in FAMILIES if not why_not(family))


def objections(family: str, device: torch.device) -> Iterator[str]:
    """What any kernel of `family` has against running on `device`."""
    if device.type != "cpu":
        yield f"{Reason.ENGINE}: the operands are on {device}"
    if reason := why_not(family):
        yield f"{Reason.ISA}: {reason}"


def alignment_objections(family: str, problem: object) -> Iterator[str]:
    """RISC-V boards fault on a vector element whose address is no multiple of its size."""
    if family == "rvv" and any(spec.alignment * 8 < spec.type.bits for spec in _specs_in(problem)):
        yield f"{Reason.STRIDES}: the address of an operand is not a multiple of the size of its elements"


def _specs_in(descriptor: object) -> Iterator[Spec]:
    if isinstance(descriptor, Spec):
        yield descriptor
    elif isinstance(descriptor, tuple):
        for field in descriptor:
            yield from _specs_in(field)
    elif dataclasses.is_dataclass(descriptor):
        for field in dataclasses.fields(descriptor):
            yield from _specs_in(getattr(descriptor, field.name))


def index(family: str) -> int:
    """The `isa` argument of the extension: the richest build of a usable family that this CPU runs."""
    return max(index for index, missing in _builds(family).items() if not missing)
