"""Instructions in a prompt's attention on an emulated riscv64 machine, and llvm-mca's cycles, beside PyTorch's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import torch

import dnnl_torch as dt

from .. import riscv, timing
from ..case import Case, Figures
from ._prompts import Prompt, contest

DEVICES = ("cpu",)
UNIT = "a multiply-add"

# One key head of each model, as PyTorch takes long to emulate. The others would repeat its work.
PROMPTS = {
    **{f"Granite, {tokens} tokens": Prompt(2, 1, 64, tokens) for tokens in (32, 128, 512)},
    "Qwen3-30B, 128 tokens": Prompt(8, 1, 128, 128),
    "OLMoE, 16 tokens after 512": Prompt(1, 1, 128, 16, 512),
}
ROWS = list(itertools.product(("bfloat16", "float16", "float32"), PROMPTS))


def calls() -> riscv.Calls:
    found: riscv.Calls = {}
    for dtype, name in ROWS:
        both = contest(PROMPTS[name], getattr(torch, dtype))
        with dt.using("rvv"):
            timing.check(both)
        found |= {f"{dtype}/{name}/{who}": call for who, call in both.candidates.items()}
    return found


def counted(dtype: str, name: str, vlen: int) -> Figures:
    """The time is spread over several loops, so the cycles are those of all that ran often and use vectors."""
    ours, theirs = (riscv.counts(calls, vlen)[f"{dtype}/{name}/{who}"] for who in ("ours", "PyTorch"))
    work, (core,) = PROMPTS[name].multiply_adds(), riscv.CORES[vlen]
    return {
        f"instructions {UNIT}": ours.instructions / work,
        f"cycles of its vector loops, {core}": ours.vector_cycles(core) / work,
        "PyTorch's instructions": theirs.instructions / work,
        "cycles of its hottest loop alone": theirs.cycles(core) / work,
        "cycles of its vector loops": theirs.vector_cycles(core) / work,
        "x fewer instructions": theirs.instructions / ours.instructions,
    }


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for vlen, (dtype, name) in itertools.product(() if tiny else (256, 128), ROWS):
        yield Case(name, functools.partial(counted, dtype, name, vlen), f"{dtype}, VLEN {vlen}", warm_up=False)
