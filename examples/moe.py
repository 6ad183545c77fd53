"""One expert layer of a real model's shape, on the best device present, checked and timed against PyTorch."""

import argparse
import statistics
import time

import torch
from torch.nn import functional

import dnnl_torch as dt

SHAPES = {  # experts, top k, hidden, intermediate
    "granite": (32, 8, 1024, 512),
    "olmoe": (64, 8, 2048, 1024),
    "qwen3-30b": (128, 8, 2048, 768),
    "mixtral": (8, 2, 4096, 14336),
}


def grouped_mm(rows, weights, offsets):
    if hasattr(functional, "grouped_mm"):  # From torch 2.10.
        return functional.grouped_mm(rows, weights, offs=offsets)
    return torch.cat([part @ w for part, w in zip(rows.tensor_split(offsets[:-1].tolist()), weights, strict=True)])


def pytorch_moe(hidden, gate_up, down, expert_ids, expert_weights):
    """The usual way: sort the rows by expert, multiply twice, and put them back."""
    ids, slots = expert_ids.flatten().sort()
    offsets = torch.searchsorted(ids, torch.arange(len(down), device=ids.device), right=True, out_int32=True)
    gate, up = grouped_mm(hidden[slots // expert_ids.shape[1]], gate_up, offsets).chunk(2, -1)
    rows = grouped_mm(functional.silu(gate) * up, down, offsets)
    return (rows[slots.argsort()].unflatten(0, expert_ids.shape) * expert_weights[..., None]).sum(1)


def milliseconds(function, *operands):
    times = []
    for _ in range(7):
        dt.synchronize()
        start = time.perf_counter()
        function(*operands)
        dt.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=str.lower, choices=SHAPES, default="qwen3-30b" if gpu else "granite")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 4096 if gpu else 128])
    options = parser.parse_args()
    if min(options.tokens) < 1:
        parser.error(f"--tokens has {min(options.tokens)}; expected 1 or more")

    experts, top_k, width, intermediate = SHAPES[options.shape]
    like = {"device": "cuda" if gpu else "cpu", "dtype": torch.bfloat16}
    # Checkpoints store [experts, out, in], and .mT shows that as [experts, in, out] with no copy.
    gate_up = torch.empty(experts, 2 * intermediate, width, **like).normal_(std=width**-0.5).mT
    down = torch.empty(experts, width, intermediate, **like).normal_(std=intermediate**-0.5).mT
    print(f"{options.shape} in bfloat16 on {like['device']}: {experts} experts, {top_k} for each token")

    for tokens in options.tokens:
        expert_weights, expert_ids = torch.randn(tokens, experts, **like).softmax(-1).topk(top_k)
        operands = torch.randn(tokens, width, **like), gate_up, down, expert_ids, expert_weights
        result, expected = dt.moe(*operands), pytorch_moe(*operands)
        torch.testing.assert_close(result, expected, rtol=0, atol=0.03 * expected.abs().max().item())
        ours, theirs = milliseconds(dt.moe, *operands), milliseconds(pytorch_moe, *operands)
        print(
            f"{tokens:5} tokens on {dt.explain(dt.moe, *operands).impl}: matches PyTorch, "
            f"{ours:.3f} ms against {theirs:.3f} ms, {theirs / ours:.1f} times as fast"
        )


if __name__ == "__main__":
    main()
