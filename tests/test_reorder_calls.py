"""Reorder as a PyTorch operator: what it refuses, out=, gradients and compilation."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post

X = torch.ones(4, 6)
CODES = torch.ones(4, 6, dtype=torch.int8)
ONE, POINT = torch.tensor(1.0), torch.tensor(1)
BLOCKED = dt.Packed.from_buffer(torch.zeros(128, dtype=torch.uint8), (4, 6), "f32", "aB8b")
SCALED = dt.Packed.from_buffer(torch.zeros(12, dtype=torch.uint8), (4, 6), "u4", "ab", scales=ONE)

REFUSED = {
    "no tensor": ([1.0], {}, r"src is \[1.0\]; expected a tensor"),
    "complex": (X.cfloat(), {}, "complex64; expected one of f16, bf16"),
    "sparse": (X.to_sparse(), {}, "sparse or nested"),
    "tag of another rank": (X, {"tag": "nchw"}, "'nchw' has 4 dimensions, and the tensor has 2"),
    "malformed tag": (X, {"tag": "aB8"}, "at character 4"),
    "tag that is no text": (X, {"tag": torch.channels_last}, "expected a string"),
    "13 dimensions": (torch.ones([1] * 13), {}, "13 dimensions; the limit is 12"),
    "a huge block": (X, {"tag": "aB1000000000b"}, "limit of 16777216 elements"),
    "huge padding": (ONE.expand(10**6, 1), {"tag": "aB100000b"}, "pads shape .* the limit is"),
    "unknown type": (X, {"out_dtype": "nf4"}, "out_dtype is 'nf4'; expected one of"),
    "a number as a scale": (X, {"src_scales": 2.0}, "src_scales is 2.0; expected an ordinary tensor, 0-D for one"),
    "scales of another rank": (X, {"dst_scales": torch.ones(6)}, r"dst_scales has shape \[6\]; expected a 0-D"),
    "blocks that are not named": (X, {"src_scales": torch.ones(4, 2)}, "whose sizes `block` gives"),
    "another count of blocks": (X, {"src_scales": torch.ones(4, 2), "block": (1, 2)}, r"count of blocks, \[4, 3\]"),
    "scales elsewhere": (X, {"src_scales": ONE.to("meta")}, "src_scales is on meta"),
    "integer scales": (X, {"src_scales": POINT}, "src_scales has type s64; expected a float"),
    "float zero points": (CODES, {"src_zero_points": ONE}, "expected an integer type"),
    "zero points of floats": (X, {"dst_zero_points": POINT}, "only integers have zero points"),
    "a block of nothing": (X, {"block": (1, 2)}, "no scales or zero points"),
    "a block of one number": (X, {"src_scales": ONE, "block": 32}, "expected two positive sizes"),
    "a block of zero": (X, {"src_scales": ONE, "block": (0, 1), "tag": "aB2b"}, "expected two positive sizes"),
    "compensated floats": (X, {"compensation": dt.Compensation(1)}, "only s8 has it"),
    "a mask too wide": (CODES, {"compensation": dt.Compensation(5)}, "bits for 2 dimensions"),
    "a bare mask": (CODES, {"compensation": 1}, "expected a dnnl_torch.Compensation"),
    "scales twice": (SCALED, {"src_scales": ONE, "out_dtype": "f32"}, "has its own scales"),
    "a chain on codes": (SCALED, {"post_ops": [post.eltwise("relu")]}, "expected out_dtype"),
    "a scaled operand": (X, {"post_ops": [post.sum(SCALED)]}, "dequantize it first"),
    "out that is no tensor": (X, {"out": []}, r"out is \[\]"),
    "out of another shape": (X, {"out": torch.ones(6, 4)}, r"out has shape \[6, 4\]"),
    "out of another type": (X, {"out": CODES, "out_dtype": "u8"}, "out has type s8"),
    "out of another tag": (X, {"out": BLOCKED, "tag": "aB4b"}, "out has tag 'aB8b'"),
    "out of another order": (CODES, {"out": X, "tag": "ba"}, r"out has strides \[6, 1\]"),
    "out without the tables": (X, {"out": CODES, "compensation": dt.Compensation(1)}, "out has another"),
    "out that repeats": (X, {"out": torch.ones(6).expand(4, 6)}, "overlaps itself"),
    "a transpose in place": (X[:, :4], {"out": X[:, :4].T}, "out overlaps src"),
    "a new tag in place": (BLOCKED, {"out": dt.Packed.from_buffer(BLOCKED.buffer, (4, 6), "f32", "Ba8b")}, "overlaps"),
    "out over the scales": (CODES, {"out": X, "src_scales": X[:1]}, "out overlaps src_scales"),
    "out with a gradient": (X.clone().requires_grad_(), {"out": BLOCKED}, "requires grad"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    src, arguments, message = REFUSED[name]
    with pytest.raises(dt.InvalidArguments, match=f"(?s)^reorder: .*{message}"):
        dt.reorder(src, **arguments)
    assert X.eq(1).all() and CODES.eq(1).all() and not BLOCKED.buffer.any()


@pytest.mark.parametrize("fields", [{"s8s8": -1}, {"zero_point": 1.0}, {"scale_adjust": 0}, {"scale_adjust": "half"}])
def test_refused_compensation(fields):
    with pytest.raises(dt.InvalidArguments, match=f"Compensation: {next(iter(fields))} is"):
        dt.Compensation(**fields)


def test_the_operator_takes_the_same_leading_arguments():
    assert torch.ops.dnnl_torch.reorder(X, "ba", ONE * 2, out_dtype=torch.int8).equal(2 * CODES)
    with pytest.raises(dt.InvalidArguments, match=r"only dnnl_torch\.reorder returns"):
        torch.ops.dnnl_torch.reorder(X, "aB8b")


@pytest.mark.parametrize("blocked", [False, True])
def test_autograd_sees_a_write(blocked):
    x = torch.ones(4, 6, requires_grad=True)
    y = dt.reorder(X, "aB8b") if blocked else x.exp()
    loss, version = (x * y.buffer.view(torch.float32)[:6] if blocked else y).sum(), y._version
    dt.reorder(X, out=y.detach())
    assert y._version > version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_warm_calls_that_look_alike_are_told_apart():
    x, two = torch.arange(32.0).view(4, 8), 2 * ONE
    first, second = (dt.reorder(x, tag) for tag in ("aB4b", "Ab4a"))
    for _ in range(3):
        assert dt.reorder(x, src_scales=two).equal(2 * x) and dt.reorder(x, dst_scales=two).equal(x / 2)
        assert all(dt.reorder(x, post_ops=[post.sum(x, scale)]).equal(x + scale * x) for scale in (1, 2))
        for blocked in (first, second):
            version = blocked._version
            assert dt.reorder(x, out=blocked) is blocked and blocked._version > version
            assert dt.reorder(blocked, out=torch.empty(4, 8)).equal(x)


def test_a_warm_call_refuses_what_a_first_one_does():
    blocked, other = dt.reorder(X, "aB2b"), dt.reorder(X, "Ab2a")
    for _ in range(2):
        dt.reorder(blocked, out=other)
    with pytest.raises(dt.InvalidArguments, match="overlaps"):
        dt.reorder(blocked, out=dt.Packed.from_buffer(blocked.buffer, (4, 6), "f32", "Ab2a"))
    with pytest.raises(dt.InvalidArguments, match="requires grad"):
        dt.reorder(blocked.requires_grad_(), out=other)


def test_one_pass_allocates_only_the_result(device):
    x, scales = torch.randn(40, 64, device=device), torch.ones(40, 2, device=device)
    options = {"dst_scales": scales, "block": (1, 32), "out_dtype": "s8", "compensation": dt.Compensation(1)}
    if dt.explain(dt.reorder, x, "AB8b16a", **options).impl.startswith("ref"):
        pytest.skip("this device has no tuned kernel")
    with torch.profiler.profile(profile_memory=True) as profile:
        result = dt.reorder(x, "AB8b16a", **options)
    allocated = sum(max(event.self_cpu_memory_usage, event.self_device_memory_usage, 0) for event in profile.events())
    assert result.buffer.nbytes <= allocated < result.buffer.nbytes + 1024


@pytest.mark.parametrize("tag", ["acb", "aBc4b"])
@pytest.mark.parametrize(("source", "dtype"), [("f32", "bf16"), ("f16", "f32")])
def test_the_gradient_is_a_reorder(source, dtype, tag, target):
    x = dt.reorder(torch.ones(2, 5, 3, device=target.device), "cab", out_dtype=source).requires_grad_()
    weights = torch.arange(30.0, device=target.device).view(x.shape)
    (grad,) = torch.autograd.grad(dt.reorder(dt.reorder(x, tag, out_dtype=dtype), out_dtype="f32"), x, weights)
    assert grad.dtype == x.dtype and torch.equal(grad.float(), weights)
    assert tag != "acb" or grad.stride() == x.stride()


@pytest.mark.parametrize("tag", ["ba", "Ab2a"])
@pytest.mark.parametrize(("table", "block"), [((), None), ((3, 1), None), ((2, 3), (2, 2))], ids=str)
def test_scales_and_chains_have_gradients(table, block, tag):
    def function(x, src_scales, dst_scales, old):
        chain = [post.sum(dt.reorder(old, tag), 0.5), post.eltwise("tanh")]
        options = {"src_scales": src_scales, "dst_scales": dst_scales, "block": block, "post_ops": chain}
        return dt.reorder(dt.reorder(dt.reorder(x, tag), tag, **options))

    inputs = [
        (torch.rand(shape, dtype=torch.float64) + 0.5).requires_grad_() for shape in ((3, 5), table, table, (3, 5))
    ]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_the_scales_of_integers_have_gradients_and_integers_have_none():
    scales = torch.ones(4, 1, requires_grad=True)
    dt.reorder(3 * CODES, src_scales=scales, src_zero_points=POINT, out_dtype="f32").sum().backward()
    assert scales.grad.tolist() == [[12]] * 4
    assert not any(dt.reorder(scales, out_dtype=type).requires_grad for type in ("s8", "u4", "f4_e2m1"))


def test_a_blocked_parameter_has_an_ordinary_gradient():
    weights = torch.nn.Parameter(dt.reorder(X, "AB2a4b"))
    for _ in range(2):
        dt.reorder(weights, src_scales=3 * ONE).sum().backward()
    assert type(weights.grad) is torch.Tensor and weights.grad.eq(6).all()


def test_opcheck(device):
    x, scales = torch.randn(3, 5, device=device, requires_grad=True), torch.rand(3, 3, device=device) + 1
    torch.library.opcheck(torch.ops.dnnl_torch.reorder, (x, "ba", scales.requires_grad_(), None, None, None, (1, 2)))


def test_meta_tensors_give_the_layout():
    result = dt.reorder(X.to("meta"), "aB8b", out_dtype="s8", compensation=dt.Compensation(1))
    assert result.is_meta and result.buffer.shape == (32 + 16,)


COMPILED = {
    "plain": lambda x, p, q: dt.reorder(x, "ba", out_dtype="bf16"),
    "through blocks": lambda x, p, q: dt.reorder(dt.reorder(x, "aB4b", src_scales=x.detach()[:, :1]), "ba"),
    "from a Packed": lambda x, p, q: x * dt.reorder(p) * dt.reorder(q.mT, out_dtype="f32").mT,
    "to a Packed": lambda x, p, q: dt.reorder(x, "aB4b", out_dtype="s8", compensation=dt.Compensation(1, 0, 0.5)),
    "into a Packed": lambda x, p, q: dt.reorder(x.detach(), post_ops=[post.sum(p)], out=p),
    "into a view": lambda x, p, q: dt.reorder(q, out=torch.empty(6, 4, device=x.device).T),
}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", COMPILED)
def test_compiles_to_one_graph(name, backend, device):
    def outcome(function):
        x = torch.arange(24.0, device=device).view(4, 6).requires_grad_()
        p, q = dt.reorder(x.detach(), "Ab8a"), dt.Packed.from_buffer(codes, (4, 6), "u4", "ab", scales=scales)
        result = function(x, p, q)
        grads = torch.autograd.grad(result.sum(), x) if result.requires_grad else ()
        return [result.buffer if isinstance(result, dt.Packed) else result, p.buffer, *grads]

    codes, scales = torch.arange(12, dtype=torch.uint8, device=device), torch.rand(4, 1, device=device)
    torch.compiler.reset()
    compiled = torch.compile(COMPILED[name], backend=backend, fullgraph=True)
    torch.testing.assert_close(outcome(compiled), outcome(COMPILED[name]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiles_for_new_shapes(mode):
    torch.compiler.reset()
    function = torch.compile(lambda x: dt.reorder(dt.reorder(x, "aB4b")), backend="aot_eager", fullgraph=True)
    with mode():
        assert all(torch.equal(function(x), x) for x in (torch.randn(3, 5), torch.randn(4, 9)))
