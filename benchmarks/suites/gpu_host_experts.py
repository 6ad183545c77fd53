"""`generate()` on Qwen3-30B with random 4-bit experts that stay on the host. It needs 20 GB of the host's memory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import cast

import torch
import transformers
from transformers import PreTrainedModel

import dnnl_torch as dt
from dnnl_torch import hf
from dnnl_torch.hf.host.placement import keep_on_host
from dnnl_torch.hf.projections import layers_of, projections_of
from dnnl_torch.layout.packed import form_of, from_stored, stored

from ..case import Case, Figures, Goal
from . import _generating
from .gpu_generate import CONFIGS, LONG, QWEN, TINY, decoding_error

DEVICES = ("cuda",)
GOALS = [
    Goal("Qwen3-30B with experts on the host, tokens/s", "w4a8", "generating", 35, 55),
    Goal("a prompt of 4096, tokens/s", "w4a8", "prompt", 2000, 7000),
    Goal("the GPU's peak memory, GiB", "", "peak GiB", 6, reduce=max, at_most=True),
]
SCHEMES = ("w4a8", "int4")  # They have the same codes and tables, so one model's memory serves both.
SHORT, GENERATED = 16, 32


def build(device: torch.device, tiny: bool) -> PreTrainedModel:
    """What `hf.load(..., experts_device="cpu")` and `hf.optimize` give, without 60 GB of floats to quantize.

    Every layer has the same values, and pinning gives each its own memory, so that no cache holds the next layer.
    """
    settings = CONFIGS[QWEN] | (TINY | {"num_experts": 8} if tiny else {})
    narrow = transformers.AutoConfig.for_model(QWEN, **settings | {"moe_intermediate_size": 1})
    with device:
        model = transformers.AutoModelForCausalLM.from_config(narrow, dtype=torch.bfloat16).eval()
    model.get_input_embeddings().weight.data.normal_()  # So that tokens differ in their experts.
    width, inner = narrow.hidden_size, settings["moe_intermediate_size"]
    for index, shape in enumerate([(2 * inner, width), (width, inner)]):
        floats = torch.empty(narrow.num_experts, *shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
        weights = dt.quantize(floats.mT, SCHEMES[0])
        for layer in layers_of(model):
            layer[index].freeze(weights)
    keep_on_host(model)
    return hf.optimize(model.to(device))


class Bench:
    def __init__(self, device: torch.device, tiny: bool) -> None:
        self.device, self.tiny = device, tiny

    @functools.cached_property
    def _model(self) -> PreTrainedModel:
        return build(self.device, self.tiny)

    def model(self, scheme: str) -> PreTrainedModel:
        for projection in projections_of(self._model):
            weights = cast(dt.Packed, projection.get())
            form = dataclasses.replace(form_of(weights), scheme=scheme)
            projection.freeze(from_stored(stored(weights)._replace(form=str(form)), weights.dtype))
        return self._model


def measure(bench: Bench, scheme: str) -> Figures:
    model = bench.model(scheme)
    if bench.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    short, long = (
        torch.randint(3, model.config.vocab_size, (1, length), device=bench.device)
        for length in ((4, 8) if bench.tiny else (SHORT, LONG))
    )
    return {
        "generating": _generating.rate(model, short, GENERATED),
        "prompt": long.numel() / min(_generating.seconds(model, long, 1) for _ in range(3)),
        "error": decoding_error(model, long),  # The host's kernels against the GPU's.
        "peak GiB": torch.cuda.max_memory_reserved() / 2**30,
    }


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    bench = Bench(device, tiny)
    for scheme in SCHEMES:
        yield Case(f"Qwen3-30B, {scheme} experts", functools.partial(measure, bench, scheme), "tokens/s", warm_up=False)
