"""The Triton GEMM kernels, best first, and what is done to a product before any of them sees it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Hashable, Iterator, Sequence

import torch

from ....core import cache
from ....core.dispatch import Implementation, Program, choose
from ....core.errors import Reason, Unimplemented
from ....core.request import Kernel, restriction, table
from ..rehearsal import is_rehearsing
from . import arithmetic, dynamic
from .hopper import GLUON
from .product import GemmKernel, Multiply, Product, Tensors
from .tiled import TILED
from .tma import TMA
from .vector import VECTOR

_compile_failures: dict[Hashable, str] = {}
"""The root cause, for each variant of the Gluon kernel that this Triton has failed to compile."""


def _is_transposed(p: Product) -> bool:
    """Kernels store along dst's columns. A weight gradient that lies the other way is made as its transpose."""
    return p.ragged_k and not p.gather and p.dst.strides[1] < p.dst.strides[2]


def _as_launched(p: Product) -> Product:
    if _is_transposed(p):
        return dataclasses.replace(p, src=p.weights.mT, weights=p.src.mT, dst=p.dst.mT)
    return dynamic.quantized(p)


def objections(kernel: GemmKernel, p: Product) -> Iterator[str]:
    yield from kernel.objections(_as_launched(p))
    if p.dynamic and (
        p.ragged_k or p.src.scales or p.src.data.type.bits not in (16, 32) or not p.src.data.type.is_float
    ):
        yield f"{Reason.SCALES}: only a plain float src is quantized on the fly"
    if kernel is GLUON and _compile_failures and (cause := _compile_failures.get(_variant(p))):
        yield f"{Reason.ISA}: this Triton failed to compile it: {cause}"


def _plan(kernel: GemmKernel, p: Product) -> Program:
    launched = _as_launched(p)
    chosen = Kernel("product", kernel.name, arithmetic.variant(launched, kernel.tile(launched), kernel is not VECTOR))
    quantizing = (Kernel("src", "quantize_rows"),) if p.dynamic else ()
    return Program(_with_fallback(p) if kernel is GLUON else _multiply(kernel, p), (*quantizing, chosen))


def _multiply(kernel: GemmKernel, p: Product) -> Multiply:
    launched = _as_launched(p)
    multiply = kernel.plan(launched, kernel.tile(launched))
    if _is_transposed(p):
        return lambda t: multiply(Tensors(t.dst, t.weights, t.src, t.offsets))
    return dynamic.quantizing(p, multiply)


IMPLEMENTATIONS = tuple(
    Implementation(kernel.name, functools.partial(objections, kernel), functools.partial(_plan, kernel))
    for kernel in (VECTOR, GLUON, TMA, TILED)
)
NAMES = tuple(implementation.name for implementation in IMPLEMENTATIONS)


def plan_step(step: str, p: Product, among: Sequence[Implementation[Product]] = IMPLEMENTATIONS) -> Program:
    """The best kernel for a product within a larger plan, or the one that `using` names."""
    prefix = restriction() if any(each.name.startswith(restriction()) for each in among) else ""
    chosen, declined = choose(among, p, prefix)
    if chosen is None:
        raise Unimplemented(f"no kernel takes the product {step}\n{table(declined)}")
    run, kernels = chosen.plan(p)
    return Program(
        run,
        tuple(
            kernel._replace(step=step if kernel.step == "product" else f"{step}'s {kernel.step}") for kernel in kernels
        ),
    )


def _variant(given: Product) -> Hashable:
    """What the Gluon kernel is compiled for. The number of rows is no part of it."""
    p = _as_launched(given)
    stages = p.ragged_k, p.gather, p.gate, bool(p.saved), bool(p.bias), tuple(step.alg for step in p.chain)
    return p.gpu, GLUON.tile(p), arithmetic.arithmetic(p), p.dst.type, stages


def _with_fallback(p: Product) -> Multiply:
    """Gluon is experimental. Where a release of Triton does not compile our kernel, the next best takes over."""
    from triton import TritonError

    chosen: Multiply
    planned = functools.cache(lambda: _multiply(GLUON, p))

    def first_call(t: Tensors) -> None:
        nonlocal chosen
        try:
            (multiply := planned())(t)
        except torch.OutOfMemoryError:  # A RuntimeError, as the compiler's own failures are.
            raise
        except (TritonError, ImportError, RuntimeError) as error:
            multiply = plan_step("product", p, [each for each in IMPLEMENTATIONS if each.name != GLUON.name]).run
            multiply(t)  # If this fails too, the fault was not Gluon's, and nothing is remembered.
            cause = _compile_failures[_variant(p)] = _root_cause(error)
            cache.clear()
            warnings.warn(f"dnnl_torch does without its Gluon kernel: {cause}", RuntimeWarning, stacklevel=2)
        else:
            if is_rehearsing():  # Only a real call shows whether it has compiled.
                return
        chosen = multiply

    chosen = first_call
    return lambda t: chosen(t)


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each device function that it passes through, and shows only their source."""
    while error.__cause__:
        error = error.__cause__
    return str(getattr(error, "error_message", None) or error).strip() or type(error).__name__
