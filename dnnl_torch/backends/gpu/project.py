"""project in one launch, for very few rows."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor

from ...core.dispatch import Implementation, Program
from ...core.errors import Reason
from ...core.request import Kernel
from ...formats.stored import Stored
from ...problems.project import Project, ProjectCall
from . import device
from .gemm import arithmetic
from .gemm.dynamic import UNQUANTIZED
from .gemm.product import Product, Tile
from .rounding import power_of_two

MOST_ROWS = 4
"""A block takes the rows one after another, so more of them are better served by tensor cores."""
LONGEST_K = 16384
WEIGHTS_OF_A_THREAD, WEIGHTS_OF_A_BLOCK = 128, 32768
"""They are decoded and wait in registers, of which they may take half."""


def _products(p: Project) -> list[Product]:
    given = [Product(**vars(product)) for product in p.products]
    return [UNQUANTIZED.rest(product) or product for product in given]


def _layout(p: Product) -> object:
    """All that the kernel knows of a product but its N and its addresses."""
    specs = p.weights.data, *p.weights.tables.values(), p.bias
    return p.weights.format, p.dynamic, [spec and (spec.strides[1:], spec.type, spec.alignment) for spec in specs]


def _objections(p: Project) -> Iterator[str]:
    types = [spec.type for spec in (p.src, p.norm and p.norm.weight) if spec]
    if unusable := list(device.objections(p.device, types)):
        yield from unusable
        return
    first, *others = _products(p)
    yield from arithmetic.objections(first)
    if not arithmetic.arithmetic(first).weights.k_major:
        yield f"{Reason.TAG}: K is not the weights' fastest dimension"
    if any(_layout(other) != _layout(first) for other in others):
        yield f"{Reason.TAG}: the weights or the biases differ in more than N"
    if any(spec and spec.strides[-1] != 1 for spec in (p.src, *((p.norm.weight, p.norm.residual) if p.norm else ()))):
        yield f"{Reason.STRIDES}: a row is not dense"
    if not (
        0 < first.sizes.m <= MOST_ROWS and 0 < first.sizes.k <= LONGEST_K and all(each.sizes.n for each in p.products)
    ):
        yield f"{Reason.SHAPE}: it takes 1 to {MOST_ROWS} rows of 1 to {LONGEST_K}, and no empty weights"


def tile(p: Project) -> Tile:
    """A block holds all of K for a few columns. There are at least as many blocks as multiprocessors, if N allows."""
    depth = power_of_two(p.src.shape[1], 128, LONGEST_K)
    warps = power_of_two(depth / 1024, 4, 16)
    most = min(WEIGHTS_OF_A_THREAD * 32 * warps, WEIGHTS_OF_A_BLOCK) // depth
    return Tile(1, power_of_two(p.dst.shape[1] / device.gpu_for(p.device).processors / 2, 1, most), depth, warps, 1)


def _plan(p: Project) -> Program:
    from ...triton_kernels.gemm.project import project
    from .gemm import arguments
    from .launch import Launch, constants, triton_type

    products, chosen, norm = _products(p), tile(p), p.norm
    first, dynamic = products[0], products[0].dynamic
    options = arguments.options(first, chosen, arithmetic.arithmetic(first, tensor_cores=False))
    blocks = [math.ceil(product.sizes.n / chosen.columns) for product in products]

    def retype(weights: tuple[Stored[Tensor], ...]) -> object:
        return tuple(arguments.typed(product.weights, each) for product, each in zip(products, weights, strict=True))

    launch = Launch(
        project,
        (sum(blocks),),
        p.device,
        retype,
        s=arguments.sizes(first, chosen),
        widths=tuple(product.sizes.n for product in products),
        rows=first.sizes.m,
        src_stride=p.src.strides[0],
        residual_stride=norm.residual.strides[0] if norm and norm.residual else 0,
        eps=norm.eps if norm else 0.0,
        residual_scale=p.residual_scale,
        CODES=dynamic and triton_type(dynamic.type),
        LIMIT=dynamic and float(dynamic.type.max),
        BLOCK=dynamic and (dynamic.block or chosen.depth),
        C=constants(options),
        num_warps=chosen.warps,
        **first.gpu.launch_options,
    )

    def run(dst: Tensor, total: Tensor | None, normed: Tensor | None, call: ProjectCall[Tensor]) -> None:
        weights, biases = zip(*call.factors(), strict=True)
        launch(weights, biases, dst, total, normed, call.src, call.residual, call.norm)

    return Program(
        run, (Kernel("norm and products", "project", arithmetic.variant(first, chosen, tensor_cores=False)),)
    )


IMPLEMENTATIONS = (Implementation("triton:vector", _objections, _plan),)
