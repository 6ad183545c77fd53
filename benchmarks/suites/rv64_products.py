"""Instructions in the matrix products on an emulated riscv64 machine, with llvm-mca's cycles for the inner loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import dnnl_torch as dt

from .. import riscv
from ..case import Case, Figures, Goal

DEVICES = ("cpu",)
SIDE, SCALAR_SIDE = 256, 64  # PyTorch's 16-bit products are scalar there, and take long to emulate.
ROW_SIDES = (1024, 2048)  # The first projection of an expert of Granite, and of OLMoE.
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
ORDERS: dict[str, Callable[[Tensor], Tensor]] = {"[K, N]": lambda w: w, "[N, K]": lambda w: w.mT}
SCHEMES = ("int8", "w8a8", "int4", "w4a8", "mxfp4")
TILE_SCHEMES = ("w8a8", "int4", "w4a8")
MACHINES = {"VLEN 256": (256, "zvfh"), "VLEN 256 without Zvfh": (256, ""), "VLEN 128": (128, "zvfh,zvfbfmin,zvfbfwma")}
FMA_RATE = "loop's share of the FMA rate"
ROW_CYCLES = "its cycles a weight, spacemit-x60"
TILE_CYCLES = "its cycles a multiply-add, spacemit-x60"
ALL_CYCLES = "all vector code's cycles"
GOALS = [
    Goal("f32, over PyTorch's instructions", r"\^3.*: f32", "over PyTorch's", 1, reduce=max, at_most=True),
    Goal("bf16 and f16, over our f32's", r"\^3.*: b?f16", "over our f32's", 1.3, reduce=max, at_most=True),
    Goal("inner loop, share of the FMA rate", r"\^3.*: f32", FMA_RATE, 0, 0.9, reduce=min),
    Goal(
        "one row, 8-bit", "row, VLEN 256:.*(int8|w8a8)$", "instructions a weight", 0.3, 0.15, reduce=max, at_most=True
    ),
    Goal("one row, 4-bit", "row, VLEN 256:.*4$", "instructions a weight", 0.4, 0.2, reduce=max, at_most=True),
    Goal("one row in w4a8, X60 cycles", "row, VLEN 256:.*w4a8", ROW_CYCLES, 0.4, 0.27, reduce=max, at_most=True),
    Goal("the w8a8 tile, X60 cycles", r"\^3, VLEN 256: w8a8", TILE_CYCLES, 0.16, 0.14, at_most=True),
    # Its hottest loop leaves out the scaling of each block.
    Goal("w4a8's tiles and packing, X60 cycles", r"\^3, VLEN 256: w4a8", ALL_CYCLES, 0.16, 0.14, at_most=True),
]


def checked(src: Tensor, weights: Tensor, values: Tensor, tolerance: float = 0.03) -> Callable[[], Tensor]:
    """The call, once some of its sums have been checked without BLAS."""
    call = functools.partial(dt.grouped_gemm, src, weights, torch.tensor([len(src)], dtype=torch.int32))
    if not (chosen := dt.explain(call)).impl.startswith("rvv"):
        raise AssertionError(chosen)
    expected = (src[-1, :, None].float() * values[0, :, -8:].float()).sum(0)
    torch.testing.assert_close(call()[-1, -8:].float(), expected, rtol=0, atol=tolerance * float(expected.abs().max()))
    return call


def calls() -> riscv.Calls:
    found: riscv.Calls = {}
    square = torch.randn(SIDE, SIDE)
    for name, dtype in TYPES.items():
        src = square.to(dtype)
        for order, lay_out in ORDERS.items():
            found[f"{name} {order}"] = checked(src, lay_out(src[None]), lay_out(src[None]))
        small = src if dtype is torch.float32 else src[:SCALAR_SIDE, :SCALAR_SIDE].contiguous()
        found[f"{name} torch"] = functools.partial(torch.mm, small, small)
    for scheme in TILE_SCHEMES:
        packed = dt.quantize(square.bfloat16()[None].mT, scheme)
        found[scheme] = checked(square.bfloat16(), packed, dt.reorder(packed, out_dtype=torch.float32))
    for side in ROW_SIDES:
        row, weights = torch.randn(1, side).bfloat16(), square.bfloat16().repeat(1, side // SIDE, side // SIDE).mT
        found[f"{side} bf16"] = checked(row, weights, weights)
        for scheme in SCHEMES:
            packed = dt.quantize(weights, scheme)
            found[f"{side} {scheme}"] = checked(row, packed, dt.reorder(packed, out_dtype=torch.float32))
    return found


def cube(machine: str, name: str, order: str) -> Figures:
    counts = riscv.counts(calls, *MACHINES[machine])
    ours, (core,) = counts[f"{name} {order}"], riscv.CORES[MACHINES[machine][0]]
    theirs = counts[f"{name} torch"].instructions / (SIDE if name == "f32" else SCALAR_SIDE) ** 3
    return ours.figures(SIDE**3, "a multiply-add") | {
        FMA_RATE: ours.cycles(core, only="vfm(acc|add)") / ours.cycles(core),
        "PyTorch's instructions": theirs,
        "over PyTorch's": ours.instructions / SIDE**3 / theirs,
        "over our f32's": ours.instructions / counts[f"f32 {order}"].instructions,
    }


def _figures(machine: str, call: str, work: int, unit: str) -> Figures:
    count, (core,) = riscv.counts(calls, *MACHINES[machine])[call], riscv.CORES[MACHINES[machine][0]]
    return count.figures(work, unit) | {ALL_CYCLES: count.vector_cycles(core) / work}


def quantized_cube(machine: str, scheme: str) -> Figures:
    return _figures(machine, scheme, SIDE**3, "a multiply-add")


def one_row(machine: str, side: int, scheme: str) -> Figures:
    return _figures(machine, f"{side} {scheme}", side**2, "a weight")


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for machine in MACHINES:
        for name in TYPES:
            for order in ORDERS:
                yield Case(
                    f"{name} {order}", functools.partial(cube, machine, name, order), f"{SIDE}^3, {machine}", False
                )
        for scheme in TILE_SCHEMES:
            yield Case(
                scheme, functools.partial(quantized_cube, machine, scheme), f"quantized {SIDE}^3, {machine}", False
            )
        for side in ROW_SIDES:
            for scheme in ("bf16", *SCHEMES):
                build = functools.partial(one_row, machine, side, scheme)
                yield Case(f"{side}^2, {scheme}", build, f"one row, {machine}", False)
