"""A low-rank adapter on the weights of a product."""

from __future__ import annotations

from typing import Generic

from typing_extensions import NamedTuple

from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import F32
from .checks import finite_number, require_rank, require_shape, require_tensors

MAX_RANK = 512


class Lora(NamedTuple, Generic[T]):
    """As a call has it. Without factors there is no adapter."""

    a: T | None = None
    b: T | None = None
    scale: float = 1.0


class Adapter(NamedTuple):
    """The product of x is `x @ W + thin @ b`, where the thin rows `scale * (x @ a)` are rounded to x's type.

    The factors have any strides, and are in x's type or in f32, which a kernel may round to x's type. The thin rows are
    made of x itself, even if the weights' scheme quantizes it. A backward pass computes them again.
    """

    a: Spec  # [G, K, r]
    b: Spec  # [G, r, N]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[2]


def describe_lora(lora: Lora[Spec], argument: str, hidden: Spec, weights: Spec) -> Adapter | None:
    if lora.a is None and lora.b is None:
        return None
    name_a, name_b = f"{argument}'s A", f"{argument}'s B"
    require_tensors({"hidden": hidden, name_a: lora.a, name_b: lora.b})
    assert lora.a and lora.b
    for name, factor, letters in ((name_a, lora.a, "[G, K, r]"), (name_b, lora.b, "[G, r, N]")):
        require_rank(factor, (3,), name, letters)
        if factor.type not in (F32, hidden.type):
            raise InvalidArguments(f"{name} has type {factor.type}; expected f32, or hidden's type, {hidden.type}")
    (groups, k, n), rank = weights.shape, lora.a.shape[2]
    require_shape(lora.a, (groups, k, lora.a.shape[1] if rank == k != lora.a.shape[1] else rank), name_a, "[G, K, r]")
    require_shape(lora.b, (groups, rank, n), name_b, "[G, r, N]")
    if isinstance(rank, int) and not 0 < rank <= MAX_RANK:
        raise InvalidArguments(f"{argument} has rank {rank}; expected from 1 to the limit of {MAX_RANK}")
    return Adapter(lora.a, lora.b, finite_number(lora.scale, f"{argument}'s scale"))
