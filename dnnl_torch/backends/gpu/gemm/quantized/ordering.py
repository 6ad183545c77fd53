"""The stages that put src in the kernel's order, quantized or as it is."""

from __future__ import annotations

import dataclasses
import math

from .....core.spec import Spec
from .....core.types import FLOATS
from .....formats.stored import Stored
from .....problems.factor import Factor
from .. import dynamic, permutation
from ..arithmetic import arithmetic
from ..product import Multiply, Product, Stage, Tensors, Tile, ordered_buffer
from ..stages import staged
from . import rounding
from .readers import is_transposed


def _gathered(p: Product) -> Product | None:
    """With a row of src for each of dst, if src is one that can be put in order."""
    if p.ragged_k or p.ordered_src or p.src.tables or p.src.data.type not in FLOATS or is_transposed(p):
        return None
    return dataclasses.replace(p, src=Factor(Spec.dense((p.rows, p.sizes.k), p.src.data.type, p.device)), gather=0)


def _quantized(p: Product) -> Product | None:
    gathered = _gathered(p)
    rest = gathered and dynamic.quantized(gathered)
    return rest and dataclasses.replace(rest, ordered_src=True)


def _ordered(p: Product) -> Product | None:
    gathered = _gathered(p) if p.src.data.type.bits == 16 else None
    return gathered and dataclasses.replace(gathered, ordered_src=True)


def _permuted_in_order(p: Product) -> Product | None:
    """One pass does both, where it holds whole rows."""
    rest = permutation.with_permuted_src(p)
    return _ordered(rest) if rest and not permutation.is_scattered(rest.src.data) else None


def _ordering(p: Product, rest: Product, multiply: Multiply) -> Multiply:
    from .....triton_kernels.gemm.ordering import order_rows
    from ..arguments import bind, options, sizes

    (m, k), tile = rest.src.data.shape, Tile(8, 1, 256, 4, 1)
    blocks = math.ceil(m / tile.rows) * math.ceil(k / tile.depth)
    launch = bind(order_rows, blocks, p, sizes(p, tile), options(p, tile, arithmetic(p)))
    new_ordered = ordered_buffer(rest.src.data).allocator()

    def run(t: Tensors) -> None:
        launch(t, ordered := new_ordered())
        multiply(t._replace(src=Stored(ordered)))

    return run


_ORDER = Stage("order_rows", _ordered, _ordering)
STAGES = (
    *rounding.STAGES,
    dynamic.UNQUANTIZED,
    Stage("permute_rows", _permuted_in_order, permutation.permuting_src),
    *permutation.STAGES,
    Stage("quantize_rows", _quantized, dynamic.quantizing),
    _ORDER,
)


def needs_only_order(p: Product) -> bool:
    """Whether all that the kernel needs beforehand is src in its order, which the product before could write."""
    return [stage for stage in staged(p, STAGES).stages if stage.kernel] == [_ORDER]
