"""A step of stock PEFT after `hf.optimize`, against transformers' default. The CPU's row downloads Granite (2.5 GB)."""

from __future__ import annotations

import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn

import dnnl_torch as dt
from dnnl_torch import hf

from ..case import Case, Figures, Goal
from . import _granite
from .gpu_generate import CONFIGS, QWEN, TINY

DEVICES = ("cuda", "cpu")
GOALS = [
    Goal("a PEFT step of Qwen3-30B, over transformers", "^step: Qwen3", "speed-up", 1.9, 2.8),
    Goal("its memory above what is held, GiB", "^step: Qwen3", "GPU GiB", 1.3, 0.9, reduce=max, at_most=True),
    Goal("QLoRA of all of Qwen3-30B, peak GiB", "^memory", "peak GiB", 22.5, 20, reduce=max, at_most=True),
    Goal("a PEFT step of Granite on the CPU, over transformers", "^step on the CPU", "speed-up", 2.5, 4),
]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
GIB = 2**30


class Measured(NamedTuple):
    seconds: float
    extra_bytes: int  # The peak on a GPU, above the weights and the adapters. Their gradients count.
    logits: Tensor
    gradient_norm: float


def _adapted(model: nn.Module, rank: int) -> PeftModel:
    """B starts at random, so that the checks see the adapters."""
    config = LoraConfig(r=rank, target_modules=ATTENTION, target_parameters=EXPERTS, init_lora_weights=False)
    return get_peft_model(model, config).train()


def _qwen(layers: int, device: torch.device, tiny: bool) -> nn.Module:
    _reset_peak(device)
    settings = CONFIGS[QWEN] | {"num_hidden_layers": layers} | (TINY | {"num_experts": 8} if tiny else {})
    with device:
        config = transformers.AutoConfig.for_model(QWEN, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_()  # So that tokens differ in their experts.
    model.gradient_checkpointing_enable()
    return model


def _random_tokens(model: nn.Module, count: int, tiny: bool) -> Tensor:
    return torch.randint(3, model.config.vocab_size, (1, 8 if tiny else count), device=model.device)


def _reset_peak(device: torch.device) -> int:
    """Gives what is held now."""
    if device.type != "cuda":
        return 0
    gc.collect()  # An earlier row's model.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def _measure(model: PeftModel, step: Callable[[], Tensor], rounds: int) -> Measured:
    """`step` runs forward and backward, and gives some logits."""
    logits, times = step().detach().float(), []
    norm = float(torch.stack([p.grad.float().norm() for p in model.parameters() if p.requires_grad]).norm())
    model.zero_grad()
    held = _reset_peak(model.device)
    for _ in range(1 + rounds):  # The first fills the allocator's cache again.
        dt.synchronize()
        start = time.perf_counter()
        step()
        dt.synchronize()
        times.append(time.perf_counter() - start)
        model.zero_grad()
    peak = torch.cuda.max_memory_allocated() if held else 0
    return Measured(statistics.median(times[1:]), peak - held, logits, norm)


def _compare(model: PeftModel, step: Callable[[], Tensor], rounds: int) -> Figures:
    """Rounding tips a few routers, which moves single gradients a long way, so those are compared by their norm."""
    default = _measure(model, step, rounds)
    ours = _measure(hf.optimize(model), step, rounds)
    errors = {
        "the logits are": float((ours.logits - default.logits).norm() / default.logits.norm()),
        "the gradients' norm is": abs(ours.gradient_norm / default.gradient_norm - 1),
    }
    for what, error in errors.items():
        if not error <= 0.2:
            raise AssertionError(f"{what} off by {error:.3g}")
    scale = 1e3 / model.config.num_hidden_layers
    figures: Figures = {"ms a layer": ours.seconds * scale, "transformers ms": default.seconds * scale}
    figures["speed-up"] = default.seconds / ours.seconds
    return figures | {"GPU GiB": ours.extra_bytes / GIB, "transformers GiB": default.extra_bytes / GIB}


def qwen_step(device: torch.device, tiny: bool) -> Figures:
    """With one token's logits, so that the head, which a real model has once in 48 layers, does not count."""
    model = _adapted(_qwen(6, device, tiny), 16)
    tokens = _random_tokens(model, 4096, tiny)

    def step() -> Tensor:
        logits = model(tokens, use_cache=False, logits_to_keep=1).logits
        logits.float().square().mean().backward()
        return logits

    return _compare(model, step, 1 if tiny else 7)


def granite_step(tiny: bool) -> Figures:
    model, tokens = _adapted(_granite.model(tiny), 16), _granite.tokens(8 if tiny else 256, tiny)

    def step() -> Tensor:
        output = model(tokens, labels=tokens, use_cache=False)
        output.loss.backward()
        return output.logits

    return _compare(model, step, 1 if tiny else 3)


def whole_model(device: torch.device, tiny: bool) -> Figures:
    """The peak counts from when the model is quantized. Building it in bf16 first takes 62 GB."""
    model = _adapted(hf.optimize(hf.quantize(_qwen(48, device, tiny), "int4", dense="int4")), 4)
    tokens, losses = _random_tokens(model, 1024, tiny), []
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)  # As in Trainer.
    held = _reset_peak(device)
    for _ in range(3):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    figures: Figures = {"ms a step": 1e3 * (time.perf_counter() - start)}
    if not losses[-1] < losses[0]:
        raise AssertionError(f"the losses are {losses}; expected them to fall")
    peaks = {"peak GiB": torch.cuda.max_memory_allocated(), "reserved GiB": torch.cuda.max_memory_reserved()}
    return figures | {name: count / GIB for name, count in (peaks | {"held GiB": held}).items()}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    case = functools.partial(Case, warm_up=False)
    if device.type == "cuda" or tiny:
        yield case("Qwen3-30B, 6 layers, 4096 tokens, rank 16", functools.partial(qwen_step, device, tiny), "step")
        yield case("Qwen3-30B in int4, 1024 tokens, rank 4", functools.partial(whole_model, device, tiny), "memory")
    if device.type == "cpu":
        yield case("Granite, bf16, 256 tokens, rank 16", functools.partial(granite_step, tiny), "step on the CPU")
