"""The operators on several threads, streams and devices, and in a forked process."""

import concurrent.futures
import threading

import pytest
import torch
from torch.testing import assert_close

import dnnl_torch as dt
from tests.calls import PUBLIC, each_call, outcome
from tests.products import EMULATED

LARGE = {"rows": 40} if EMULATED else {"rows": 700, "k": 128, "n": 128}
"""Enough work for the C++ kernels to use their threads."""


def test_threads_share_plans_and_nothing_else(device):
    jobs = [(call, rows) for rows in (5, 6, LARGE["rows"]) for call in PUBLIC.values()]
    barrier = threading.Barrier(4)

    def work(seed):
        barrier.wait()
        return [outcome(call.function, call.inputs(rows + seed % 2, device=device, train=True)) for call, rows in jobs]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    barrier = threading.Barrier(1)
    assert_close(results, [work(0), work(1)] * 2, rtol=0, atol=0)


def test_using_stays_on_its_thread():
    x = torch.ones(4)
    with dt.using("ref:none"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(dt.eltwise, x, "relu").result(), x)


class Outcomes(torch.utils.data.Dataset):
    def __len__(self):
        return len(PUBLIC)

    def __getitem__(self, index):
        call = list(PUBLIC.values())[index]
        return call.function(*call.inputs(**LARGE)).numpy()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_worker_after_the_parent_used_its_threads():
    expected = [Outcomes()[index] for index in range(len(PUBLIC))]
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120, "collate_fn": lambda item: item}
    assert_close(list(torch.utils.data.DataLoader(Outcomes(), batch_size=None, **options)), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_call()
def test_a_side_stream(call):
    """The inputs are NaN until the side stream has slept, so a kernel on any other stream would read that."""
    inputs = call.inputs(dtype=torch.bfloat16, device="cuda", train=True)
    expected, x = outcome(call.function, inputs), inputs[0].detach()
    values = x.clone()
    x.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.copy_(values)
        results = outcome(call.function, inputs)
    torch.cuda.synchronize()
    assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_call(among=["grouped_gemm", "moe"])
def test_two_streams_run_one_plan_at_once(call):
    first = call.inputs(dtype=torch.bfloat16, device="cuda", train=True)
    second = [
        (-tensor if tensor.is_floating_point() else tensor).detach().requires_grad_(tensor.requires_grad)
        for tensor in first
    ]
    expected, results = [outcome(call.function, inputs) for inputs in (first, second)], []
    torch.cuda.synchronize()
    for inputs in (first, second):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            results.append([outcome(call.function, inputs) for _ in range(8)])
    torch.cuda.synchronize()
    assert_close(results, [[each] * 8 for each in expected], rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_call()
def test_a_device_that_is_not_the_current_one(call):
    expected = outcome(call.function, call.inputs(device="cuda:0", train=True))
    results = outcome(call.function, call.inputs(device="cuda:1", train=True))
    assert torch.cuda.current_device() == 0 and {result.device.index for result in results} == {1}
    assert_close(results, expected, check_device=False)
