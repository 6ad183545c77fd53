"""No argument crashes the process, and size, repetition and a lack of memory leave the library usable."""

import gc
import inspect
import math
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.core import cache, dispatch
from tests.calls import CALLS, PUBLIC, Recorder, outcome
from tests.products import EMULATED, F16, assert_exact, assert_near, ends, layer, small, true_layer, true_product

pytestmark = pytest.mark.filterwarnings("ignore:dnnl_torch runs")


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


NOT_TENSORS = [
    *(
        None,
        True,
        -1,
        0,
        2**31,
        2**70,
        10**400,
        math.nan,
        -math.inf,
        1j,
        object(),
        b"ab",
        torch.complex64,
        torch.uint16,
    ),
    *(
        "",
        "\0",
        "é" * 5000,
        "a1b",
        "mul+" * 31 + "sum",
        '{"version": 1, "shape": [3, 32, 16], "type": "u4", "tag": "acb"}',
    ),
    *([], [0, 0], (-1, 2**40), [2**62] * 2, [math.nan] * 6, [True] * 6, [None], {}, [post.sum(torch.ones(()))]),
]


def strange_tensors(like):
    """Some are wrong for any argument. The others are `like`, with one thing changed."""
    yield from (torch.tensor(1), torch.empty(0), torch.ones([1] * 20), torch.ones(2, 2).to_sparse(), [torch.ones(3)])
    yield dt.quantize(torch.ones(3, 32, 16), "mxfp4")
    if type(like) is not torch.Tensor or not like.ndim:
        return
    like = like.detach()
    yield from (like.to(dtype) for dtype in (torch.bool, torch.uint8, torch.int64, torch.float8_e5m2, torch.float64))
    yield from (like.to("meta"), like[1:], like[..., 1:], like[:0], like[None], like[:1].expand_as(like))
    yield from (freed(like.clone()), freed(torch.stack((like, like))[1]), torch._neg_view(like))
    yield torch._efficientzerotensor(like.shape, dtype=like.dtype)
    yield like[:1].expand(2**44, *like.shape[1:])
    limits = torch.finfo(like.dtype) if like.is_floating_point() else torch.iinfo(like.dtype)
    yield from (torch.full_like(like, limits.min), torch.full_like(like, limits.max))


def survive(function, arguments, allowed):
    """Replace each argument in turn. What comes back must be readable, and the valid call must still work."""
    expected, unexpected = function(**arguments), []
    for name, valid in arguments.items():
        in_lists = (
            ([each, *valid[1:]] for each in strange_tensors(valid[0])) if isinstance(valid, list) and valid else ()
        )
        for index, value in enumerate((*NOT_TENSORS, *strange_tensors(valid), *in_lists)):
            try:
                result = function(**arguments | {name: value})
                if type(result) is torch.Tensor and result is not value:
                    result.clone()
            except allowed:
                pass
            except Exception as error:
                if "can't allocate memory" not in str(error):
                    unexpected.append(f"{name}, value {index}: {error!r:.150}")
    assert not unexpected, "\n".join(unexpected)
    torch.testing.assert_close(function(**arguments), expected)


def by_name(function, *leading, **options):
    bound = inspect.signature(function).bind(*leading, **options)
    bound.apply_defaults()
    return dict(bound.arguments)


@pytest.mark.skipif(EMULATED, reason="the checks are in Python, and the same on every machine")
@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.parametrize("with_out", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["new", "out"])
def test_public_functions_refuse_in_our_own_words(name, with_out):
    function, x = getattr(dt, name), torch.randn(7, 32)
    with_attributes = {"eltwise": (x, "elu"), "binary": (x, x[0], "mul"), "reorder": (x, "ba"), "route": (x, 2)}
    leading = with_attributes.get(name) or PUBLIC[name].inputs()
    arguments = by_name(function, *leading)
    if with_out and "out" in arguments:
        arguments["out"] = function(*leading)
    survive(function, arguments, (dt.InvalidArguments, dt.Unimplemented))


