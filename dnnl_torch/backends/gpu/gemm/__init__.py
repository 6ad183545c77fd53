"""The Triton GEMM kernels, best first, and what is done to a product before any of them sees it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator

import torch

from ....core.errors import Reason
from . import dynamic
from .persistent import HOPPER, PLAIN
from .product import Kernel, Multiply, Product, Tensors
from .tiled import TILED
from .vector import VECTOR

KERNELS = (VECTOR, HOPPER, PLAIN, TILED)


def _is_turned(p: Product) -> bool:
    """Kernels store along dst's columns. A weight gradient that lies the other way is made as its transpose."""
    return p.cuts_k and p.dst.strides[1] < p.dst.strides[2]


def _as_launched(p: Product) -> Product:
    if _is_turned(p):
        return dataclasses.replace(p, src=p.weights.mT, weights=p.src.mT, dst=p.dst.mT)
    return dynamic.quantized(p)


def objections(kernel: Kernel, p: Product) -> Iterator[str]:
    yield from kernel.objections(_as_launched(p))
    if p.dynamic and (p.cuts_k or p.src.scales or p.src.data.type.bits not in (16, 32) or not p.src.data.type.is_float):
        yield f"{Reason.SCALES}: only a plain float src is quantized on the fly"


def best(p: Product, kernels: tuple[Kernel, ...] = KERNELS) -> Kernel:
    """The last kernel has no objections of its own, so it serves if any does."""
    return next(kernel for kernel in kernels if not any(objections(kernel, p)))


def plan(p: Product, kernel: Kernel | None = None) -> Multiply:
    kernel = kernel or best(p)
    return _with_understudy(p) if kernel is HOPPER else _plan(p, kernel)


def _plan(p: Product, kernel: Kernel) -> Multiply:
    launched = _as_launched(p)
    multiply = kernel.plan(launched, kernel.tile(launched))
    if _is_turned(p):
        return lambda t: multiply(Tensors(t.dst, t.weights, t.src, t.offsets))
    return dynamic.quantizing(p, multiply)


def _with_understudy(p: Product) -> Multiply:
    """Gluon is experimental. Where a release of Triton does not compile our kernel, the next best takes over."""
    from triton import TritonError

    chosen: Multiply

    def first_call(t: Tensors) -> None:
        nonlocal chosen
        try:
            multiply = _plan(p, HOPPER)
            multiply(t)
        except torch.OutOfMemoryError:  # A RuntimeError, as the compiler's own failures are.
            raise
        except (TritonError, ImportError, RuntimeError) as error:
            warnings.warn(f"dnnl_torch does without its Gluon kernel: {error}", RuntimeWarning, stacklevel=2)
            multiply = _plan(p, best(p, (PLAIN, TILED)))
            multiply(t)
        chosen = multiply

    chosen = first_call
    return lambda t: chosen(t)
