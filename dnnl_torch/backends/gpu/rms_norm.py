"""rms_norm on Triton. A row stays in registers, so each operand is read once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ...core.dispatch import Implementation, Program
from ...core.errors import Reason
from ...core.request import Kernel
from ...core.spec import Spec
from ...core.types import F32, FLOATS
from ...problems.checks import MAX_SIZE
from ...problems.rms_norm import RmsNorm, RmsNormBackward
from ..rows import Rows, as_rows
from . import device
from .rounding import power_of_two

WIDEST = 1 << 15

_LEAST_TILE, _ELEMENTS_PER_WARP = 2048, 512
_RESIDENT_WARPS = 16
"""Of the backward kernel, on one processor: what its registers allow."""
_SUMMED_COLUMNS, _SUMMED_ROWS = 16, 256


class _Tile(NamedTuple):
    """It depends on the width alone, so a new batch size compiles nothing and changes no row's bits."""

    rows: int
    columns: int
    warps: int

    @classmethod
    def of(cls, width: int) -> _Tile:
        columns = power_of_two(width, 1, WIDEST)
        rows = max(_LEAST_TILE // columns, 1)
        return cls(rows, columns, min(rows * columns // _ELEMENTS_PER_WARP, 16))

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}, {self.warps} warps"


def objections(p: RmsNorm, *grads: Spec | None) -> Iterator[str]:
    types = [spec.type for spec in (p.src, p.weight, p.residual, *grads) if spec]
    yield from device.objections(p.device, types)
    if others := [type for type in types if type not in FLOATS]:
        yield f"{Reason.DATATYPE}: an operand is {others[0]}"
    if not 0 < p.width <= WIDEST or p.work // p.width > MAX_SIZE:
        yield f"{Reason.SHAPE}: it takes up to {MAX_SIZE} rows of 1 to {WIDEST} elements"


def _arguments(p: RmsNorm, rows: Rows, tile: _Tile) -> dict[str, float]:
    """Those that the forward and backward kernels share."""
    sizes = {"count": rows.total, "middle": rows.middle, "inner": rows.inner, "WIDTH": p.width}
    block = {"BLOCK": tile.columns, "ROWS": tile.rows, "num_warps": tile.warps}
    return {"eps": p.eps, **sizes, **block, **device.gpu_for(p.device).launch_arguments}


def plan_forward(p: RmsNorm) -> Program:
    from ...triton_kernels.norm import rms
    from .launch import Launch

    rows, tile = as_rows((p.src, p.residual), p.weight), _Tile.of(p.width)
    strides = dict(zip(("src_strides", "residual_strides"), rows.strides, strict=True))
    blocks = math.ceil(rows.total / tile.rows)
    launch = Launch(rms.normalize_rows, (blocks,), p.device, **strides, **_arguments(p, rows, tile))
    return rows.feeding(Program(launch, (Kernel("norm", "normalize_rows", str(tile)),)))


def plan_backward(problem: RmsNormBackward) -> Program:
    from ...triton_kernels.norm import rms
    from .launch import Launch

    p, gpu = problem.forward, device.gpu_for(problem.device)
    rows, tile = as_rows((problem.grad, p.src, problem.grad_total), p.weight), _Tile.of(p.width)
    strides = dict(zip(("grad_strides", "src_strides", "total_strides"), rows.strides, strict=True))
    blocks = math.ceil(rows.total / tile.rows)
    if problem.grad_weight:  # Each block writes a row of partial sums, so there are no more than can run at once.
        blocks = min(blocks, gpu.processors * (_RESIDENT_WARPS // tile.warps))
    differentiate = Launch(rms.differentiate_rows, (blocks,), p.device, **strides, **_arguments(p, rows, tile))
    kernel = Kernel("gradients", "differentiate_rows", str(tile))
    if not problem.grad_weight:
        return rows.feeding(Program(differentiate, (kernel,)))

    sizes = {"count": blocks, "WIDTH": p.width, "COLUMNS": _SUMMED_COLUMNS, "ROWS": _SUMMED_ROWS, "num_warps": 8}
    add_up = Launch(rms.sum_parts, (math.ceil(p.width / _SUMMED_COLUMNS),), p.device, **sizes, **gpu.launch_arguments)
    new_parts = Spec.dense((max(blocks, 1), p.width), F32, p.device).allocator()

    def run(grad_src: Tensor, grad_weight: Tensor, *inputs: Tensor | None) -> None:
        differentiate(grad_src, parts := new_parts(), *inputs)
        add_up(grad_weight, parts)

    return rows.feeding(Program(run, (kernel, Kernel("weight's gradient", "sum_parts"))))


def backward_objections(problem: RmsNormBackward) -> Iterator[str]:
    return objections(problem.forward, problem.grad, problem.grad_total)


FORWARD = (Implementation[RmsNorm]("triton:rows", objections, plan_forward),)
BACKWARD = (Implementation("triton:rows", backward_objections, plan_backward),)
