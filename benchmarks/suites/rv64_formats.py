"""Modelled cycles of the published formats' products on riscv64, against our own scheme of the same width."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

import dnnl_torch as dt

from .. import riscv
from ..case import Case, Figures, Goal
from . import _formats
from .rv64_products import ALL_CYCLES, MACHINES, checked

DEVICES = ("cpu",)
MACHINE = MACHINES["VLEN 256"]
SHAPES = {"one row": (1, 1024, 1024), "128 rows": (128, 512, 256)}  # M, K and N. At 512 tokens an expert has 128 rows.
RATIO = "over the scheme's"
GOALS = [
    Goal(f"{shape}, cycles over {scheme}'s", f"^{shape}, against {scheme}:", RATIO, 1.3, 1, reduce=max, at_most=True)
    for shape in SHAPES
    for scheme in _formats.BASELINES
]


def calls() -> riscv.Calls:
    found: riscv.Calls = {}
    for shape, (m, k, n) in SHAPES.items():
        src, like = torch.randn(m, k).bfloat16(), torch.randn(1, n, k).bfloat16().mT
        for scheme, names in _formats.BASELINES.items():
            for name in (scheme, *names):
                weights = _formats.weights(name, like)
                values = dt.reorder(weights, out_dtype=torch.float32)
                found[f"{shape} {name}"] = checked(src, weights, values, _formats.TOLERANCE)
    return found


def figures(shape: str, name: str, scheme: str) -> Figures:
    counts, (core,), (m, k, n) = riscv.counts(calls, *MACHINE), riscv.CORES[MACHINE[0]], SHAPES[shape]
    ours, theirs = (counts[f"{shape} {each}"].vector_cycles(core) for each in (name, scheme))
    instructions = counts[f"{shape} {name}"].instructions
    return {
        "instructions a multiply-add": instructions / (m * k * n),
        ALL_CYCLES: ours / (m * k * n),
        RATIO: ours / theirs,
    }


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for shape in SHAPES:
        for scheme, names in _formats.BASELINES.items():
            for name in (scheme, *names):
                yield Case(name, functools.partial(figures, shape, name, scheme), f"{shape}, against {scheme}", False)
