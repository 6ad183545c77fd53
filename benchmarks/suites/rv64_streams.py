"""Instructions in eltwise, binary and reorder on an emulated riscv64 machine, with llvm-mca's cycles for the loops."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

import dnnl_torch as dt

from .. import riscv, timing
from ..case import Case, Contest, Figures, Goal
from ._cpu_streams import ELEMENTWISE, REORDERS

DEVICES = ("cpu",)
ELEMENTS, SCALAR_ELEMENTS = 1 << 20, 1 << 18  # PyTorch is scalar there, and takes long to emulate.
TABLES = {"elementwise": ELEMENTWISE, "reorder": REORDERS}
COUNT, RATIO = "instructions an element", "x PyTorch"
GOALS = [
    Goal("add then relu, instructions an element", "VLEN 256: add, relu$", COUNT, 0.6, 0.3, at_most=True),
    Goal("gelu_erf, instructions an element", "VLEN 256: gelu_erf$", COUNT, 4, 2, at_most=True),
    Goal("reorder, times fewer instructions than PyTorch", "^reorder, VLEN 256", RATIO, 5, 15),
    Goal("the same, at worst", "^reorder, VLEN 256", RATIO, 5, 15, reduce=min),
]


def calls() -> riscv.Calls:
    found: riscv.Calls = {}
    for name, (_, make) in (ELEMENTWISE | REORDERS).items():
        small = make(SCALAR_ELEMENTS)
        with dt.using("rvv"):
            timing.check(Contest({"ours": small.ours, "torch": small.torch}))
        found |= {f"{name}/ours": make(ELEMENTS).ours, f"{name}/torch": small.torch}
    return found


def counted(table: str, name: str, vlen: int) -> Figures:
    ours, theirs = (riscv.counts(calls, vlen)[f"{name}/{who}"] for who in ("ours", "torch"))
    elements, fewer = (TABLES[table][name][1](size).elements for size in (ELEMENTS, SCALAR_ELEMENTS))
    return ours.figures(elements, "an element") | {
        "PyTorch's instructions": theirs.instructions / fewer,
        RATIO: theirs.instructions / fewer / (ours.instructions / elements),
    }


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for vlen in () if tiny else (256, 128):
        for table, rows in TABLES.items():
            for name in rows:
                yield Case(name, functools.partial(counted, table, name, vlen), f"{table}, VLEN {vlen}", warm_up=False)
