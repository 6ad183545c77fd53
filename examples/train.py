"""Train a small MoE language model on the bytes of a text, twice: on dt.nn.MoE, and on plain PyTorch."""

import argparse
import copy
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import dnnl_torch as dt

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 2, 64, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.moe = dt.nn.MoE(WIDTH, intermediate=128, experts=16, top_k=2)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        update, imbalance = self.moe(self.moe_norm(x), return_aux_loss=True)
        return x + update, imbalance


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        x, imbalance = self.embedding(tokens) + self.positions, 0
        for block in self.blocks:
            x, more = block(x)
            imbalance = imbalance + more
        return self.head(x), imbalance


class PlainExperts(nn.Module):
    """The same experts as a loop in plain PyTorch."""

    def __init__(self, experts):
        super().__init__()
        self.gate_up_proj, self.down_proj = experts.gate_up_proj, experts.down_proj

    def forward(self, hidden, expert_ids, expert_weights):
        result = torch.zeros_like(hidden)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            tokens, slots = torch.where(expert_ids == expert)
            gate, up = functional.linear(hidden[tokens], gate_up).chunk(2, -1)
            rows = functional.linear(functional.silu(gate) * up, down)
            result.index_add_(0, tokens, rows * expert_weights[tokens, slots, None])
        return result


def train(model, batches):
    """Yields each step's loss, and the seconds so far."""
    optimizer, seconds = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True), 0.0
    for batch in batches:
        start = time.perf_counter()
        logits, imbalance = model(batch[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        (loss + 0.01 * imbalance).backward()
        optimizer.step()
        yield loss.item(), (seconds := seconds + time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).parent / "data" / "moby_dick.txt")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; expected 1 or more")
    if not options.text.is_file() or options.text.stat().st_size <= CONTEXT:
        parser.error(f"--text is {options.text}; expected a file of more than {CONTEXT} bytes")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = torch.tensor(list(options.text.read_bytes()), device=device).unfold(0, CONTEXT + 1, 1)
    batches = windows[torch.randint(len(windows), (options.steps, BATCH))]
    ours = LanguageModel().to(device)
    plain = copy.deepcopy(ours)
    for block in plain.blocks:
        block.moe.experts = PlainExperts(block.moe.experts)

    print(" step  dnnl_torch  PyTorch")
    runs = zip(train(ours, batches), train(plain, batches), strict=True)
    for step, ((loss, seconds), (plain_loss, plain_seconds)) in enumerate(runs, 1):
        if step == 1 or step % 25 == 0 or step == options.steps:
            print(f"{step:5}  {loss:10.4f}  {plain_loss:7.4f}   after {seconds:.1f} s and {plain_seconds:.1f} s")


if __name__ == "__main__":
    main()
