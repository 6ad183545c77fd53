"""The override: what it takes over, that PyTorch's meaning holds, and that it leaves no trace."""

import math
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import dnnl_torch as dt
from dnnl_torch.overrides import gains, originals
from tests.elementwise import BF16, F16, F32, FLOATS, halves
from tests.products import EMULATED, ends, name_of, small
from tests.targets import BEST
from tests.test_chains import shapes, views

pytestmark = pytest.mark.sampled(5)

needs_grouped_mm = pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="PyTorch's grouped_mm came in 2.10")


@pytest.fixture
def kernels(target):
    """A target that serves every call that it can."""
    if target.family == "ref" or target.interpreted:
        pytest.skip("the override serves calls only on native kernels")
    return target


@pytest.fixture
def cpu_kernels():
    with dt.using(dt.explain(dt.eltwise, torch.ones(1), "relu").impl.partition(":")[0]):
        yield


def both_ways(function):
    """Under the override it gives PyTorch's very result. Returns the override."""
    expected = function()
    with dt.override() as override:
        actual = function()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    return override


def registrations():
    return [torch._C._dispatch_dump(f"aten::{name}") for name in ("mm", "add.Tensor", "silu")]


def test_it_nests_and_leaves_no_trace(cpu_kernels):
    before, x = registrations(), torch.ones(4, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outer = dt.override()
    with dt.override() as inner:
        x + x
    x + x
    third = dt.override()
    outer.remove()
    outer.remove()
    x + x
    x.long() + x.long()
    third.remove()
    x + x
    assert [each.served["add.Tensor"] for each in (outer, inner, third)] == [2, 1, 1]
    assert [each.passed["add.Tensor"] for each in (outer, inner, third)] == [0, 0, 1]
    assert "add.Tensor 1 served 1 passed on" in " ".join(repr(third).split())
    assert registrations() == before


def test_an_exception_turns_it_off(cpu_kernels):
    before = registrations()
    with pytest.raises(RuntimeError, match="cannot be multiplied"), dt.override():
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert registrations() == before


def test_the_process_exits_quietly_with_it_on():
    if EMULATED:
        pytest.skip("slow to start")
    script = (
        "import torch, dnnl_torch as dt; dt.override(); x = torch.ones(256, 256).half(); print((x @ x)[0, 0].item())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("256.0\n", "")


def test_by_default_only_gains_are_taken_over_and_small_calls_go_on():
    tiny, x, weight = torch.ones(2, 2, dtype=BF16), small(2, 512, dtype=BF16), small(512, 512, dtype=BF16, limit=1)
    override = both_ways(lambda: (tiny @ tiny, F.linear(x, weight), weight.double() @ x.double().T, weight * weight))
    on_rvv = BEST.family == "rvv"
    assert ("mul.Tensor" in override.operators, override.served["mul.Tensor"]) == (on_rvv, on_rvv)
    if gains.test("mm", "cpu"):
        assert (override.served["mm"], override.passed["mm"]) == (1, 2)


def test_the_reference_serves_nothing():
    x = small(64, 64)
    with dt.using("ref"):
        assert not both_ways(lambda: x @ x + x).served


def test_a_torch_with_no_way_back_is_named(monkeypatch, cpu_kernels):
    monkeypatch.setattr(originals, "is_reachable", lambda *slot: False)
    with pytest.raises(dt.Unimplemented, match="cannot hand calls back"):
        dt.override()


PASSED_ON = {  # From a float32 tensor.
    "integers wrap": lambda x: x.to(torch.int8) * 100,
    "an integer and a float number": lambda x: x.int() * 0.5,
    "a 0-D tensor keeps its type beside a number": lambda x: x[0, 0].to(torch.uint8) - 7,
    "two numbers": lambda x: torch.div(1, 4),
    "a number first": lambda x: torch.div(2, x),
    "float64": lambda x: x.double() / 3,
    "complex": lambda x: x * 2j,
    "in place": lambda x: x.long().add_(2, alpha=3),
    "a huge number": lambda x: x.double().half() + 1e6,
    "a wide 0-D tensor is rounded first": lambda x: (x / 5).double().bfloat16() == x[0, 0] / 5,
    "a fractional power": lambda x: (x - math.inf) ** 1.5,
    "no columns": lambda x: x[:, :0] @ x[:0],
    "no product": lambda x: torch.addmm(x, x / 0, x, alpha=0),
    "a conjugate view": lambda x: (x * 1j).conj() @ (x * 1j),
    "a negated view": lambda x: x._neg_view() + 1,
    "sparse": lambda x: (x.to_sparse() * 2).to_dense(),
}


@pytest.mark.parametrize("name", PASSED_ON)
def test_what_would_differ_keeps_pytorchs_meaning(name, cpu_kernels):
    x = halves(4, 4)
    both_ways(lambda: PASSED_ON[name](x))


def test_cpp_may_hand_any_operator_a_number():
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    result = originals.kernel("maximum", "cpu")(keys, torch.tensor(1, dtype=BF16), 2.5)
    assert (result.dtype, result.item()) == (BF16, 2.5)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_numbers_round_as_pytorchs_do(dtype, cpu_kernels):
    x = (torch.arange(-20, 20) / 10).to(dtype)
    override = both_ways(lambda: (x - 0.1, 0.3 - x, x * 0.1, x / 0.3, x == 0.1, x <= 0.7, x.clamp(-0.1, 0.3)))
    assert override.served.total() == 7


def test_zeros_keep_their_signs(cpu_kernels):
    x = torch.tensor([0.0, -0.0])
    override = both_ways(lambda: [1 / each for each in (-x, x.half(), x.abs(), x * -0.0, x * 0.0, x.sqrt(), x.round())])
    assert override.served["reciprocal"] == 7


ELEMENTWISE = {
    "abs": lambda a, b, cond: a.abs(),
    "hardtanh": lambda a, b, cond: F.hardtanh(a),
    "cast": lambda a, b, cond: a.to(b.dtype),
    "number": lambda a, b, cond: 2 - a * 3,
    "add": lambda a, b, cond: torch.add(a, b, alpha=2),
    "ge": lambda a, b, cond: a >= b,
    "where": lambda a, b, cond: torch.where(cond, a, b),
    "in place": lambda a, b, cond: a.expand(torch.broadcast_shapes(a.shape, b.shape)).clone().mul_(b),
}


def test_random_layouts_get_pytorchs_types_and_strides(cpu_kernels):
    @settings(
        max_examples=15 if EMULATED else 80,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data(), shapes())
    def check(data, shape):
        types = *data.draw(st.sampled_from([(F32, F32), (BF16, BF16), (BF16, F32), (F16, BF16)])), torch.bool
        operands = [data.draw(views(shape, "cpu", data.draw(st.booleans()), dtype)) for dtype in types]
        assert both_ways(lambda: [function(*operands) for function in ELEMENTWISE.values()]).served["abs"] == 1

    check()


def test_in_place_calls_are_checked_and_seen_by_autograd(cpu_kernels):
    x = torch.ones(8)
    with dt.override() as override:
        x[:4].add_(x[4:])
        with pytest.raises(RuntimeError, match="single memory location"):
            x[:4].add_(x[2:6])
        with pytest.raises(RuntimeError, match="single memory location"):
            x[0].expand(4).mul_(2)
        with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
            x.add_(torch.ones(1, 8))
        y = x.clone().requires_grad_().exp()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.mul_(2).sum().backward()
    assert (x.tolist(), x._version, override.served["add_.Tensor"]) == ([2] * 4 + [1] * 4, 1, 1)


ADDENDS = {"bias": (24,), "row": (1, 24), "column": (5, 1), "matrix": (5, 24), "one": (1,), "0-D": ()}


@pytest.mark.parametrize("factors", [(1, 1), (2, -0.5), (1, 0)], ids=str)
@pytest.mark.parametrize("addend", ADDENDS)
def test_addmm(addend, factors, kernels):
    c, a, b = (
        small(*shape, device=kernels.device) if shape else torch.tensor(2.0)
        for shape in (ADDENDS[addend], (5, 16), (24, 16))
    )
    alpha, beta = factors
    c = (c if beta else c * math.nan).to(kernels.device)
    assert both_ways(lambda: torch.addmm(c, a, b.T, alpha=alpha, beta=beta)).served["addmm"] == 1


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_linear_and_bmm_both_ways(dtype, kernels):
    sizes = (2, 5, 16), (24, 16), (24,), (2, 24, 8)
    x, weight, bias, other = leaves = [small(*size, dtype=dtype, device=kernels.device, limit=1) for size in sizes]
    for leaf in leaves:
        leaf.requires_grad_()

    def step():
        with torch.autograd.set_multithreading_enabled(False):  # `using` belongs to this thread.
            y = torch.bmm(F.linear(x, weight, bias), other)
            return y, *torch.autograd.grad(y.sum(), leaves)

    served = both_ways(step).served
    assert (served["addmm"], served["mm"], served["bmm"]) == (1, 2, 3)


GROUPED = {  # The shapes, and the sizes of the groups.
    "rows": ((24, 16), (3, 16, 8), [8, 0, 16]),
    "depth": ((8, 24), (24, 16), [8, 0, 16]),
    "columns": ((3, 8, 16), (16, 24), [8, 0, 16]),
    "batch": ((3, 8, 16), (3, 16, 8), None),
    "rows, padded": ((24, 16), (3, 16, 5), [8, 8, 8]),
}


@needs_grouped_mm
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize("form", GROUPED)
def test_grouped_mm(form, dtype, kernels):
    first, second, sizes = GROUPED[form]
    a, b = (small(*shape, dtype=dtype, device=kernels.device) for shape in (first, second))
    offsets, b = sizes and ends(sizes, kernels.device), b.mT.contiguous().mT
    assert both_ways(lambda: F.grouped_mm(a, b, offs=offsets)).served["_grouped_mm"] == 1


@needs_grouped_mm
def test_grouped_mm_trains_by_default(device):
    a, b, grad = (small(*shape, dtype=BF16, device=device) for shape in ((64, 64), (4, 64, 64), (64, 64)))
    leaves, offsets = (a.requires_grad_(), b.requires_grad_()), ends([16, 0, 40, 8], device)
    override = both_ways(lambda: torch.autograd.grad(F.grouped_mm(a, b, offs=offsets), leaves, grad))
    assert override.served["_grouped_mm"] + override.passed["_grouped_mm"] == 3
    assert override.served["_grouped_mm"] or not gains.test("_grouped_mm", device.type)


@needs_grouped_mm
@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("multiple of 16 bytes", lambda a, b, offsets: F.grouped_mm(a[:, :3].contiguous(), b[:, :3], offs=offsets)),
        ("int32", lambda a, b, offsets: F.grouped_mm(a, b, offs=offsets.long())),
        ("provide offsets", lambda a, b, offsets: F.grouped_mm(a, b)),
        ("have to match", lambda a, b, offsets: F.grouped_mm(a, b, offs=offsets[:1])),
        ("Bias", lambda a, b, offsets: F.grouped_mm(a, b, offs=offsets, bias=b[:, 0])),
        ("must match", lambda a, b, offsets: F.grouped_mm(a, b, offs=offsets, out_dtype=BF16)),
    ],
)
def test_grouped_mm_refuses_what_pytorchs_does(message, call, kernels):
    a, b = small(8, 8, device=kernels.device), small(2, 8, 8, device=kernels.device)
    with dt.override(), pytest.raises(RuntimeError, match=message):
        call(a, b, ends([4, 4], kernels.device))


