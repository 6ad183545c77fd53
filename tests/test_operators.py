"""The operators under PyTorch's own checks, its autograd and its eager modes."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import dnnl_torch as dt
from tests.calls import CALLS, OTHERS, PUBLIC, TOP, K, N, Recorder, each_call, outcome

DOUBLE = {"dtype": torch.float64, "rows": 5, "k": 3, "n": 4}
MOES = [name for name in CALLS if name.startswith("moe")]


def operator_calls(call, device="cpu"):
    inputs = call.inputs(device=device, train=True)
    with Recorder() as recorder:
        outcome(call.function, inputs)
        with torch.no_grad():
            call.function(*inputs)
    return recorder.calls


@each_call(quick=["grouped_gemm", "moe"])
def test_opcheck(device, call):
    for op, args in operator_calls(call, device).items():
        if op.name().endswith("_backward") or op is torch.ops.dnnl_torch._reorder_buffers.default:
            args = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]  # They have no derivative.
        if op is torch.ops.dnnl_torch.route.default:  # opcheck's backward adds up the results in the type of the first.
            assert set(torch.library.opcheck(op, args, test_utils="test_autograd_registration").values()) == {"SUCCESS"}
            args = [args[0].detach(), *args[1:]]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_opcheck_of_quantize(device):
    weights = torch.randn(2, 40, 3, device=device)
    assert set(torch.library.opcheck(torch.ops.dnnl_torch._quantize_parts, (weights, "int4")).values()) == {"SUCCESS"}


def test_opcheck_meets_every_operator():
    met = {op.name() for call in CALLS.values() for op in operator_calls(call)}
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("dnnl_torch::")}
    composite = {"dnnl_torch::_pack", "dnnl_torch::_quantize"}  # The dispatcher sees only their parts.
    checked_apart = {f"dnnl_torch::_{name}" for name in ("quantize_parts", "attend", "attend_prompt", "project")}
    assert registered - met == composite | checked_apart


@each_call(but=["out"])
def test_gradcheck(device, call):
    assert torch.autograd.gradcheck(call.function, call.inputs(**DOUBLE, device=device, train=True), fast_mode=True)


@each_call(but=["out", *MOES])
def test_gradgradcheck(device, call):
    inputs = call.inputs(**DOUBLE, device=device, train=True)
    assert torch.autograd.gradgradcheck(call.function, inputs, fast_mode=True)


@pytest.mark.parametrize("trained", range(3), ids=["hidden", "gate_up", "down"])
def test_moe_refuses_a_second_derivative(trained):
    inputs = PUBLIC["moe"].inputs()
    leaf = inputs[trained].requires_grad_()
    (gradient,) = torch.autograd.grad(dt.moe(*inputs).sum(), leaf, create_graph=True)
    with pytest.raises(dt.Unimplemented, match="cannot be differentiated again"):
        (gradient.square().sum() + leaf.sum()).backward()


def test_operators_take_the_leading_arguments():
    ops, x = torch.ops.dnnl_torch, torch.randn(4, 8)
    assert torch.equal(ops.eltwise(x, "relu"), x.relu())
    assert torch.equal(ops.binary(x, x, "add"), x + x)
    assert ops.reorder(x, "ba").stride() == (1, 4)
    for name in ("grouped_gemm", "moe"):
        inputs = PUBLIC[name].inputs()
        assert torch.equal(getattr(ops, name)(*inputs), getattr(dt, name)(*inputs))


def described(tensors):
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


@each_call()
def test_meta_tensors(call):
    inputs = call.inputs(train=True)
    on_meta = [tensor.detach().to("meta").requires_grad_(tensor.requires_grad) for tensor in inputs]
    results = outcome(call.function, on_meta)
    assert all(result.is_meta for result in results)
    assert described(results) == described(outcome(call.function, inputs))


@each_call()
def test_fake_tensors(device, call):
    inputs = call.inputs(device=device, train=True)
    expected = described(outcome(call.function, inputs))
    with FakeTensorMode() as mode:
        assert described(outcome(call.function, [mode.from_tensor(tensor) for tensor in inputs])) == expected


@each_call()
def test_inference_mode(device, call):
    inputs = call.inputs(device=device, train=True)
    expected = outcome(call.function, inputs)[0]
    with torch.inference_mode():
        for given in (inputs, made_there := call.inputs(device=device)):
            result = call.function(*given)
            assert result.is_inference() and not result.requires_grad
            assert_close(result, expected)
    assert_close(call.function(*made_there), expected)


@each_call(but=["out"])
def test_checkpointing_and_saving_elsewhere(device, call):
    inputs = call.inputs(device=device, train=True)
    expected = outcome(call.function, inputs)
    recomputed = outcome(
        lambda *given: torch.utils.checkpoint.checkpoint(call.function, *given, use_reentrant=False), inputs
    )
    assert_close(recomputed, expected)
    with torch.autograd.graph.save_on_cpu(pin_memory=device.type == "cuda"):
        assert_close(outcome(call.function, inputs), expected)


@each_call(among=["eltwise", "binary", "grouped_gemm", "moe"])
def test_a_saved_input_must_not_change(call):
    inputs = call.inputs(train=True)
    result = call.function(*inputs)
    inputs[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@each_call(but=["out", "reorder blocked"])
@pytest.mark.parametrize("batched", ["first", "all"])
def test_vmap(device, call, batched):
    inputs = call.inputs(device=device)
    dims = [-1 if type(t) is torch.Tensor and (batched == "all" or not i) else None for i, t in enumerate(inputs)]
    others = [t.flip(0) if dim and t.is_floating_point() else t for t, dim in zip(inputs, dims, strict=True)]
    stacked = [torch.stack(pair, -1) if dim else pair[0] for *pair, dim in zip(inputs, others, dims, strict=True)]
    expected = torch.stack([call.function(*inputs), call.function(*others)])
    assert_close(torch.vmap(call.function, tuple(dims))(*stacked), expected)


def test_vmap_refuses_out():
    x = torch.ones(2, 3)
    with pytest.raises(dt.Unimplemented, match="vmap takes neither out="):
        torch.vmap(lambda row: dt.eltwise(row, "relu", out=row))(x)


@each_call(but=["out", "reorder blocked"])
def test_func_grad(device, call):
    inputs = call.inputs(device=device, train=True)
    leaves = {position: tensor for position, tensor in enumerate(inputs) if tensor.requires_grad}

    def loss(given):
        return call.function(*(given.get(i, tensor) for i, tensor in enumerate(inputs))).sin().sum()

    gradients = torch.func.grad(loss)({position: leaf.detach() for position, leaf in leaves.items()})
    assert_close(list(gradients.values()), torch.autograd.grad(loss(leaves), list(leaves.values())))


def test_func_grad_passes_through_the_packed_weights_of_a_product():
    function, (x, *others) = CALLS["grouped_gemm packed"].function, CALLS["grouped_gemm packed"].inputs(train=True)
    gradient = torch.func.grad(lambda *given: function(*given).sin().sum())(x.detach(), *others)
    assert_close(gradient, torch.autograd.grad(function(x, *others).sin().sum(), x)[0])


@each_call(among=["reorder blocked", "moe packed"])
def test_func_grad_refuses_a_packed_that_it_has_wrapped(call):
    with pytest.raises(dt.Unimplemented, match="a Packed does not support"):
        torch.func.grad(lambda *given: call.function(*given).sum())(*call.inputs())


@each_call(among=PUBLIC)
def test_gradients_for_each_sample_and_jacobians(call):
    x, *others = call.inputs(**DOUBLE)
    gradient = torch.func.grad(lambda x: call.function(x, *others).sin().sum())
    assert_close(torch.vmap(gradient)(torch.stack((x, -x))), torch.stack((gradient(x), gradient(-x))))
    jacobian = torch.autograd.functional.jacobian(lambda x: call.function(x, *others), x)
    assert_close(torch.func.jacrev(call.function)(x, *others), jacobian)


@each_call()
def test_forward_mode_is_refused_and_never_zero(call):
    x, *others = call.inputs()
    call.function(x, *others)
    refusal = pytest.raises((dt.Unimplemented, dt.InvalidArguments, NotImplementedError), match=r"forward.mode|out=")
    with refusal:
        torch.func.jvp(lambda x: call.function(x, *others), (x,), (torch.ones_like(x),))
    with refusal, torch.no_grad(), forward_ad.dual_level():
        call.function(forward_ad.make_dual(x, torch.ones_like(x)), *others)


ROWS = 7
PRODUCT, LAYER = 2 * ROWS * K * N, 2 * ROWS * TOP * K * (N + N // 2)
FLOPS = {  # forward, backward
    "grouped_gemm": (PRODUCT, 2 * PRODUCT + 2 * ROWS * N),  # The bias's gradient is a product with a row of ones.
    "grouped_gemm cutting K": (PRODUCT, 2 * PRODUCT),
    "grouped_gemm packed": (PRODUCT, PRODUCT),
    "moe": (LAYER, 2 * LAYER),
    "moe packed": (LAYER, LAYER),
    "matmul": (PRODUCT, 2 * PRODUCT),
    "out": (2 * PRODUCT, 0),
    **dict.fromkeys(["eltwise", "binary", "reorder"], (0, 0)),  # As for PyTorch's own.
}


@pytest.mark.parametrize("name", FLOPS)
def test_flops_are_counted(device, name):
    function, inputs = CALLS[name].function, CALLS[name].inputs(ROWS, device=device, train=True)
    outcome(function, inputs)
    with FlopCounterMode(display=False) as forward, torch.no_grad():
        function(*inputs)
    with FlopCounterMode(display=False) as both:
        outcome(function, inputs)
    assert (forward.get_total_flops(), both.get_total_flops() - forward.get_total_flops()) == FLOPS[name]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_profiler_sees_a_warm_call(device, name):
    function, inputs = CALLS[name].function, CALLS[name].inputs(device=device)
    function(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        function(*inputs)
    (event,) = [event for event in profile.events() if event.name == f"dnnl_torch::{name}"]
    assert list(inputs[0].shape) in event.input_shapes


@each_call(among=PUBLIC)
def test_a_subclass_and_a_negated_view(call):
    class Tagged(torch.Tensor):
        pass

    x, *others = call.inputs()
    expected = call.function(x, *others)
    tagged = call.function(x.as_subclass(Tagged), *others)
    assert type(tagged) is Tagged
    assert_close(tagged.as_subclass(torch.Tensor), expected)
    assert_close(call.function(torch._neg_view(-x), *others), expected)


@each_call()
def test_defaults_of_device_and_dtype_have_no_say(call):
    inputs = call.inputs(rows=6, train=True)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = outcome(call.function, inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(results, outcome(call.function, inputs))


@pytest.mark.parametrize("name", ["grouped_gemm", "grouped_gemm chain", "moe", "moe biased"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])
def test_autocast_lowers_as_for_linear(device, name, dtype):
    call = CALLS[name]
    x, w, *others = call.inputs(device=device, train=True)
    inputs = [x, w.detach().bfloat16().requires_grad_(), *others]
    expected = outcome(call.function, inputs)
    with torch.autocast(device.type, dtype):
        result, *gradients = outcome(call.function, inputs)
    assert result.dtype is dtype
    assert [gradient.dtype for gradient in gradients] == [tensor.dtype for tensor in inputs if tensor.requires_grad]
    if name != "moe biased":  # Rounding moves some of its values across the limit.
        for ours, true in zip([result, *gradients], expected, strict=True):
            assert_close(ours.float(), true.float(), rtol=0, atol=0.03 * true.abs().max().item())


@pytest.mark.parametrize("name", ["eltwise", "binary", "reorder", "grouped_gemm packed", "moe packed"])
def test_autocast_leaves_codes_and_elementwise_calls_alone(device, name):
    x, *others = CALLS[name].inputs(device=device)
    with torch.autocast(device.type, torch.bfloat16):
        result = CALLS[name].function(x, *others)
    assert torch.equal(result, CALLS[name].function(x.bfloat16() if name in OTHERS else x, *others))


def test_autocast_leaves_float64_and_float_buffers_of_packed_weights():
    x, w, offsets, _ = PUBLIC["grouped_gemm"].inputs()
    blocked = dt.reorder(w, "aCb16c")
    with torch.autocast("cpu", torch.bfloat16):
        assert dt.grouped_gemm(x.double(), w.double(), offsets).dtype is torch.float64
        result = dt.grouped_gemm(x, blocked, offsets)
    assert_close(result, dt.grouped_gemm(x.bfloat16(), w, offsets))


@pytest.mark.parametrize("name", ["grouped_gemm", "moe", "matmul"])
def test_the_registered_operators_take_quantized_weights(device, name):
    inputs, op = CALLS[f"{name} packed"].inputs(device=device, train=True), getattr(torch.ops.dnnl_torch, name)
    expected = outcome(getattr(dt, name), inputs)
    compiled = torch.compile(lambda *given: op(*given), backend="aot_eager", fullgraph=True)
    for function in (op, compiled):
        assert_close(outcome(function, inputs), expected, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(op(*inputs), expected[0])
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(op(*inputs), getattr(dt, name)(inputs[0].bfloat16(), *inputs[1:]))


CHAINED = {
    "eltwise": lambda x, chain, **options: dt.eltwise(x, "abs", post_ops=chain, **options),
    "binary": lambda x, chain, **options: dt.binary(x, x, "add", post_ops=chain, **options),
    "reorder": lambda x, chain, **options: dt.reorder(x, post_ops=chain, **options),
    "matmul": lambda x, chain, **options: dt.matmul(x, x.new_zeros(2, 2), post_ops=chain, **options),
    "grouped_gemm": lambda x, chain, **options: dt.grouped_gemm(
        x, x.new_zeros(1, 2, 2), x.new_ones(1, dtype=torch.int32), post_ops=chain, **options
    ),
}


@pytest.mark.parametrize("name", CHAINED)
def test_a_post_op_reads_an_operand_whose_memory_does_not_hold_its_values(device, name):
    x, values = torch.zeros(1, 2, device=device), torch.tensor([[2.0, 4.0]], device=device)
    zeros = torch._efficientzerotensor((1, 2), device=device)
    for operand, true in ((values, values), (torch._neg_view(values), -values), (zeros, x)) * 2:
        chain = [dt.post.binary("add", operand)]
        assert torch.equal(CHAINED[name](x, chain), true)
        assert torch.equal(CHAINED[name](x, chain, out=torch.empty_like(x)), true)


@each_call(among=PUBLIC)
def test_a_warm_call_is_still_seen_by_modes_and_the_tracer(call):
    inputs = call.inputs()
    call.function(*inputs)
    for _ in range(2):
        with Recorder() as recorder:
            call.function(*inputs)
        assert recorder.count
    assert "dnnl_torch::" in str(torch.jit.trace(call.function, tuple(inputs), check_trace=False).graph)


def test_a_mode_that_pytorchs_guards_overlook_sees_a_warm_call():
    """They overlook every mode on autograd's own threads, where a GPU's backward pass runs."""

    class Overlooked(Recorder):
        @classmethod
        def ignore_compile_internals(cls):
            return True

    call, counts = PUBLIC["moe"], []
    inputs = call.inputs(train=True)
    outcome(call.function, inputs)
    for mode in (Overlooked, Recorder):
        with mode() as recorder:
            outcome(call.function, inputs)
        counts.append(recorder.count)
    assert counts == [2, 2]


def test_a_warm_call_follows_autocast_s_type():
    inputs = PUBLIC["moe"].inputs(dtype=torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float16) * 2:
        with torch.autocast("cpu", dtype):
            assert dt.moe(*inputs).dtype is dtype
