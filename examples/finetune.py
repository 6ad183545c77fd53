"""Fine-tune low-rank adapters on a model's frozen 4-bit experts, with the public operators."""

import argparse
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.hf.gates import recognise

RANK, CONTEXT = 8, 128


class AdaptedLinear(nn.Module):
    """x @ (W + A @ B) for each expert, where W is 4-bit and is never dequantized as a whole."""

    def __init__(self, weight):
        super().__init__()
        experts, out_features, in_features = weight.shape
        self.register_buffer("frozen", dt.quantize(weight.detach().mT, "int4"))
        self.a = dt.nn.GroupedLinear(experts, in_features, RANK, bias=False, device=weight.device)
        self.b = dt.nn.GroupedLinear(experts, RANK, out_features, bias=False, device=weight.device)
        nn.init.zeros_(self.b.weight)

    def forward(self, rows, offsets):
        with torch.autocast(rows.device.type, rows.dtype):  # The adapters are kept in float32.
            update = self.b(self.a(rows, offsets), offsets)
        return dt.grouped_gemm(rows, self.frozen, offsets, post_ops=[post.sum(update)])


class AdaptedExperts(nn.Module):
    """Stands in for the SwiGLU experts of a transformers model."""

    def __init__(self, experts):
        super().__init__()
        self.count = experts.num_experts
        self.gate_up, self.down = AdaptedLinear(experts.gate_up_proj), AdaptedLinear(experts.down_proj)

    def forward(self, hidden, expert_ids, expert_weights):
        ids, slots = expert_ids.flatten().sort(stable=True)
        offsets = torch.searchsorted(ids, torch.arange(self.count, device=ids.device), right=True)
        gate, up = self.gate_up(hidden[slots // expert_ids.shape[1]], offsets).chunk(2, -1)
        rows = self.down(dt.eltwise(gate, "silu", post_ops=[post.binary("mul", up)]), offsets)
        return (rows[slots.argsort()].unflatten(0, expert_ids.shape) * expert_weights[..., None]).sum(1).to(rows.dtype)


def is_plain_swiglu(experts):
    has_extras = experts.has_bias or getattr(experts, "has_post_expert_norm", False)
    plain = experts.is_concatenated and not experts.is_transposed and not has_extras
    return plain and recognise(experts, experts.down_proj.shape[-1]) == dt.Activation("swish", 1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent / "data" / "moby_dick.txt")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; expected 1 or more")
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"--text is {options.text}; expected a file in UTF-8 ({error})")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model).encode(text))
    if len(tokens) < 3 * CONTEXT:
        parser.error(f"--text has {len(tokens)} tokens; expected at least {3 * CONTEXT}")
    passages = tokens.to(device).unfold(0, CONTEXT, CONTEXT)
    held_out, passages = passages[-2:], passages[:-2]

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device).requires_grad_(False)
    blocks = [module for module in model.modules() if hasattr(getattr(module, "experts", None), "has_gate")]
    if not blocks or not all(is_plain_swiglu(block.experts) for block in blocks):
        parser.error(f"--model is {options.model}; expected one with SwiGLU experts and no bias")
    for block in blocks:
        block.experts = AdaptedExperts(block.experts)
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-3, fused=True)
    print(f"training {sum(map(torch.numel, adapters)) / 1e6:.1f} million parameters on {device}")

    @torch.no_grad()
    def held_out_loss():
        return model(held_out, labels=held_out).loss.item()

    before = held_out_loss()
    for step in range(1, options.steps + 1):
        batch = passages[torch.randint(len(passages), (1,))]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step:3}: loss {loss.item():.3f}", flush=True)
    print(f"loss on held-out text: {before:.3f} before, {held_out_loss():.3f} after")


if __name__ == "__main__":
    main()
