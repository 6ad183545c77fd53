"""How an implementation is chosen, cached, explained and reported."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.backends.cpu.isa import usable_families
from dnnl_torch.core import cache, dispatch, faults, request
from dnnl_torch.core.dispatch import Implementation, Program
from dnnl_torch.core.errors import Reason
from dnnl_torch.ops import grouped_gemm
from tests.calls import PUBLIC, each_call, outcome
from tests.products import EMULATED, assert_exact, ends, small, true_product

REASONS = tuple(text for name, text in vars(Reason).items() if name.isupper())


@pytest.fixture
def offer(monkeypatch, own_plans):
    """Gives grouped_gemm implementations that always raise these objections, and logs each plan and run."""
    log = []

    def implementation(name, objections):
        def plan(problem):
            log.append(f"plan {name}")
            return Program(lambda *tensors: log.append(f"run {name}"), (request.Kernel("product", "inner", "8x8"),))

        return Implementation(name, lambda problem: objections, plan)

    def install(objections):
        monkeypatch.setattr(dispatch, "_warned", set())
        monkeypatch.setattr(
            grouped_gemm.GROUPED_GEMM.primitive,
            "implementations",
            [implementation(*item) for item in objections.items()],
        )
        return log

    return install


def product(m=4, k=8, n=8):
    return torch.zeros(()).expand(m, k), torch.zeros(()).expand(1, k, n), ends([m])


TWO = [f"{Reason.ISA}: no such unit", f"{Reason.STRIDES}: too far apart"]
OFFERED = {"rvv:a": TWO, "avx2:b": [f"{Reason.HEURISTIC}: slower"], "aten:c": [], "ref:d": []}


def test_the_first_without_objections_is_planned_once(offer):
    log = offer(OFFERED)
    dt.grouped_gemm(*product()), dt.grouped_gemm(*product()), torch.ops.dnnl_torch.grouped_gemm(*product())
    assert log == ["plan aten:c", *["run aten:c"] * 3]


def test_explain_lists_every_objection_and_runs_nothing(offer):
    log = offer(OFFERED)
    dt.grouped_gemm(*product()), log.clear()
    explanation = dt.explain(dt.grouped_gemm, *product())
    assert (explanation.impl, explanation.declined, log) == (
        "aten:c",
        {"rvv:a": TWO, "avx2:b": OFFERED["avx2:b"]},
        ["plan aten:c"],
    )
    assert str(explanation).splitlines()[1:] == [
        "  rvv:a   unsupported isa: no such unit",
        "          unsupported memory stride: too far apart",
        "  avx2:b  heuristic fail: slower",
        "  aten:c  chosen",
        "          product: inner 8x8",
    ]


@each_call()
def test_explain_takes_any_call_and_gives_onednn_s_reasons(device, call):
    explanation = dt.explain(call.function, *call.inputs(dtype=torch.float64, device=device, train=True))
    assert explanation.impl.partition(":")[0] in request.FAMILIES and explanation.impl not in explanation.declined
    assert all(reason.startswith(REASONS) for reasons in explanation.declined.values() for reason in reasons)


@each_call(among=PUBLIC)
def test_ordinary_calls_get_a_tuned_kernel(device, call):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        family = dt.explain(call.function, *call.inputs(dtype=dtype, device=device)).impl.partition(":")[0]
        assert family in (("triton",) if device.type == "cuda" else ("aten", *usable_families()))


def test_explain_writes_nothing_and_refuses_what_the_call_would():
    out = torch.full((4, 8), 7.0)
    dt.explain(dt.grouped_gemm, *product(), out=out)
    assert (out == 7).all() and out._version == 0
    with pytest.raises(dt.InvalidArguments, match="bias has shape"):
        dt.explain(dt.grouped_gemm, *product(), torch.ones(3))
    for function in (torch.relu, "eltwise"):
        with pytest.raises(dt.InvalidArguments, match="expected one of dnnl_torch's primitives"):
            dt.explain(function, out)


def test_using_nests_and_outlasts_no_error(offer):
    offer(OFFERED)
    chosen = []
    with dt.using(" REF "):
        with pytest.raises(dt.Unimplemented, match=r"no such unit\n.*too far apart\n.*using\('rvv'\)"), dt.using("rvv"):
            dt.grouped_gemm(*product())
        with dt.using("avx"):  # Being slower is no objection once the faster one is ruled out.
            chosen.append(dt.explain(dt.grouped_gemm, *product()).impl)
        chosen.append(dt.explain(dt.grouped_gemm, *product()).impl)
    assert [*chosen, dt.explain(dt.grouped_gemm, *product()).impl] == ["avx2:b", "ref:d", "aten:c"]


def test_using_holds_for_warm_calls_and_for_their_backward(offer):
    log, (src, *others) = offer(OFFERED), product()
    dt.grouped_gemm(src.requires_grad_(), *others)
    with dt.using("ref"):
        result = dt.grouped_gemm(src, *others)
    result.sum().backward()
    assert [entry for entry in log if entry.startswith("run")] == ["run aten:c", "run ref:d", "run ref:d"]


@pytest.mark.parametrize("prefix", ["cublas", "reference", None, 3])
def test_using_lists_the_families(prefix):
    with pytest.raises(dt.InvalidArguments, match="the families are aten, avx2, avx512, portable, ref, rvv, triton"):
        dt.using(prefix)


def test_a_large_call_on_the_reference_warns_once(offer):
    offer({"rvv:a": TWO, "ref:d": []})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dt.grouped_gemm(*product())
        with dt.using("ref"):
            dt.grouped_gemm(*product(k=2**22))
        assert not caught
        dt.grouped_gemm(*product(k=2**22)), dt.grouped_gemm(*product(k=2**23))
    assert len(caught) == 1 and "slow reference" in str(caught[0].message) and TWO[1] in str(caught[0].message)
    assert caught[0].filename == __file__


def test_the_cache_is_bounded(offer, monkeypatch):
    log = offer(OFFERED)
    monkeypatch.setattr(cache, "CAPACITY", 8)
    for m in (*range(1, 20), 19, 1):
        dt.grouped_gemm(*product(m))
    assert len(dispatch._plans) == 8 and log.count("plan aten:c") == 20


@pytest.mark.skipif(EMULATED, reason="it is all Python, and the same on every machine")
@pytest.mark.parametrize("counts", [400, pytest.param(4096, marks=[pytest.mark.slow, pytest.mark.exhaustive])])
def test_a_server_s_token_counts_are_planned_once(offer, counts):
    assert cache.CAPACITY >= 4 * 4096
    log = offer(OFFERED)
    for _ in range(2):
        for m in range(1, counts + 1):
            for n in (8, 16, 24):
                dt.grouped_gemm(*product(m, n=n))
    assert log.count("plan aten:c") == 3 * counts


def test_calls_that_differ_in_little_share_no_plan(device):
    sizes, memory = [3, 5], small(130, device=device)
    weights, offsets, bias = small(2, 8, 8, device=device), ends(sizes, device), small(2, 8, device=device)
    square = memory[:64].view(8, 8)
    for _ in range(2):
        for src in (square, square.mT, memory[1:65].view(8, 8), memory[:128].view(8, 16)[:, ::2], square.half()):
            assert_exact(dt.grouped_gemm(src, weights.to(src.dtype), offsets), true_product(src, weights, sizes))
        assert_exact(dt.grouped_gemm(square, weights, offsets, bias), true_product(square, weights, sizes, bias))
        scaled = true_product(square, weights * bias[:, None], sizes)
        assert_exact(dt.grouped_gemm(square, weights, offsets, weight_scales=bias), scaled)
        for zero in (0.0, -0.0):
            result = dt.grouped_gemm(square, weights, offsets, post_ops=[post.binary("div", zero)])
            assert_exact(result, true_product(square, weights, sizes) / zero)


@each_call(among=PUBLIC)
def test_a_warm_call_notices_who_needs_a_gradient(call):
    inputs = call.inputs(train=True)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    _, *expected = outcome(call.function, inputs)
    for leaf, gradient in zip(leaves, expected, strict=True):
        alone = [tensor if tensor is leaf else tensor.detach() for tensor in inputs]
        torch.testing.assert_close(outcome(call.function, alone)[1], gradient)
    with torch.no_grad():
        assert not call.function(*inputs).requires_grad


def test_what_a_gpu_found_is_raised_once_by_the_next_call():
    dt.grouped_gemm(*product())
    for call in (lambda: dt.grouped_gemm(*product()), dt.synchronize):
        faults.mailbox()[0] = faults.BAD_OFFSET << 62 | 5 << 32 | -3 % 2**32
        with pytest.raises(dt.InvalidArguments, match=r"offsets\[5\] is -3;.*in an earlier call"):
            call()
        call()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tf32_follows_pytorch_s_switch():
    src, weights = torch.full((256, 256), 1 + 2**-14, device="cuda"), torch.eye(256, device="cuda")[None]
    values = []
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        values.append(dt.grouped_gemm(src, weights, ends([256], "cuda"))[0, 0].item())
    assert values == [1 + 2**-14, 1, 1 + 2**-14]


SCRIPT = """
import sys, torch, dnnl_torch as dt
assert not {"triton", "transformers", "torch._dynamo"} & sys.modules.keys()
x, w, offsets = torch.ones(4, 8), torch.ones(2, 6, 8).mT, torch.tensor([1, 4])
with dt.using("ref"):
    for _ in range(2):
        dt.grouped_gemm(x, w, offsets, weight_scales=torch.ones(2, 6), post_ops=[dt.post.eltwise("relu", 0.5)])
    dt.eltwise(x, "tanh")