@needs_grouped_mm
def test_offsets_past_the_end_are_pytorchs_to_judge(cpu_kernels):
    a, b = small(8, 8), small(2, 8, 8)
    assert both_ways(lambda: F.grouped_mm(a, b, offs=ends([4, 9]))).passed["_grouped_mm"] == 1


def under(context):
    def run(function, x):
        with context():
            return function(x)

    return run


FEATURES = {
    "autocast": under(lambda: torch.autocast("cpu", BF16)),
    "inference_mode": under(torch.inference_mode),
    "a function mode": under(lambda: torch.device("meta")),
    "a dispatch mode": under(lambda: FlopCounterMode(display=False)),
    "the profiler": under(torch.profiler.profile),
    "vmap": lambda function, x: torch.vmap(function)(x.expand(2, 4, 4)),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "hessian": lambda function, x: torch.func.hessian(lambda x: function(x).sum())(x),
    "compile": lambda function, x: torch.compile(function, backend="aot_eager", fullgraph=True)(x),
    "a frame that compile skips": lambda function, x: torch.compile(
        lambda x: torch.compiler.disable(function, recursive=False)(x), backend="eager"
    )(x),
}


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("feature", FEATURES)
def test_pytorchs_features_work_above_it(feature, cpu_kernels):
    if EMULATED and "compile" in feature:
        pytest.skip("slow to import")
    x = small(4, 4, limit=1)
    assert both_ways(lambda: FEATURES[feature](lambda x: (x @ x * 2).relu() + (x.long() + 1), x)).served["mul.Tensor"]


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="named tensors went in 2.13")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_names_of_dimensions_are_refused_rather_than_lost(cpu_kernels):
    x = torch.ones(2, 2)
    with dt.override(), pytest.raises(RuntimeError, match="Named tensors"):
        x * 2, x.rename("a", "b") * 2


def test_it_holds_in_every_thread(cpu_kernels):
    x, family, results = torch.ones(8), dt.explain(dt.eltwise, torch.ones(1), "relu").impl, []

    def work():
        with dt.using(family):
            results.append(sum(x * 2 for _ in range(50)))

    with dt.override() as override:
        for thread in (threads := [threading.Thread(target=work) for _ in range(3)]):
            thread.start()
        for thread in threads:
            thread.join()
    assert ([each.tolist() for each in results], override.served["mul.Tensor"]) == ([[100] * 8] * 3, 150)
