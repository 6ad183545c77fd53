"""PyTorch's matrix products with and without the override, and what it adds to one that it passes on."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import dnnl_torch as dt

from .. import timing
from ..case import Case, Contest, Figures, Goal

DEVICES = ("cpu", "cuda")
GOALS = [Goal("added to a product that is passed on, us", "passed on: ", "added us", 6, 3, reduce=max, at_most=True)]
TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
SHAPES = [(1, 128, 128), (64, 64, 64), *((rows, 1024, 1024) for rows in (1, 8, 24, 64, 512))]  # M, K, N.
EXPERTS, HEADS, ROUNDS = 32, 16, 3

Call = Callable[[], Tensor]
New = Callable[..., Tensor]


def _grouped(m: int, k: int, n: int, new: New) -> Call:
    x, weights = new(8 * m, k), new(EXPERTS, n // 2, k).mT
    sizes = torch.randint(EXPERTS, (len(x),)).bincount(minlength=EXPERTS)
    return partial(F.grouped_mm, x, weights, offs=sizes.cumsum(0).to(x.device, torch.int32))


FORMS: dict[str, Callable[[int, int, int, New], Call]] = {
    "linear": lambda m, k, n, new: partial(F.linear, new(m, k), new(n, k), new(n)),
    "mm": lambda m, k, n, new: partial(torch.mm, new(m, k), new(k, n)),
    "weight gradient": lambda m, k, n, new: partial(torch.mm, new(m, n).T, new(m, k)),
    "attention bmm": lambda m, k, n, new: partial(torch.bmm, new(HEADS, m, k // HEADS), new(HEADS, n, k // HEADS).mT),
    "grouped_mm": _grouped,
}


def _in_turns(call: Call, device: torch.device, family: str, clock: str = "events") -> tuple[float, float]:
    """Microseconds without the override and with it. Registering takes too long to be part of a candidate."""
    contest = Contest({"call": call}, clock=clock, rounds=1, repeats=3)  # type: ignore[arg-type]
    times: tuple[list[float], list[float]] = [], []
    for _, on in itertools.product(range(ROUNDS), (False, True)):
        with dt.using(family), dt.override() if on else contextlib.nullcontext():
            times[on].append(timing.measure(contest, device)[0]["call"] * 1e6)
    return statistics.median(times[0]), statistics.median(times[1])


def _product(form: str, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> Figures:
    call = FORMS[form](*shape, lambda *size: torch.randn(size, dtype=dtype, device=device))
    family = dt.explain(dt.eltwise, expected := call(), "relu").impl.partition(":")[0]
    with dt.override() as by_default:
        call()
    with dt.using(family), dt.override() as forced:
        timing.check(Contest({"dnnl": call}, lambda: expected))
    assert forced.served or family == "ref"
    stock, ours = _in_turns(call, device, "" if by_default.served else family)
    choice = "served" if by_default.served else "passed on"
    return {"PyTorch us": stock, "dnnl us": ours, "x PyTorch": stock / ours, "by default": choice}


def _passed_on(form: str, device: torch.device) -> Figures:
    torch.set_num_threads(1)  # The runner restores it.
    call = FORMS[form](1, HEADS, HEADS, lambda *size: torch.randn(size, dtype=torch.bfloat16, device=device))
    with dt.override() as override:
        call()
    assert not override.served
    stock, ours = _in_turns(call, device, "", "wall")
    return {"PyTorch us": stock, "added us": ours - stock, "intercepted": "yes" if override.passed else "no"}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for form in ("linear", "mm", "attention bmm"):
        yield Case(form, partial(_passed_on, form, device), "passed on", warm_up=False)
    forms = [form for form in FORMS if form != "grouped_mm" or hasattr(F, form)]
    for (name, dtype), form, shape in itertools.product(TYPES.items(), forms, [(2, 16, 16)] if tiny else SHAPES):
        if device.type == "cpu" or form in ("linear", "grouped_mm"):
            yield Case(f"{form} {'x'.join(map(str, shape))}", partial(_product, form, shape, dtype, device), name)
