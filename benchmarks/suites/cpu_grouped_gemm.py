"""Grouped GEMM on one CPU thread, G = 32 and K = N = 1024, against PyTorch's grouped_mm and a loop in f32."""

from __future__ import annotations

import functools
import statistics
import timeit
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

import dnnl_torch as dt

from .. import models
from ..case import Case, Contest, Goal

DEVICES = ("cpu",)
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
NEEDS = {8: 1.2, 256: 1.8, 4096: 1.0}
HOPELESS = 10
GOALS = [
    Goal(f"{rows} rows, {name}", f"^{rows} rows", "x best", need, reduce=reduce)
    for rows, need in NEEDS.items()
    for name, reduce in (("over PyTorch's best", statistics.geometric_mean), ("the least", min))
]

Way = Callable[[Tensor, Tensor, Tensor], Tensor]


def loop_in_f32(src: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    groups = zip(src.tensor_split(offsets[:-1].tolist()), weights, strict=True)
    return torch.cat([rows.float() @ matrix.float() for rows, matrix in groups if len(rows)]).to(src.dtype)


PEERS: dict[str, Way] = {"grouped_mm": lambda x, w, ends: functional.grouped_mm(x, w, offs=ends), "loop": loop_in_f32}


def _contenders(src: Tensor, weights: Tensor) -> dict[str, Way]:
    """Some of PyTorch's 16-bit products are scalar, and would take minutes. One group's rows find them out."""
    rows = src[: max(1, len(src) // len(weights) // 4)]
    trial = rows, weights[:1], torch.tensor([len(rows)], dtype=torch.int32)
    seconds = {
        name: min(timeit.repeat(functools.partial(way, *trial), number=1, repeat=2)) for name, way in PEERS.items()
    }
    return {name: way for name, way in PEERS.items() if seconds[name] < HOPELESS * min(seconds.values())}


def product(rows: int, dtype: torch.dtype, by_columns: bool, device: torch.device, tiny: bool) -> Contest:
    model, side = models.MODELS["Granite"], 32 if tiny else 1024
    offsets = models.offsets(models.routing(model, rows // model.top_k, device)[0], model.experts)
    weights = models.weights(model.experts, side, side, dtype, device)
    operands = torch.randn(rows, side, device=device).to(dtype), weights if by_columns else weights.mT, offsets
    ways = {"ours": dt.grouped_gemm, **_contenders(*operands[:2])}
    active = int(offsets.diff(prepend=offsets.new_zeros(1)).count_nonzero())
    return Contest(
        {name: functools.partial(way, *operands) for name, way in ways.items()},
        flops=2 * rows * side**2,
        bytes=active * weights[0].nbytes,
        figures={"impl": dt.explain(dt.grouped_gemm, *operands).impl},
        evict=not tiny,
        threads=1,
        repeats=1 if rows > 256 else 3,
    )


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for name, dtype in TYPES.items():
        for rows in NEEDS:
            for order, by_columns in (("[G, N, K]", True), ("[G, K, N]", False)):
                build = functools.partial(product, rows, dtype, by_columns, device, tiny)
                yield Case(f"{name} {order}", build, f"{rows} rows")
