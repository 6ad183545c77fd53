"""Instructions in unchanged PyTorch code on an emulated riscv64 machine, with the override and without."""

from __future__ import annotations

import contextlib
import functools
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import dnnl_torch as dt

from .. import riscv
from ..case import Case, Figures, Goal

DEVICES = ("cpu",)
GOALS = [Goal("a small bf16 Mixtral, times fewer instructions", "Mixtral.*: dnnl and the override$", "x stock", 10, 30)]
TOKENS = 64
MIXTRAL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


class Way(NamedTuple):
    experts: str = "grouped_mm"
    override: bool = False
    attention: str = "sdpa"


WAYS = {
    "stock": Way(),
    "the override": Way(override=True),
    "dnnl and the override": Way("dnnl", True),
    "dnnl, the override and eager attention": Way("dnnl", True, "eager"),
}
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
OPERATORS: dict[str, Callable[[Tensor], Any]] = {  # Of a square matrix.
    "add": lambda x: x + x,
    "mul by a number": lambda x: x * 2.0,
    "relu": torch.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "ge": lambda x: x >= 0,
    "cast": lambda x: x.to(torch.float16),
    "linear": lambda x: F.linear(x, x),
}
SIDES = (16, 64, 128)
_ON = contextlib.ExitStack()


@functools.lru_cache(maxsize=1)
def _turn(on: bool) -> None:
    """Only the first of a call's runs pays for a change, and that one is not counted."""
    _ON.close()
    if on:
        assert "mul.Tensor" in _ON.enter_context(dt.override()).operators, "the RVV kernels did not load"


def _with_override(on: bool, function: Callable[..., Any], *args: Any) -> Any:
    _turn(on)
    return function(*args)


def _check(name: str, result: Tensor, expected: Tensor) -> None:
    if not (error := float((result.float() - expected.float()).norm() / expected.float().norm())) <= 0.1:
        raise AssertionError(f"{name} is off by {error:.3g}")


def operator_calls() -> riscv.Calls:
    stock, ours = {}, {}
    for (name, dtype), side, (operator, function) in itertools.product(TYPES.items(), SIDES, OPERATORS.items()):
        x = torch.randn(side, side).to(dtype)
        stock[f"stock {operator} {name} {side}"] = functools.partial(_with_override, False, function, x)
        ours[f"{operator} {name} {side}"] = functools.partial(_with_override, True, function, x)
    for (name, call), expected in zip(ours.items(), [call() for call in stock.values()], strict=True):
        _check(name, call(), expected)
    return stock | ours


def _mixtral() -> torch.nn.Module:
    """Its weights are rows drawn from a small pool, as drawing each number would take minutes."""
    sys.path.append(str(Path(sys.executable).parents[2] / "opt" / "transformers"))
    import transformers

    import dnnl_torch.hf  # noqa: F401

    with transformers.initialization.no_init_weights():
        config = transformers.MixtralConfig(**MIXTRAL)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    pool = (0.02 * torch.randn(1024, 128)).bfloat16()
    for weight in (each for each in model.parameters() if each.ndim > 1):
        rows = torch.randint(len(pool), (weight.numel() // pool.shape[1],))
        weight.data = pool.index_select(0, rows).view(weight.shape)
    return model


def model_calls() -> riscv.Calls:
    torch.manual_seed(0)
    model, tokens, logits = _mixtral(), torch.randint(MIXTRAL["vocab_size"], (1, TOKENS)), {}

    @functools.lru_cache(maxsize=1)
    def choose(way: Way) -> None:
        _turn(way.override)
        model.set_experts_implementation(way.experts)
        model.set_attn_implementation(way.attention)

    @torch.inference_mode()
    def run(name: str) -> None:
        choose(WAYS[name])
        logits[name] = model(tokens).logits

    def check() -> None:  # Last, to spare a run of the stock model.
        _turn(False)
        for name, result in logits.items():
            _check(name, result, logits["stock"])

    return {name: functools.partial(run, name) for name in WAYS} | {"check": check}


def _compared(stock: riscv.Count, ours: riscv.Count) -> Figures:
    figures = {"stock instructions": stock.instructions, "instructions": ours.instructions}
    return figures | {"x stock": stock.instructions / ours.instructions}


def _operator(name: str) -> Figures:
    counts = riscv.counts(operator_calls)
    return _compared(counts[f"stock {name}"], counts[name])


def _model(way: str) -> Figures:
    subprocess.run(riscv.CHECKOUT / "tools/rv64-transformers.sh", check=True)
    counts = riscv.counts(model_calls)
    return _compared(counts["stock"], counts[way])


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for way in list(WAYS)[1:]:
        yield Case(way, functools.partial(_model, way), f"Mixtral, {TOKENS} tokens", warm_up=False)
    for side in SIDES:
        for name in (f"{operator} {name}" for name in TYPES for operator in OPERATORS):
            yield Case(name, functools.partial(_operator, f"{name} {side}"), f"{side} x {side}", warm_up=False)
