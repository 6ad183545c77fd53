"""Train one MoE layer with its experts spread over processes, and compare with one process doing it all.

torchrun --nproc-per-node 2 examples/expert_parallel.py
"""

import copy
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn import functional

import dnnl_torch as dt


def main():
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(__doc__)
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(minutes=2))
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    whole = dt.nn.MoE(hidden=128, intermediate=64, experts=4 * ranks, top_k=2, device=device)
    sharded = parallelize_module(
        copy.deepcopy(whole), init_device_mesh(device, (ranks,)), dt.distributed.ExpertParallel()
    )
    inputs = torch.randn(ranks, 256, 128, device=device)  # Each rank trains on its own slice.
    targets = inputs.roll(1, -1)
    optimizers = [torch.optim.Adam(layer.parameters(), lr=1e-2, foreach=False) for layer in (whole, sharded)]

    for step in range(1, 21):
        # An expert's gradient is the sum over every rank's loss, so each rank brings its share of the mean.
        loss = functional.mse_loss(sharded(inputs[rank]), targets[rank]) / ranks
        loss.backward()
        dist.all_reduce(sharded.gate.weight.grad)  # Every rank has a copy of the router.
        dist.all_reduce(loss.detach())

        expected = functional.mse_loss(whole(inputs), targets)
        expected.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0 and (step == 1 or step % 5 == 0):
            print(f"step {step:2}: loss {loss.item():.5f} on {ranks} ranks, {expected.item():.5f} on one")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
