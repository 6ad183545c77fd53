"""`out=`, `Packed` operands, and every way in which eltwise and binary refuse a call."""

import math

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from tests.elementwise import BF16, F32, S8, assert_about, assert_rounded, halves
from tests.products import name_of

pytestmark = pytest.mark.sampled(5)

VIEWS = {  # Of a 12 x 80 tensor, each 6 x 35.
    "rows with gaps": lambda whole: whole[3:9, 1:36],
    "every other element": lambda whole: whole[::2, :70:2],
    "transposed": lambda whole: whole.view(80, 12)[:35, :6].T,
}


@pytest.mark.parametrize("dtype", [F32, BF16, S8], ids=name_of)
@pytest.mark.parametrize("view", VIEWS)
def test_out_supplies_layout_and_type_and_nothing_else_is_written(view, dtype, target):
    a, b = halves(2, 6, 35, device=target.device)
    whole, expected = torch.full((12, 80), 99, dtype=dtype, device=target.device), torch.full((12, 80), 99.0).double()
    VIEWS[view](expected).copy_(a * b)
    out = VIEWS[view](whole)
    assert dt.binary(a, b, "mul", out=out) is out
    assert_rounded(whole, expected)


IN_PLACE = {
    "src": lambda x, y: dt.eltwise(x, "linear", 2, post_ops=[post.binary("add", y)], out=x),
    "src0": lambda x, y: dt.binary(x, y, "add", scales=(2, 1), out=x),
    "src1": lambda x, y: dt.binary(y, x, "add", scales=(1, 2), out=x),
    "both": lambda x, y: dt.binary(x, x, "add", post_ops=[post.sum(y)], out=x),
    "two sums": lambda x, y: dt.eltwise(y, "linear", post_ops=[post.sum(x), post.sum(x)], out=x),
    "another view of it": lambda x, y: dt.binary(x[:], y, "add", scales=(2, 1), out=x),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(name, transposed, target):
    x, y = halves(2, 67, 67, device=target.device)
    y = y.T if transposed else y
    expected = 2 * x + y
    IN_PLACE[name](x, y)
    assert torch.equal(x, expected)


def test_interleaved_halves_do_not_overlap(target):
    both = halves(6, 2, 20, device=target.device)
    gate, up = both.unbind(1)
    expected = torch.stack((gate, gate * up), 1)
    dt.binary(gate, up, "mul", out=up)
    assert torch.equal(both, expected)


def test_autograd_sees_a_write(device):
    y = torch.ones(4, device=device, requires_grad=True).exp()
    dt.eltwise(torch.zeros_like(y), "relu", out=y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out_takes_parameters_under_no_grad():
    weight = torch.nn.Parameter(torch.ones(4))
    with torch.no_grad():
        dt.binary(weight, 0.5, "mul", out=weight)
    assert weight.tolist() == [0.5] * 4


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(4, 4)


# Each call gets a 4 x 4 tensor of ones, and must leave it so.
REFUSALS = [
    ("'rleu'; the eltwise algorithms are abs, clip, .* tanh", lambda x: dt.eltwise(x, "rleu", out=x)),
    ("'plus'; the binary algorithms are add, div, .* sub", lambda x: dt.binary(x, x, "plus")),
    ("alg is None", lambda x: dt.eltwise(x, None)),
    ("alg is 3", lambda x: dt.binary(x, x, 3)),
    ("'add'; the eltwise algorithms", lambda x: post.eltwise("add")),
    ("alpha is 2.*; tanh does not use it", lambda x: dt.eltwise(x, "tanh", 2, out=x)),
    ("beta is 1.*; relu does not use it", lambda x: dt.eltwise(x, "relu", 0, 1)),
    ("alpha is None; clip needs", lambda x: dt.eltwise(x, "clip")),
    ("beta is None; pow needs", lambda x: post.eltwise("pow", 1)),
    ("beta is 1.0; clip needs it to be at least alpha, 2", lambda x: dt.eltwise(x, "clip", 2, 1, out=x)),
    ("alpha is nan", lambda x: dt.eltwise(x, "relu", math.nan)),
    ("alpha is '1'; expected a number", lambda x: dt.eltwise(x, "relu", "1")),
    ("alpha is a tensor; expected a number", lambda x: dt.eltwise(x, "relu", x[0, 0])),
    ("alpha has 1329 bits; expected a number that", lambda x: dt.eltwise(x, "relu", 10**400)),
    ("soft_relu divides by it", lambda x: dt.eltwise(x, "softplus", 0)),
    ("src is s8, and exp does not give integers", lambda x: dt.eltwise(x.to(S8), "exp")),
    ("src is None; expected a tensor", lambda x: dt.eltwise(None, "relu")),
    (r"src is \[1.0\]; expected a tensor", lambda x: dt.eltwise([1.0], "relu")),
    ("src is array.*; expected a tensor", lambda x: dt.eltwise(x[0].numpy(), "relu")),
    ("src1 is '1'; expected a tensor or a number", lambda x: dt.binary(x, "1", "add")),
    ("expected a tensor among the operands", lambda x: dt.binary(1, 2, "add")),
    ("at most 64 bits", lambda x: dt.binary(x, 2**64, "add")),
    ("complex64", lambda x: dt.eltwise(x.to(torch.complex64), "abs")),
    ("sparse or nested", lambda x: dt.eltwise(x.to_sparse(), "abs")),
    ("src1 is on meta; expected cpu", lambda x: dt.binary(x, x.to("meta"), "add")),
    (r"src0 has shape \[4, 4\] and src1 has shape \[3\], which do not", lambda x: dt.binary(x, x[0, :3], "add")),
    ("does not promote", lambda x: dt.binary(x, x.to(torch.float8_e5m2), "add")),
    ("cond is None; expected a tensor", lambda x: dt.binary(x, x, "select")),
    ("cond is True; expected a tensor", lambda x: dt.binary(x, x, "select", cond=True)),
    ("only select takes one, not add", lambda x: dt.binary(x, x, "add", cond=x)),
    ("only select takes one, not mul", lambda x: post.binary("mul", x, cond=x)),
    ("scales is 2; expected two numbers", lambda x: dt.binary(x, x, "add", scales=2)),
    (r"scales\[0\] is a tensor; expected a number", lambda x: dt.binary(x, x, "add", scales=(x[0], x[0]))),
    ("out_dtype is 'f33'; expected one of f16", lambda x: dt.eltwise(x, "relu", out_dtype="f33")),
    ("33 entries; the limit is 32", lambda x: dt.eltwise(x, "exp", post_ops=[post.eltwise("exp")] * 33, out=x)),
    ("expected a list of entries made by dnnl_torch.post", lambda x: dt.eltwise(x, "exp", post_ops=["relu"])),
    (r"post_ops\[0\] .* does not broadcast to \[4\]", lambda x: dt.eltwise(x[0], "exp", post_ops=[post.sum(x)])),
    ("only grouped_gemm has groups", lambda x: dt.eltwise(x, "exp", post_ops=[post.binary("mul", x, per_group=True)])),
    ("old is 1; expected a tensor", lambda x: post.sum(1)),
    ("scale is None; expected a number", lambda x: post.sum(x, None)),
    ("weights is 0.5; expected a tensor", lambda x: post.prelu(0.5)),
    ("other has 1329 bits; expected a number that", lambda x: post.binary("add", 10**400)),
    ("takes 1 of post_operands, and 0 are left", lambda x: torch.ops.dnnl_torch.eltwise(x, "exp", post_ops="mul")),
    ("1 more tensors than", lambda x: torch.ops.dnnl_torch.eltwise(x, "exp", post_operands=[x])),
    ("expected two for each", lambda x: torch.ops.dnnl_torch.eltwise(x, "exp", post_ops="exp", post_params=[0])),
    ("out is 0; expected a tensor", lambda x: dt.eltwise(x, "exp", out=0)),
    (r"out has shape \[4, 4\]; expected the result's, \[4\]", lambda x: dt.eltwise(torch.ones(4), "exp", out=x)),
    ("out_dtype is bf16; expected out's type, f32", lambda x: dt.eltwise(x, "exp", out_dtype=BF16, out=x)),
    ("out overlaps src;", lambda x: dt.eltwise(x[:3], "exp", out=x[1:])),
    ("out overlaps src0", lambda x: dt.binary(x.T, 1, "add", out=x)),
    ("out overlaps src1", lambda x: dt.binary(x, x[0], "add", out=x)),
    ("out overlaps src;", lambda x: dt.eltwise(x.view(BF16)[:, :4], "exp", out=x)),
    ("out overlaps src;", lambda x: dt.eltwise(torch.from_numpy(x.numpy()[1:]), "exp", out=x[:3])),
    ("out overlaps tensor 0 of post_ops", lambda x: dt.eltwise(x, "exp", post_ops=[post.prelu(x[1])], out=x)),
    ("overlaps itself", lambda x: dt.eltwise(torch.ones(4, 4), "exp", out=x[0].expand(4, 4))),
    ("overlaps itself", lambda x: dt.eltwise(torch.ones(3, 3), "exp", out=x.as_strided((3, 3), (2, 1)))),
    ("an input requires grad", lambda x: dt.eltwise(x.clone().requires_grad_(), "exp", out=x)),
    ("out requires grad", lambda x: dt.eltwise(x, "exp", out=x.detach().requires_grad_())),
    ("made under inference_mode", lambda x: dt.eltwise(x, "exp", out=inference_tensor())),
    ("src has scales or compensation", lambda x: dt.eltwise(dt.quantize(x[None], "int8"), "exp")),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS, ids=[message for message, _ in REFUSALS])
def test_refusals_name_the_cause_and_write_nothing(message, call):
    x = torch.ones(4, 4)
    with pytest.raises(dt.InvalidArguments, match=message):
        call(x)
    assert x.tolist() == [[1] * 4] * 4
    assert x._version == 0


def test_a_warm_call_is_refused_like_a_cold_one(device):
    x, y = torch.ones(2, 12, device=device)
    with torch.inference_mode():
        frozen = torch.ones(8, device=device)
        dt.eltwise(y[:8], "exp", out=frozen)
    for out in (x[:8], x[:8], y[:8]):
        dt.eltwise(y[:8], "exp", out=out)
    assert x._version == 3
    for message, src, out in [
        ("out overlaps src", x[:8], x[4:]),
        ("out overlaps src", x[4:], x[:8]),
        ("made under inference_mode", y[:8], frozen),
        ("an input requires grad", y[:8].detach().requires_grad_(), x[:8]),
        ("out requires grad", y[:8], x[:8].detach().requires_grad_()),
        ("out has shape", y[:8], x[:4]),
    ]:
        with pytest.raises(dt.InvalidArguments, match=message):
            dt.eltwise(src, "exp", out=out)
    assert x._version == 3


def test_a_warm_call_tells_apart_what_python_finds_equal(device):
    x, whole = torch.ones(4, device=device), torch.ones(4, dtype=S8, device=device)
    for zero in (0.0, -0.0, 0.0):
        results = [
            dt.binary(x, zero, "div"),
            dt.binary(x, x, "div", scales=(1, zero)),
            dt.eltwise(x, "abs", post_ops=[post.binary("div", zero)]),
        ]
        assert [each[0].item() for each in results] == [math.copysign(math.inf, zero)] * 3
    assert [dt.binary(whole, one, "add").dtype for one in (1.0, 1, 1.0)] == [F32, S8, F32]


def test_a_warm_call_sees_a_lazy_negation_and_a_new_need_for_a_gradient(device):
    x = torch.ones(4, device=device)
    assert [dt.eltwise(each, "linear")[0].item() for each in (x, x, x._neg_view())] == [1, 1, -1]
    with torch.no_grad():
        assert not dt.eltwise(x.requires_grad_(), "linear").requires_grad
    assert dt.eltwise(x, "linear").requires_grad


def unpacked(tensor):
    return dt.reorder(tensor, out_dtype=F32)


@pytest.mark.parametrize("tag", ["aBcd8b", "aBcd16b", "ABcd4b2a2b"])
def test_packed_keeps_its_tag_and_its_padding_stays_zero(tag, target):
    x = halves(3, 17, 2, 5, device=target.device)
    actual = dt.eltwise(dt.reorder(x, tag), "exp")
    assert (type(actual), actual.tag, actual.shape) == (dt.Packed, tag, x.shape)
    assert_about(unpacked(actual), x.cpu().double().exp())
    assert actual.buffer.view(F32).count_nonzero() == x.numel()


def test_packed_and_ordinary_operands_mix(target):
    x, y = halves(2, 3, 17, 5, device=target.device)
    bias, first, second = y[0, :, :1], dt.reorder(x, "aBc8b"), dt.reorder(y, "aBc16b", out_dtype="bf16")
    actual = dt.binary(first, second, "mul", post_ops=[post.binary("add", bias), post.sum(second)])
    assert (actual.tag, actual.data_type) == ("aBc8b", "f32")
    assert torch.equal(unpacked(actual), x * y + bias + y)
    assert torch.equal(dt.binary(x, second, "sub"), x - y)
    assert torch.equal(unpacked(dt.binary(3, first, "sub")), 3 - x)
    assert torch.equal(unpacked(dt.binary(first, 3, "sub")), x - 3)


def test_a_packed_out_gets_zeros_in_its_padding(target):
    x = halves(2, 5, 3, device=target.device)
    out = dt.reorder(x, "aBc4b")
    out.buffer.fill_(0xA5)
    assert dt.eltwise(x, "linear", 1, 7, out=out) is out
    dt.binary(out, out, "add", out=out)
    assert torch.equal(out.buffer, dt.reorder(2 * x + 14, "aBc4b").buffer)


def test_four_bit_values(device):
    x = torch.arange(-7.0, 8, device=device).view(3, 5)
    nibbles = dt.eltwise(x, "linear", 2, out_dtype="s4")
    assert torch.equal(unpacked(nibbles), (2 * x).clamp(-8, 7))
    assert dt.eltwise(nibbles, "abs").data_type == "s4"
    assert torch.equal(dt.binary(nibbles, x, "sub"), (2 * x).clamp(-8, 7) - x)


def test_an_ordinary_operand_gets_its_gradient_beside_a_packed_one(device):
    x, weights = halves(2, 3, 9, device=device)
    (grad,) = torch.autograd.grad(dt.binary(x.requires_grad_(), dt.reorder(weights, "aB4b"), "mul").sum(), x)
    assert torch.equal(grad, weights)