@pytest.mark.skipif(EMULATED, reason="the checks are in Python, and the same on every machine")
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "moe packed")) for n in CALLS])
def test_operators_survive_anything(name):
    inputs = CALLS[name].inputs(train=True)
    with Recorder() as recorder:
        outcome(CALLS[name].function, inputs)
        with torch.no_grad():
            CALLS[name].function(*inputs)
    for op, args in recorder.calls.items():
        defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
        with torch.no_grad():
            survive(op, defaults | dict(zip(defaults, args, strict=False)), Exception)


MAKERS = {
    "quantize": (dt.quantize, {"weights": torch.ones(3, 32, 16), "scheme": "int4"}),
    "from_buffer": (
        dt.Packed.from_buffer,
        by_name(dt.Packed.from_buffer, torch.ones(8, dtype=torch.uint8), (4, 4), "u4", "ab", scales=torch.ones(4, 1)),
    ),
}


@pytest.mark.skipif(EMULATED, reason="the checks are in Python, and the same on every machine")
@pytest.mark.parametrize("name", MAKERS)
def test_the_makers_of_a_packed_refuse_in_our_own_words(name):
    make, arguments = MAKERS[name]
    survive(lambda **given: dt.reorder(make(**given), out_dtype="f32"), arguments, dt.InvalidArguments)


def test_4096_experts(target):
    if target.interpreted or EMULATED:
        pytest.skip("too many programs for an interpreter")
    sizes = torch.randint(40, (4096,)).eq(0).mul(3).tolist()
    sizes[-1] = 2
    src, weights = (small(*shape, dtype=F16, device=target.device) for shape in ((sum(sizes), 16), (4096, 16, 16)))
    offsets = ends(sizes, target.device)
    assert_exact(dt.grouped_gemm(src, weights, offsets), true_product(src, weights, sizes))
    assert_exact(dt.grouped_gemm(src.mT, src, offsets), true_product(src.mT, src, sizes))
    for tokens in (1, 40):
        tensors = layer(tokens, 8, 4096, 16, 16, dtype=F16, device=target.device)
        tensors["expert_ids"][0, 0] = 4095
        used, ids = tensors["expert_ids"].unique(return_inverse=True)
        down = tensors["down"][used].cpu().double().requires_grad_()
        expected = true_layer(tensors | {"gate_up": tensors["gate_up"][used], "down": down, "expert_ids": ids})
        assert_near(dt.moe(**tensors), expected)
        tensors["down"].requires_grad_()
        dt.moe(**tensors).sum().backward(), expected.sum().backward()
        assert_near(tensors["down"].grad[used], down.grad)
        assert tensors["down"].grad.flatten(1).any(1).sum() == len(used)


