"""eltwise and binary in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ...core.dispatch import Implementation, Run
from ...core.types import S64
from ...core.walk import Walk
from .chain import apply_chain
from .conversion import convert, widen
from .integers import exact_binary


def evaluate(walk: Walk, src: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """dst's stored values, from those of the inputs in their logical shape."""
    assert walk.arithmetic is not None
    dtype = walk.arithmetic.storage
    values = [
        stored if walk.arithmetic is S64 and spec.type.dtype else widen(stored, spec.type, dtype)
        for stored, spec in zip((src, *operands), walk.operands[1:], strict=True)
    ]
    if walk.exact:
        return exact_binary(walk.chain[0].alg, values[0], values[1:], walk.dst.type)
    return convert(apply_chain(values[0], walk.chain, values[1:]), walk.dst.type)


def _plan(walk: Walk) -> Run:
    def run(*tensors: Tensor) -> None:
        dst, src, *operands = (spec.view(tensor) for spec, tensor in zip(walk.operands, tensors, strict=True))
        dst.copy_(evaluate(walk, src, operands))

    return run


IMPLEMENTATIONS = (Implementation("ref:any", lambda walk: (), _plan),)
