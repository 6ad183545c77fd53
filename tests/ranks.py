"""Runs a function on several processes on loopback."""

import copy
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dnnl_torch as dt

if not dist.is_available():
    pytest.skip("this build of PyTorch lacks torch.distributed", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

G, H, K = 4, 32, 2
TIMEOUT = timedelta(seconds=120)
PRELOADED = ["pytest", "torch.distributed.fsdp", "torch.distributed.checkpoint", "torch._dynamo", "dnnl_torch"]


def rank_main(function, rank, ranks, device, folder, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo" if device == "cpu" else "nccl", None, TIMEOUT, ranks, rank, store)
    try:
        function(init_device_mesh(device, (ranks,)), *arguments)
        dist.barrier()
    except BaseException:
        (folder / f"rank {rank}.log").write_text(traceback.format_exc())
    os._exit(0)


def logs_of(function, ranks, *arguments, device="cpu"):
    """Each rank's traceback, or "" if it had none."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
        context.set_forkserver_preload(PRELOADED)
        jobs = [(function, rank, ranks, device, folder, arguments) for rank in range(ranks)]
        processes = [context.Process(target=rank_main, args=job) for job in jobs]
        deadline = time.monotonic() + 2 * TIMEOUT.total_seconds()
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        assert [process.exitcode for process in processes] == [0] * ranks
        return [log.read_text() if (log := folder / f"rank {rank}.log").exists() else "" for rank in range(ranks)]


def run(*arguments, **options):
    assert not any(logs := logs_of(*arguments, **options)), "\n".join(logs)


def whole_and_sharded(mesh, experts=G, **options):
    whole = dt.nn.MoE(H, 32, experts, K, device=mesh.device_type, **options)
    return whole, parallelize_module(copy.deepcopy(whole), mesh, dt.distributed.ExpertParallel())


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
