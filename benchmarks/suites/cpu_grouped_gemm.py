"""Grouped GEMM on one CPU thread, G = 32 and K = N = 1024, against PyTorch's grouped_mm and a loop in f32.

Then one row by one matrix, as a dense layer meets it while generating: all threads against one, and against bf16.
"""

from __future__ import annotations

import functools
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
DENSE_COLUMNS = (1024, 49155)  # Granite's attention projections, and its output head.
DENSE_SCHEMES = ("int8", "w8a8", "int4", "w4a8")
GOALS = [Goal(f"{rows} rows, over PyTorch's best", f"^{rows} rows", "x best", need) for rows, need in NEEDS.items()]

Way = Callable[[Tensor, Tensor, Tensor], Tensor]


def loop_in_f32(src: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    groups = zip(src.tensor_split(offsets[:-1].tolist()), weights, strict=True)
    return torch.cat([rows.float() @ matrix.float() for rows, matrix in groups if len(rows)]).to(src.dtype)


def grouped_mm(src: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return functional.grouped_mm(src, weights, offs=offsets)


def grouped_mm_in_f32(src: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return grouped_mm(src.float(), weights.float(), offsets).to(src.dtype)


def _peers(src: Tensor, weights: Tensor) -> dict[str, Way]:
    """Some of PyTorch's 16-bit products are scalar, and would take minutes: a trial on one group finds them out."""
    rows = src[: max(1, len(src) // len(weights))]
    trial = rows, weights[:1], torch.tensor([len(rows)], dtype=torch.int32)
    narrow, loop = (
        min(timeit.repeat(functools.partial(way, *trial), number=1, repeat=2)) for way in (grouped_mm, loop_in_f32)
    )
    whole = {"grouped_mm": grouped_mm} if narrow < HOPELESS * loop else {"grouped_mm in f32": grouped_mm_in_f32}
    return {**whole, "loop in f32": loop_in_f32}


def product(rows: int, dtype: torch.dtype, by_columns: bool, device: torch.device, tiny: bool) -> Contest:
    model, side = models.MODELS["Granite"], 32 if tiny else 1024
    offsets = models.offsets(models.routing(model, rows // model.top_k, device)[0], model.experts)
    weights = models.weights(model.experts, side, side, dtype, device)
    operands = torch.randn(rows, side, device=device).to(dtype), weights if by_columns else weights.mT, offsets
    ways = {"ours": dt.grouped_gemm, **_peers(*operands[:2])}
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


def one_row(scheme: str, columns: int, tiny: bool) -> Contest:
    k, n = (32, 35) if tiny else (1024, columns)
    row, weights = torch.randn(1, k).bfloat16(), (torch.randn(n, k) / k**0.5).bfloat16().mT
    packed, threads = dt.quantize(weights, scheme), torch.get_num_threads()

    def multiply(weights: Tensor, threads: int) -> Tensor:
        torch.set_num_threads(threads)
        return dt.matmul(row, weights)

    ways = {"ours": (packed, threads), "one thread": (packed, 1), "bf16": (weights, threads)}
    return Contest(
        {name: functools.partial(multiply, *way) for name, way in ways.items()},
        lambda: row.float() @ dt.reorder(packed, out_dtype=torch.float32),
        tolerance=4e-2,
        unchecked=("bf16",),
        bytes=packed.nbytes,
        evict=not tiny,
        threads=threads,
    )


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for name, dtype in TYPES.items():
        for rows in NEEDS:
            for order, by_columns in (("[G, N, K]", True), ("[G, K, N]", False)):
                build = functools.partial(product, rows, dtype, by_columns, device, tiny)
                yield Case(f"{name} {order}", build, f"{rows} rows")
    for columns in DENSE_COLUMNS:
        for scheme in DENSE_SCHEMES:
            yield Case(scheme, functools.partial(one_row, scheme, columns, tiny), f"one row by [1024, {columns}]")