try:
    dt.grouped_gemm(x, w.mT, offsets)
except dt.InvalidArguments:
    pass
from torch.utils import flop_counter
assert torch.ops.dnnl_torch.moe in flop_counter.flop_registry
assert not [hook for hook in sys.meta_path if type(hook).__module__.startswith("dnnl_torch")]
"""
LINE = (
    "cpu,grouped_gemm,ref:any,undef,src:f32::blocked:ab::f0 wei:f32::blocked:acb::f0 dst:f32::blocked:ab::f0,"
    "attr-scales:wei:5:f32 attr-post-ops:eltwise_relu:0.5,,4x8:2x8x6"
)


@pytest.mark.skipif(EMULATED, reason="starts Python again")
def test_verbose_lines_have_onednn_s_format():
    environment = os.environ | {"DNNL_TORCH_VERBOSE": " All, filter=gemm,loud\r\n"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "DNNL_TORCH_VERBOSE has 'loud'; expected a comma list of" in done.stderr
    header, *lines = done.stdout.splitlines()
    assert header.startswith("onednn_verbose,v1,info,") and "eltwise," not in done.stdout
    *declined, miss, first, hit, second, check = (line.removeprefix("onednn_verbose,v1,primitive,") for line in lines)
    assert declined and all(line.startswith("create:dispatch,grouped_gemm,cpu,") for line in declined)
    for line, kind in ((miss, "create:cache_miss"), (first, "exec"), (hit, "create:cache_hit"), (second, "exec")):
        fields, _, milliseconds = line.rpartition(",")
        assert fields == f"{kind},{LINE}" and float(milliseconds) >= 0
    assert check.startswith("create:check,grouped_gemm,weights has shape [2, 6, 8]")


@pytest.mark.parametrize(
    ("setting", "topics"),
    [
        ("", ""),
        ("0", ""),
        ("1", "profile_exec"),
        ("Profile_Exec", "profile_exec"),
        ("dispatch,check", "check dispatch"),
    ],
)
def test_verbose_takes_onednn_s_values(setting, topics):
    assert sorted(dispatch.verbose._read(setting)[0]) == topics.split()