def peak_bytes(device, call):
    """The call's result, and how far it raised the memory in use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(), torch.cuda.max_memory_allocated() - before
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak.
    return call(), 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) - before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or EMULATED, reason="reads /proc, and takes hours on an emulator")
def test_ten_times_the_tokens_take_memory_in_proportion(device):
    """The benchmark's sweep shows the same of time."""
    usual = PUBLIC["moe"].inputs(16384, torch.bfloat16, device, train=True, k=256, n=256)
    expected = outcome(PUBLIC["moe"].function, usual)[0]
    x, gate_up, down, ids, shares = usual
    x, ids, shares = (each.detach().repeat(10, 1).requires_grad_(each.requires_grad) for each in (x, ids, shares))

    def step():
        result = dt.moe(x, gate_up, down, ids, shares)
        result.backward(result.detach())
        return result.detach()

    result, peak = peak_bytes(device, step)
    assert_near(result, expected.detach().double().cpu().repeat(10, 1))
    assert x.nbytes < peak < 6 * ids.shape[1] * x.nbytes  # A few buffers with a row for each of a token's experts.


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or EMULATED, reason="reads /proc, and takes hours on an emulator")
@pytest.mark.exhaustive
def test_memory_is_flat_over_100_000_calls_of_changing_shapes(monkeypatch):
    """Each call has another shape than the last, and the cache turns over some twenty times."""
    monkeypatch.setattr(cache, "CAPACITY", 1024)
    x, w, down, ids, shares = PUBLIC["moe"].inputs(60, k=60, n=16)
    offsets, sizes = ends([1, 0, 1]), []
    for step in range(20_000):
        rows, k = 2 + step % 59, 1 + step // 400
        src, weights = x[:rows, :k], w[:, :k]
        dt.reorder(dt.binary(dt.eltwise(src, "tanh"), src, "mul"), "ba")
        dt.grouped_gemm(src, weights, offsets)
        dt.moe(src.requires_grad_(step % 7 == 0), weights, down[..., :k], ids[:rows], shares[:rows])
        if step in (4_000, 19_999):
            sizes.append(resident_bytes())
    assert len(dispatch._plans) <= cache.CAPACITY
    assert sizes[1] - sizes[0] < 4 << 20


@pytest.mark.parametrize("name", PUBLIC)
def test_no_call_keeps_a_tensor_alive(device, name):
    outcome(PUBLIC[name].function, PUBLIC[name].inputs(9, device=device, train=True))  # Compiling leaves cycles.
    inputs = PUBLIC[name].inputs(9, device=device, train=True)
    gc.disable()
    try:
        with torch.autograd.set_multithreading_enabled(False):  # A GPU's own thread lets go in its own time.
            results = [tensor for _ in range(2) for tensor in outcome(PUBLIC[name].function, inputs)]
        references = [weakref.ref(tensor) for tensor in (*inputs, *results)]
        del inputs, results
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_failed_allocation_leaves_the_library_usable(device, name):
    call, one = PUBLIC[name], torch.ones((), device=device)
    inputs = call.inputs(device=device, train=True)
    expected, big = outcome(call.function, inputs), 2**24
    too_large = {
        "grouped_gemm": lambda: (one.expand(big, 1), one.expand(1, 1, big), ends([1], device), None),
        "matmul": lambda: (one.expand(big, 1), one.expand(1, big), None),
        "moe": lambda: (
            one.expand(big, big),
            one.expand(1, big, 2),
            one.expand(1, 1, big),
            one.long().expand(big, 1),
            one.expand(big, 1),
        ),
    }.get(name, lambda: (one.expand(big, big), one.expand(big))[: len(inputs)])()
    for _ in range(2):
        with pytest.raises((RuntimeError, MemoryError), match=r"(?i)alloc|memory"):
            call.function(*too_large)
    torch.testing.assert_close(outcome(call.function, inputs), expected)


SHORT_OF_MEMORY = """
import os, resource, torch, dnnl_torch as dt
from tests.products import layer

def step(tensors):
    tensors["down"].requires_grad_()
    with torch.no_grad():
        inferred = dt.moe(**tensors)
    return inferred, *torch.autograd.grad(dt.moe(**tensors).sum(), tensors["down"])

step(layer(512, 2, 2, 64, 64))  # It starts the threads.
tensors, limits, failures = layer(2048, 2, 2, 256, 512), resource.getrlimit(resource.RLIMIT_AS), 0
for spare in range(1, 1000, 2):
    used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), limits[1]))
    try:
        results = step(tensors)
        break
    except (RuntimeError, MemoryError):
        failures += 1
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
torch.testing.assert_close(results, step(tensors), rtol=0, atol=0)
assert failures
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or EMULATED, reason="limits the address space")
def test_memory_may_run_out_at_any_point_of_a_layer():
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}  # A thread's own arena would be reserved beforehand.
    subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY], cwd=Path(__file__).parents[1], env=environment, check=True)
