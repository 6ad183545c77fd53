"""The Triton GEMM kernels, best first."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Hashable, Iterator, Sequence

import torch

from ....core import cache
from ....core.dispatch import Implementation, Program, choose
from ....core.errors import Reason, Unimplemented
from ....core.request import Kernel, restriction, table
from ..rehearsal import is_rehearsing
from . import arithmetic
from .hopper import GLUON
from .product import GemmKernel, Multiply, Product, Tensors
from .quantized import QUANTIZED
from .stages import staged
from .tiled import TILED
from .tma import TMA
from .vector import VECTOR

_compile_failures: dict[Hashable, str] = {}
"""The root cause, for each variant of a Gluon kernel that this Triton has failed to compile."""


def objections(kernel: GemmKernel, p: Product) -> Iterator[str]:
    launched = staged(p, kernel.stages).launched
    yield from kernel.objections(launched)
    if launched.dynamic:
        yield f"{Reason.SCALES}: only a plain float src is quantized on the fly"
    if kernel is not QUANTIZED and p.is_ordered:
        yield f"{Reason.TAG}: rows are in the quantized kernel's order"
    if kernel is not GLUON and p.dst_scales:
        yield f"{Reason.SCALES}: it does not quantize its results"
    if kernel.is_gluon and _compile_failures and (cause := _compile_failures.get(_variant(kernel, p))):
        yield f"{Reason.ISA}: this Triton failed to compile it: {cause}"


def _plan(kernel: GemmKernel, p: Product) -> Program:
    whole = staged(p, kernel.stages)
    variant = kernel.variant(whole.launched, kernel.tile(whole.launched))
    multiply = _with_fallback(kernel, p) if kernel.is_gluon else _multiply(kernel, p)
    return Program(multiply, (*whole.kernels, Kernel("product", kernel.name, variant)))


def _multiply(kernel: GemmKernel, p: Product) -> Multiply:
    whole = staged(p, kernel.stages)
    return whole.around(kernel.plan(whole.launched, kernel.tile(whole.launched)))


IMPLEMENTATIONS = tuple(
    Implementation(kernel.name, functools.partial(objections, kernel), functools.partial(_plan, kernel))
    for kernel in (VECTOR, QUANTIZED, GLUON, TMA, TILED)
)
NAMES = tuple(implementation.name for implementation in IMPLEMENTATIONS)


def _prefix(among: Sequence[Implementation[Product]]) -> str:
    return restriction() if any(each.name.startswith(restriction()) for each in among) else ""


def takes(kernel: GemmKernel, p: Product) -> bool:
    """Whether `plan_step` would choose it."""
    chosen, _ = choose(IMPLEMENTATIONS, p, _prefix(IMPLEMENTATIONS))
    return chosen is not None and chosen.name == kernel.name


def plan_step(step: str, p: Product, among: Sequence[Implementation[Product]] = IMPLEMENTATIONS) -> Program:
    """The best kernel for a product within a larger plan, or the one that `using` names."""
    chosen, declined = choose(among, p, _prefix(among))
    if chosen is None:
        raise Unimplemented(f"no kernel takes the product {step}\n{table(declined)}")
    run, kernels = chosen.plan(p)
    return Program(
        run,
        tuple(
            kernel._replace(step=step if kernel.step == "product" else f"{step}'s {kernel.step}") for kernel in kernels
        ),
    )


def _variant(kernel: GemmKernel, given: Product) -> Hashable:
    """What a Gluon kernel is compiled for. The number of rows is no part of it."""
    p = staged(given, kernel.stages).launched
    stages = p.ragged_k, p.gather, p.gate, bool(p.saved), bool(p.bias), tuple(step.alg for step in p.chain)
    return kernel.name, p.gpu, kernel.tile(p), arithmetic.arithmetic(p), p.dst.type, stages, given.has_one_kernel


def _with_fallback(kernel: GemmKernel, p: Product) -> Multiply:
    """Gluon is experimental. Where a release of Triton does not compile our kernel, the next best takes over.

    A product that no other can take raises `Unimplemented`, and its layer must be planned anew.
    """
    from triton import TritonError

    chosen: Multiply
    planned = functools.cache(lambda: _multiply(kernel, p))

    def first_call(t: Tensors) -> None:
        nonlocal chosen
        try:
            (multiply := planned())(t)
        except torch.OutOfMemoryError:  # A RuntimeError, as the compiler's own failures are.
            raise
        except (TritonError, ImportError, RuntimeError) as error:
            if p.has_one_kernel:
                raise Unimplemented(_give_up(kernel, p, error)) from error
            multiply = plan_step("product", p, [each for each in IMPLEMENTATIONS if each.name != kernel.name]).run
            multiply(t)  # If this fails too, the fault was not Gluon's, and nothing is remembered.
            _give_up(kernel, p, error)
        else:
            if is_rehearsing():  # Only a real call shows whether it has compiled.
                return
        chosen = multiply

    chosen = first_call
    return lambda t: chosen(t)


def _give_up(kernel: GemmKernel, p: Product, error: BaseException) -> str:
    """From now on the kernel objects to this variant. It returns the cause."""
    cause = _compile_failures[_variant(kernel, p)] = _root_cause(error)
    cache.clear()
    warnings.warn(f"dnnl_torch does without its Gluon kernel: {cause}", RuntimeWarning, stacklevel=3)
    return cause


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each device function that it passes through, and shows only their source."""
    while error.__cause__:
        error = error.__cause__
    return str(getattr(error, "error_message", None) or error).strip() or type(error).__name__
