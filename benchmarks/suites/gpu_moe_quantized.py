"""The expert layer with quantized weights on a GPU, against our own in bf16."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import dnnl_torch as dt

from ..case import Case, Contest, Figures, Goal
from ._layers import DEFAULT, Layer

DEVICES = ("cuda",)

# The check uses the dequantized weights, so only schemes that also quantize activations need a wide tolerance.
TOLERANCES = {"int8": 3e-2, "int4": 3e-2, "mxfp4": 3e-2, "w8a8": 8e-2, "fp8": 0.12, "fp8_block": 0.12}
EIGHT_BIT, FOUR_BIT, WEIGHT_ONLY = ("int8", "w8a8", "fp8", "fp8_block"), ("int4", "mxfp4"), ("int8", "int4", "mxfp4")
MEMORY = "bytes over bf16's"
GOALS = [
    *(Goal(f"{s}, 16 tokens, over our bf16", f"= 16: .* {s}$", "x bf16", 1.65, 1.9) for s in EIGHT_BIT),
    *(Goal(f"{s}, 16 tokens, over our bf16", f"= 16: .* {s}$", "x bf16", 2.3, 3.2) for s in FOUR_BIT),
    *(Goal(f"{s}, 4096 tokens, over our bf16", f"= 4096: .* {s}$", "x bf16", 0.7, 0.9) for s in WEIGHT_ONLY),
    Goal("8-bit memory, over bf16's", "|".join(EIGHT_BIT), MEMORY, 0.53, reduce=max, at_most=True),
    Goal("4-bit memory, over bf16's", "|".join(FOUR_BIT), MEMORY, 0.32, reduce=max, at_most=True),
]


@functools.lru_cache(maxsize=1)
def _quantized(layer: Layer, scheme: str) -> dict[str, dt.Packed]:
    return {name: dt.quantize(value.mT, scheme) for name, value in layer.parameters().items()}


def quantized(layer: Layer, scheme: str) -> Contest:
    hidden, ids, weights = layer.inputs()
    packed = _quantized(layer._replace(tokens=0), scheme)
    plain = [value.mT for value in layer.parameters().values()]

    def expected() -> Tensor:
        values = {name: dt.reorder(value.mT, out_dtype=hidden.dtype) for name, value in packed.items()}
        return layer.module(DEFAULT, values)(hidden, ids, weights)

    candidates = {
        "quantized": functools.partial(dt.moe, hidden, *packed.values(), ids, weights),
        "bf16": functools.partial(dt.moe, hidden, *plain, ids, weights),
    }
    share = sum(value.nbytes for value in packed.values()) / sum(value.nbytes for value in plain)
    figures: Figures = {"impl": dt.explain(candidates["quantized"]).impl, MEMORY: share}
    return Contest(candidates, expected, TOLERANCES[scheme], ("bf16",), layer.flops, figures=figures)


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    for name in ("Qwen3-30B", "Mixtral"):
        for scheme in TOLERANCES:
            for tokens in (1, 16, 4096):
                build = functools.partial(quantized, Layer(name, tokens, device, tiny), scheme)
                yield Case(f"{name} {scheme}", build, f"tokens = {tokens}")
