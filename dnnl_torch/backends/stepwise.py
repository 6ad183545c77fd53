"""project as a family's own kernels in turn: the sum, the norm, and a product for each of the weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..core.dispatch import Context, Implementation, Program, choose
from ..core.errors import Reason
from ..core.launches import logged
from ..core.request import Kernel
from ..formats.stored import Stored
from ..problems.elementwise import BinaryCall, describe_binary
from ..problems.grouped_gemm import GroupedGemm, GroupedGemmCall
from ..problems.project import Project, ProjectCall
from ..problems.rms_norm import RmsNorm
from ..problems.walk import Walk


class Rankings(NamedTuple):
    """The implementations of each kind of step, best first."""

    walk: Sequence[Implementation[Walk]]
    rms_norm: Sequence[Implementation[RmsNorm]]
    product: Sequence[Implementation[GroupedGemm]]


class _Step(NamedTuple):
    ranking: Sequence[Implementation[Any]]
    problem: object


def _steps(rankings: Rankings, p: Project) -> dict[str, _Step]:
    """The norm's kernels add a residual themselves, unless src has to be scaled first."""
    steps, norm = {}, p.norm
    if norm and norm.residual and p.residual_scale != 1:
        scaled_sum = BinaryCall(norm.residual, p.src, "add", scales=(1.0, p.residual_scale))
        steps["sum"] = _Step(rankings.walk, describe_binary(scaled_sum, Context(out=norm.dst)))
        norm = dataclasses.replace(norm, src=norm.dst, residual=None)
    if norm:
        steps["norm"] = _Step(rankings.rms_norm, norm)
    return steps | {f"product {i}": _Step(rankings.product, product) for i, product in enumerate(p.products)}


def _objections(rankings: Rankings, family: str, p: Project) -> Iterator[str]:
    for ranking, problem in _steps(rankings, p).values():
        own = [each for each in ranking if each.name.startswith(family)]
        chosen, declined = choose(own, problem)
        if chosen is None:
            yield from dict.fromkeys(reason for reasons in declined.values() for reason in reasons) or [
                f"{Reason.ENGINE}: it has no kernel for a step"
            ]
            return


def _plan(rankings: Rankings, family: str, p: Project) -> Program:
    runs, kernels = {}, []
    for step, (ranking, problem) in _steps(rankings, p).items():
        chosen, _ = choose(ranking, problem, family)
        assert chosen
        program = chosen.plan(problem)
        runs[step] = logged(program.run)
        kernels += [kernel._replace(step=step) for kernel in program.kernels] or [Kernel(step, chosen.name)]
    add, normalize = runs.pop("sum", None), runs.pop("norm", None)
    products, widths = list(runs.values()), [product.sizes.n for product in p.products]

    def run(dst: Tensor, total: Tensor | None, normed: Tensor | None, call: ProjectCall[Tensor]) -> None:
        if add and normalize:
            add(total, call.residual, call.src)
            normalize(normed, None, total, call.norm, None)
        elif normalize:
            normalize(normed, total, call.src, call.norm, call.residual)
        rows = Stored(call.src if normed is None else normed)
        parts = dst.split_with_sizes(widths, 1) if len(widths) > 1 else (dst,)
        for multiply, part, (weights, bias) in zip(products, parts, call.factors(), strict=True):
            multiply(part, GroupedGemmCall(rows, weights, None, bias))

    return Program(run, tuple(kernels))


def implementations(rankings: Rankings, families: Sequence[str]) -> list[Implementation[Project]]:
    return [
        Implementation(f"{family}:steps", partial(_objections, rankings, family), partial(_plan, rankings, family))
        for family in families
    ]
