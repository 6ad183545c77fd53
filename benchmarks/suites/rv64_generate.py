"""Instructions in a layer of Granite's decode step on an emulated riscv64 machine, inside our kernels and outside."""

from __future__ import annotations

import functools
import inspect
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from .. import riscv
from ..case import Case, Figures, Goal

DEVICES = ("cpu",)
OUTSIDE = "% outside our kernels"
GOALS = [Goal("a layer of Granite in w4a8, % outside our kernels", "", OUTSIDE, 35, 10, at_most=True)]
DEPTHS = (1, 3)  # Their difference leaves out what a step costs once: the embedding, the head and the call itself.
CACHED = 8
GRANITE = {
    "vocab_size": 128,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "residual_multiplier": 0.22,
}


def _models() -> Iterator[nn.Module]:
    """One of each depth. All layers share their weights, as quantizing them is slow under emulation."""
    sys.path.append(str(Path(sys.executable).parents[2] / "opt" / "transformers"))
    import transformers

    from dnnl_torch import hf

    def blank(depth: int) -> nn.Module:
        with transformers.initialization.no_init_weights():
            config = transformers.GraniteMoeConfig(**GRANITE, num_hidden_layers=depth)
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    source, pool = blank(1), (0.02 * torch.randn(1024, 128)).bfloat16()
    for weight in (each for each in source.parameters() if each.ndim > 1):
        rows = torch.randint(len(pool), (weight.numel() // pool.shape[1],))
        weight.data = pool.index_select(0, rows).view(weight.shape)
    hf.quantize(source, "w4a8", dense="w4a8")
    for depth in DEPTHS:
        model = blank(depth)
        for name, _ in list(model.named_parameters()):
            path, _, attribute = name.rpartition(".")
            first = ".".join("0" if part.isdigit() else part for part in name.split("."))
            setattr(model.get_submodule(path), attribute, source.get_parameter(first))
        yield hf.optimize(model)


def _kernel_calls(model: nn.Module) -> Callable[[], object]:
    """What runs the C++ kernels of the last step again, on the same tensors, and nothing else."""
    from dnnl_torch.hf.decode.decoder import decoder_of

    decoder = decoder_of(model)
    assert decoder and decoder.state
    entries = inspect.getclosurevars(decoder.state.slots.all[0].graph.replay).nonlocals["tape"]
    launches = [entry for entry in entries if isinstance(entry, functools.partial)]
    return lambda: [launch() for launch in launches]


def step_calls() -> riscv.Calls:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    calls: riscv.Calls = {}
    for depth, model in zip(DEPTHS, _models(), strict=True):
        tokens = torch.randint(GRANITE["vocab_size"], (1, CACHED + 1))
        expected = model(tokens).logits[:, -1:].float()
        step = functools.partial(model, tokens[:, -1:], past_key_values=model(tokens[:, :-1]).past_key_values)
        if not (error := float((step().logits - expected).norm() / expected.norm())) <= 0.2:
            raise AssertionError(f"the logits are off by {error:.3g}")
        calls |= {f"step {depth}": step, f"kernels {depth}": _kernel_calls(model)}
    return calls


def layer() -> Figures:
    subprocess.run(riscv.CHECKOUT / "tools/rv64-transformers.sh", check=True)
    counts, (few, many) = riscv.counts(step_calls), DEPTHS
    step, kernels = (
        (counts[f"{part} {many}"].instructions - counts[f"{part} {few}"].instructions) / (many - few)
        for part in ("step", "kernels")
    )
    return {"instructions": step, "in our kernels": kernels, OUTSIDE: 100 * (1 - kernels / step)}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    yield Case("a layer, w4a8 experts and dense layers", layer, "Granite, one token", warm_up=False)
