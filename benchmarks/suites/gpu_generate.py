"""`generate()` on whole models with random weights, after `hf.optimize`. It needs 70 GB of the GPU's memory."""

from __future__ import annotations

import functools
import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

import dnnl_torch as dt
from dnnl_torch import hf
from dnnl_torch.hf.decode import describe
from dnnl_torch.hf.decode.calls import CACHE
from dnnl_torch.hf.decode.decoder import decoder_of

from ..case import Case, Figures, Goal
from . import _generating

DEVICES = ("cuda",)
GOALS = [
    Goal("Qwen3-30B, tokens/s", "Qwen3-30B, bf16$", "tokens/s", 230, 310),
    Goal("with 4096 cached", "4096 cached", "tokens/s", 200, 280),
    Goal("with int4 experts and dense layers", "int4", "tokens/s", 320, 480),
    Goal("16 sequences", "16 sequences", "tokens/s", 850, 1050),
    Goal("gpt-oss-20b with mxfp4 experts", "gpt-oss", "tokens/s", 260, 400),
    Goal("DeepSeek-V2-Lite, over transformers", "DeepSeek", "speed-up", 4, 8),
    Goal("a prompt of 4096, over transformers", "^prompt", "speed-up", 2.4, 3),
    Goal("optimize and the first generate, seconds", "^first", "seconds", 40, 15, at_most=True),
    Goal("graphs and scratch, GiB", "^memory", "GiB", 1, reduce=max, at_most=True),
]
SHORT, LONG, GENERATED = 100, 4096, 128
QWEN, GPT_OSS, DEEPSEEK = "qwen3_moe", "gpt_oss", "deepseek_v2"
CONFIGS: dict[str, dict[str, object]] = {
    QWEN: {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    GPT_OSS: {"num_hidden_layers": 24, "num_local_experts": 32},  # The rest is as in the default, gpt-oss-120b.
    DEEPSEEK: {
        "vocab_size": 102400,
        "hidden_size": 2048,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
    },
}
TINY = {"vocab_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2} | dict.fromkeys(
    ("hidden_size", "intermediate_size", "moe_intermediate_size"), 128
)


class Bench:
    """Holds one model at a time, and changes it in place for as long as the rows allow."""

    def __init__(self, device: torch.device, tiny: bool) -> None:
        self.device, self.tiny = device, tiny
        self._model: PreTrainedModel | None = None
        self._done: tuple[object, ...] = ()

    def clear(self) -> None:
        self._model, self._done = None, ()
        gc.collect()
        torch.cuda.empty_cache()

    def stock(self, family: str) -> PreTrainedModel:
        if self._model is None or self._done != (family,):
            self.clear()
            config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | (TINY if self.tiny else {}))
            torch.manual_seed(0)
            with self.device:
                self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            self._model.get_input_embeddings().weight.data.normal_()  # So that tokens differ in their experts.
            self._done = (family,)
        return self._model

    def optimized(self, family: str, experts: str | None = None, dense: str | None = None) -> PreTrainedModel:
        if self._model is None or self._done not in ((family, None, None), (family, experts, dense)):
            self._model = hf.optimize(self.stock(family))
        if experts and self._done != (family, experts, dense):
            self._done = ()
            hf.quantize(self._model, experts, **{"dense": dense} if dense else {})
        self._done = family, experts, dense
        return self._model

    def prompt(self, batch: int, length: int) -> Tensor:
        vocabulary = 256 if self.tiny else 100_000
        return torch.randint(3, vocabulary, (batch, 4 + length // 1024 if self.tiny else length), device=self.device)


class Way(NamedTuple):
    family: str
    batch: int = 1
    length: int = SHORT
    experts: str | None = None
    dense: str | None = None
    is_compared: bool = False  # With transformers' default.


@torch.no_grad()
def decoding_error(model: PreTrainedModel, prompt: Tensor) -> float:
    """Of a few decoded tokens' logits, against the same tokens' in a prompt. The median, as rounding tips routers."""
    expected = model(prompt, logits_to_keep=3).logits.float()
    cache = model(prompt[:, :-3], logits_to_keep=1)[CACHE]
    actual = torch.cat([model(token, **{CACHE: cache}).logits for token in prompt[:, -3:].split(1, 1)], 1)
    error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
    if not error <= 0.3:
        raise AssertionError(f"the logits are off by {error:.3g}")
    return error


def _graph_milliseconds(model: PreTrainedModel) -> float | str:
    """The device's share of a token. The rest is transformers' loop."""
    decoder = decoder_of(model)
    slots = decoder.state.slots.all if decoder and decoder.state else []
    if not slots or (graph := slots[0].graph) is None:
        return describe(model)[-1]
    dt.synchronize()
    start = time.perf_counter()
    for _ in range(20):
        graph.replay()
    dt.synchronize()
    return (time.perf_counter() - start) / 20 * 1e3


def generating(bench: Bench, way: Way) -> Figures:
    prompt, count = bench.prompt(way.batch, way.length), 4 if bench.tiny else GENERATED
    default = _generating.rate(bench.stock(way.family), prompt, count // 4, rounds=2) if way.is_compared else None
    model = bench.optimized(way.family, way.experts, way.dense)
    rate = _generating.rate(model, prompt, count)
    figures: Figures = {"tokens/s": rate, "ms a step": 1e3 * way.batch / rate, "its graph": _graph_milliseconds(model)}
    figures["error"] = decoding_error(model, prompt)
    return figures | ({"transformers tokens/s": default, "speed-up": rate / default} if default else {})


def prompt_rate(bench: Bench) -> Figures:
    prompt = bench.prompt(1, LONG)

    def rate(model: PreTrainedModel) -> float:
        return prompt.numel() / min(_generating.seconds(model, prompt, 1) for _ in range(4))

    default, ours = rate(bench.stock(QWEN)), rate(bench.optimized(QWEN))
    return {"tokens/s": ours, "transformers tokens/s": default, "speed-up": ours / default}


def memory(bench: Bench) -> Figures:
    """The most that stays reserved beyond the weights, between calls with many lengths and batch sizes."""
    model, most = bench.optimized(QWEN), 0
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    for batch, length in [(1, 300), (16, 100), (1, 1000), (16, 200), (1, 4096), (1, 2000), (16, 400), (1, 600)]:
        _generating.seconds(model, bench.prompt(batch, length), 4)
        torch.cuda.empty_cache()
        most = max(most, torch.cuda.memory_reserved() - weights)
    del model
    bench.clear()
    return {"GiB": most / 2**30, "once the model is gone": torch.cuda.memory_reserved() / 2**30}


def _first_seconds(device: torch.device, tiny: bool, folder: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = folder
    bench = Bench(device, tiny)
    model, prompt = bench.stock(QWEN), bench.prompt(1, SHORT)
    dt.synchronize()
    start = time.perf_counter()
    _generating.seconds(hf.optimize(model), prompt, 8)
    return time.perf_counter() - start


def first_call(bench: Bench) -> Figures:
    bench.clear()
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return {"seconds": pool.submit(_first_seconds, bench.device, bench.tiny, folder).result()}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    bench = Bench(device, tiny)
    ways = {
        "Qwen3-30B, bf16": Way(QWEN, is_compared=True),
        "Qwen3-30B, bf16, 4096 cached": Way(QWEN, length=LONG),
        "Qwen3-30B, bf16, 16 sequences": Way(QWEN, batch=16),
        "Qwen3-30B, int4 experts and dense layers": Way(QWEN, experts="int4", dense="int4"),
        "gpt-oss-20b, mxfp4 experts": Way(GPT_OSS, experts="mxfp4"),
        "DeepSeek-V2-Lite, bf16": Way(DEEPSEEK, is_compared=True),
    }
    case = functools.partial(Case, warm_up=False)
    yield case(f"Qwen3-30B, {LONG} tokens", functools.partial(prompt_rate, bench), "prompt")
    for name, way in ways.items():
        yield case(name, functools.partial(generating, bench, way), "generating")
    yield case("Qwen3-30B, many lengths and batch sizes", functools.partial(memory, bench), "memory")
    yield case("Qwen3-30B, an empty Triton cache", functools.partial(first_call, bench), "first call")
