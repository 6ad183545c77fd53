"""What a warm eltwise or binary costs on 8 elements, beside torch.add."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import dnnl_torch as dt
from dnnl_torch import post

from ..case import Case, Contest, Goal

DEVICES = ("cpu", "cuda")
GOALS = [
    Goal("a warm dt.binary on 8 elements, us", "^dt.binary$", "dnnl us", 12, 6, at_most=True),
    Goal("the same through torch.ops, us", "^torch.ops", "dnnl us", 25, 18, at_most=True),
]


def _calls(a: Tensor, b: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Each gives a + b, if b is all ones."""
    out, leaf, chain = torch.empty_like(a), a.clone().requires_grad_(), [post.binary("mul", b), post.eltwise("linear")]
    return {
        "dt.binary": lambda: dt.binary(a, b, "add"),
        "dt.binary with a number": lambda: dt.binary(a, 1, "add"),
        "dt.binary with out=": lambda: dt.binary(a, b, "add", out=out),
        "dt.binary with two post-ops": lambda: dt.binary(a, b, "add", post_ops=chain),
        "dt.binary recording a gradient": lambda: dt.binary(leaf, b, "add"),
        "dt.eltwise": lambda: dt.eltwise(a, "linear", 1, 1),
        "torch.ops.dnnl_torch.binary": lambda: torch.ops.dnnl_torch.binary(a, b, "add"),
    }


def _contest(name: str, device: torch.device) -> Contest:
    a, b = torch.randn(8, device=device), torch.ones(8, device=device)
    return Contest({"dnnl": _calls(a, b)[name], "torch.add": lambda: torch.add(a, b)}, tolerance=0, clock="wall")


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for name in _calls(*torch.empty(2, 8, device="meta")):
        yield Case(name, partial(_contest, name, device))
