"""What a warm grouped_gemm or moe costs before its kernels, timed with an implementation that does nothing."""

from __future__ import annotations

import contextlib
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.core import dispatch

from ..case import Case, Figures, Goal

DEVICES = ("cpu", "cuda")
GOALS = [Goal("the dearest dt.* call with no gradient, us", "inference: ", "us", 10, reduce=max, at_most=True)]
IDLE = dispatch.Implementation[Any]("ref:idle", lambda p: (), lambda p: dispatch.Program(lambda *operands: None))


def _calls(device: torch.device) -> dict[str, dict[str, Callable[[], Any]]]:
    hidden, gate_up, down, shares = (
        torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((1, 64), (4, 64, 64), (4, 32, 64), (1, 2))
    )
    ids, offsets = torch.tensor([[0, 1]], device=device), torch.tensor([0, 0, 1, 1], dtype=torch.int32, device=device)
    int4, chain = (
        [dt.quantize(w, "int4") for w in (gate_up, down)],
        [post.eltwise("swish"), post.binary("mul", shares[:, :1])],
    )
    x, w, v, s = (tensor.clone().requires_grad_() for tensor in (hidden, gate_up, down, shares))
    out, ops = torch.empty_like(hidden), torch.ops.dnnl_torch
    return {
        "inference": {
            "grouped_gemm": lambda: dt.grouped_gemm(hidden, gate_up, offsets),
            "grouped_gemm, chain": lambda: dt.grouped_gemm(hidden, gate_up, offsets, post_ops=chain),
            "grouped_gemm, int4": lambda: dt.grouped_gemm(hidden, int4[0], offsets),
            "grouped_gemm, out=": lambda: dt.grouped_gemm(hidden, gate_up, offsets, out=out),
            "moe": lambda: dt.moe(hidden, gate_up, down, ids, shares),
            "moe, int4": lambda: dt.moe(hidden, *int4, ids, shares),
        },
        "training": {
            "grouped_gemm, forward": lambda: dt.grouped_gemm(x, w, offsets),
            "grouped_gemm, both ways": lambda: torch.autograd.grad(dt.grouped_gemm(x, w, offsets), (x, w), out),
            "moe, forward": lambda: dt.moe(x, w, v, ids, s),
            "moe, both ways": lambda: torch.autograd.grad(dt.moe(x, w, v, ids, s), (x, w, v, s), out),
            "torch.mul, both ways": lambda: torch.autograd.grad(x * x, x, out),
        },
        "through torch.ops": {
            "grouped_gemm": lambda: ops.grouped_gemm(hidden, gate_up, offsets),
            "moe": lambda: ops.moe(hidden, gate_up, down, ids, shares),
            "torch.mul": lambda: torch.mul(hidden, hidden),
        },
    }


def _time(group: str, name: str, device: torch.device, tiny: bool) -> Figures:
    call, count = _calls(device)[group][name], 1 if tiny else 50
    with contextlib.ExitStack() as stack:
        for primitive in dispatch.PRIMITIVES:
            stack.enter_context(mock.patch.object(primitive, "implementations", [IDLE]))
        stack.enter_context(dt.using(IDLE.name))
        return {"us": min(timeit.repeat(call, number=count, repeat=1 if tiny else 400)) / count * 1e6}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for group, calls in _calls(torch.device("meta")).items():
        for name in calls:
            yield Case(name, partial(_time, group, name, device, tiny), group, warm_up=False)
