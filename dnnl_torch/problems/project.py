"""project's call and descriptor: the dense products of a decode step, with the norm that comes before them."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..formats.stored import Stored
from .checks import finite_number, require_rank
from .grouped_gemm import GroupedGemm
from .matmul import MatmulCall, describe_matmul
from .rms_norm import RmsNorm, RmsNormCall, describe_rms_norm

NO_WEIGHTS: Stored[Any] = Stored(None)


class ProjectCall(NamedTuple, Generic[T]):
    src: T
    first: Stored[T]
    second: Stored[T | None] = NO_WEIGHTS
    third: Stored[T | None] = NO_WEIGHTS
    first_bias: T | None = None
    second_bias: T | None = None
    third_bias: T | None = None
    norm: T | None = None
    eps: float = 1e-6
    residual: T | None = None
    residual_scale: float = 1.0

    def factors(self) -> list[tuple[Stored[Any], T | None]]:
        """The weights and the bias of each product."""
        pairs = (self.first, self.first_bias), (self.second, self.second_bias), (self.third, self.third_bias)
        return [(weights, bias) for weights, bias in pairs if weights.data is not None]


@dataclass(frozen=True)
class Project:
    """dst [T, sum of N] is the products side by side. Each one's src is the norm's result, if there is a norm.

    A plan runs as run(dst, total, normed, call), with a `ProjectCall`. `normed` and `total` lie like the norm's dst,
    and are None without a norm and without a residual. total = residual + src * residual_scale.
    The weights are constants: a GPU kernel may read them while the kernel before it still runs.
    """

    src: Spec
    norm: RmsNorm | None
    residual_scale: float
    products: tuple[GroupedGemm, ...]
    dst: Spec

    @property
    def column_ends(self) -> list[int]:
        return list(itertools.accumulate(product.sizes.n for product in self.products))

    @property
    def device(self) -> torch.device:
        return self.dst.device

    @property
    def work(self) -> int:
        return sum(product.work for product in self.products)

    def info(self) -> verbose.Info:
        return self.products[0].info()._replace(problem=verbose.dims(self.src, self.dst))


def describe_project(call: ProjectCall[Spec], context: Context) -> Project:
    norm = describe_rms_norm(RmsNormCall(call.src, call.norm, call.eps, call.residual), context)
    require_rank(call.src, (2,), "src", "[T, K]")
    if call.residual and (call.norm is None or call.residual.type is not call.src.type):
        raise InvalidArguments("residual is given; expected a norm with it, and src's type")
    rows = norm.dst if call.norm else call.src
    products = [describe_matmul(MatmulCall(rows, weights, bias), context) for weights, bias in call.factors()]
    dst = Spec.dense((rows.shape[0], sum(product.sizes.n for product in products)), rows.type, rows.device)
    starts = itertools.accumulate((product.sizes.n for product in products), initial=0)
    placed = (replace(product, dst=_columns(dst, start, product.sizes.n)) for product, start in zip(products, starts))  # noqa: B905
    scale = finite_number(call.residual_scale, "residual_scale")
    return Project(call.src, norm if call.norm else None, scale, tuple(placed), dst)


def _columns(dst: Spec, start: int, count: int) -> Spec:
    alignment = math.gcd(dst.alignment, int(start) * dst.type.bits // 8)
    return dst._replace(shape=(dst.shape[0], count), alignment=alignment)
