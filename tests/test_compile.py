"""The operators under torch.compile, torch.export and CUDA graphs."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import dnnl_torch as dt
from tests.calls import PUBLIC, each_call, outcome
from tests.products import EMULATED

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BACKENDS = [
    "aot_eager",
    pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.skipif(EMULATED, reason="no g++")]),
]


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


@each_call(quick=PUBLIC, but=["reorder blocked"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_trains_on_any_token_count(device, call, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(call.function, backend=counter, fullgraph=True)
    for rows in (7, 12, 41):
        inputs = call.inputs(rows, device=device, train=True)
        for tensor in call.with_rows(inputs):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_close(outcome(compiled, inputs), outcome(call.function, inputs))
    assert counter.frame_count == 1


@each_call(quick=[])
def test_every_size_may_be_symbolic(call):
    compiled, inputs = (
        torch.compile(call.function, backend="aot_eager", fullgraph=True, dynamic=True),
        call.inputs(train=True),
    )
    assert_close(outcome(compiled, inputs), outcome(call.function, inputs))


@each_call(among=["grouped_gemm", "moe"], quick=["grouped_gemm"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def test_autocast_is_compiled(device, call, dtype):
    function = torch.autocast(device.type, dtype)(lambda *inputs: call.function(*inputs))
    inputs = call.inputs(device=device, train=True)
    results = outcome(
        torch.autocast(device.type, dtype)(torch.compile(call.function, backend="aot_eager", fullgraph=True)), inputs
    )
    assert results[0].dtype is dtype
    assert_close(results, outcome(function, inputs))


def test_using_reaches_into_compiled_code():
    compiled, inputs = torch.compile(dt.moe, backend="aot_eager", fullgraph=True), PUBLIC["moe"].inputs()
    compiled(*inputs)
    with dt.using("ref:none"), pytest.raises(dt.Unimplemented, match="using"):
        compiled(*inputs)


@each_call(among=["grouped_gemm chain", "moe"])
def test_graph_breaks_and_skipped_frames_around_a_call(call):
    skipped = torch.compiler.disable(lambda *inputs: call.function(*inputs), recursive=False)
    compiled, inputs = torch.compile(lambda *inputs: skipped(*inputs) * 1, backend="aot_eager"), call.inputs(train=True)
    assert_close(outcome(compiled, inputs), outcome(call.function, inputs))


def test_a_malformed_call_is_named_while_compiling():
    x, w, offsets, _ = PUBLIC["grouped_gemm"].inputs()
    with pytest.raises(Exception, match=r"as weights\.mT"):
        torch.compile(dt.grouped_gemm, backend="eager", fullgraph=True)(x, w.mT, offsets)


class Model(torch.nn.Module):
    """A call whose weights are parameters."""

    def __init__(self, call, inputs):
        super().__init__()
        self.function, rows = call.function, call.with_rows(inputs)
        self.is_given = [any(tensor is each for each in rows) or not tensor.is_floating_point() for tensor in inputs]
        kept = [tensor for tensor, given in zip(inputs, self.is_given, strict=True) if not given]
        self.kept = torch.nn.ParameterList(torch.nn.Parameter(tensor, requires_grad=False) for tensor in kept)

    def given(self, inputs):
        return [tensor for tensor, given in zip(inputs, self.is_given, strict=True) if given]

    def forward(self, inputs):
        sources = iter(self.kept), iter(inputs)
        return self.function(*[next(sources[given]) for given in self.is_given])


@each_call(quick=["grouped_gemm chain", "moe"], but=["reorder blocked"])
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["traced", "strict"])
def test_export_is_saved_and_reloaded(device, call, strict):
    if torch.__version__ < "2.7" and any(isinstance(tensor, dt.Packed) for tensor in call.inputs()):
        pytest.skip("torch 2.6 exports no tensor subclass")
    inputs, tokens, file = call.inputs(device=device), torch.export.Dim("tokens", min=4, max=4096), io.BytesIO()
    model, rows = Model(call, inputs), call.with_rows(inputs)
    dynamic = [{0: tokens} if any(tensor is each for each in rows) else None for tensor in model.given(inputs)]
    program = torch.export.export(model, (model.given(inputs),), dynamic_shapes=(dynamic,), strict=strict)
    assert "torch.ops.dnnl_torch." in program.graph_module.code
    torch.export.save(program, file)
    file.seek(0)
    longer = model.given(call.inputs(12, device=device))
    assert_close(torch.export.load(file).module()(longer), model(longer))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 exports no tensor subclass")
@pytest.mark.parametrize("pack", [lambda w: dt.quantize(w, "int4"), lambda w: dt.reorder(w, "aCB4b4c")])
def test_a_packed_made_within_an_export_follows_its_input_or_is_refused(pack):
    class Packing(torch.nn.Module):
        def forward(self, src, weights, offsets):
            return dt.grouped_gemm(src, pack(weights), offsets)

    first, second = (tuple(PUBLIC["grouped_gemm"].inputs()[:3]) for _ in range(2))
    second[1].mul_(3)
    assert torch.equal(torch.export.export(Packing(), first, strict=False).module()(*second), Packing()(*second))
    with pytest.raises(Exception, match=r"a strict torch\.export cannot make a Packed"):
        torch.export.export(Packing(), first, strict=True)


def other_values(inputs):
    """New values, and a new routing, in the same memory."""
    for tensor in inputs:
        if type(tensor) is torch.Tensor:
            fewer = (tensor - 1).clamp(min=-1) if not tensor.is_floating_point() else tensor.flip(0)
            tensor.detach().copy_(fewer)


@needs_cuda
@each_call()
def test_a_cuda_graph_replays_on_new_values(call):
    inputs = call.inputs(dtype=torch.bfloat16, device="cuda", train=True)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        outcome(call.function, inputs)
    with torch.cuda.graph(graph, stream=stream):
        results = outcome(call.function, inputs)
    for _ in range(2):
        other_values(inputs)
        graph.replay()
        assert_close(results, outcome(call.function, inputs), rtol=0, atol=0)


@needs_cuda
@each_call(among=[*PUBLIC, "moe packed", "out"], quick=["moe"])
def test_reduce_overhead(call):
    compiled = torch.compile(call.function, mode="reduce-overhead", fullgraph=True)
    inputs, skips = (
        call.inputs(dtype=torch.bfloat16, device="cuda", train=True),
        torch._dynamo.utils.counters["inductor"],
    )
    skips.clear()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        other_values(inputs)
        assert_close(outcome(compiled, inputs), outcome(call.function, inputs))
    assert not skips["cudagraph_skips"]


@needs_cuda
@each_call()
def test_no_call_waits_for_the_gpu(call):
    inputs = call.inputs(dtype=torch.bfloat16, device="cuda", train=True)
    expected = outcome(call.function, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = outcome(call.function, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, expected, rtol=0, atol=0)
