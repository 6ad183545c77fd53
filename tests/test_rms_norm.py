"""rms_norm on every family, against float64."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import dnnl_torch as dt

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def assert_rounded(actual, exact):
    """Within one rounding of its type, and the error of f32 sums."""
    largest = exact.nan_to_num(0).abs().max().item() if exact.numel() else 0
    rtol = 0.51 * torch.finfo(actual.dtype).eps
    assert_close(actual.double(), exact, rtol=rtol, atol=2e-6 * largest + 1e-7, equal_nan=True)


def check(src, weight=None, residual=None, eps=1e-5, trains_weight=True):
    """The results and every gradient. The results' gradients lie in the reverse order of leading dimensions."""
    inputs = [tensor.requires_grad_() for tensor in (src, residual) if tensor is not None]
    trained = [weight.requires_grad_()] if weight is not None and trains_weight else []
    total = (src if residual is None else src + residual).detach()
    results = dt.rms_norm(src, weight, eps, residual=residual)
    results = [results] if residual is None else list(results)
    assert all(result.dtype == total.dtype and result.is_contiguous() for result in results)
    assert residual is None or torch.equal(results[1], total)

    x = total.double().requires_grad_()
    gain = (x.new_ones(x.shape[-1]) if weight is None else weight.detach().double()).requires_grad_()
    exact = [functional.rms_norm(x, x.shape[-1:], gain, eps), x][: len(results)]
    assert_rounded(results[0], exact[0])
    order = (*reversed(range(x.ndim - 1)), -1)
    grads = [torch.randn_like(total).permute(order).contiguous().permute(order) for _ in results]
    of_x, of_gain = torch.autograd.grad(exact, (x, gain), [grad.double() for grad in grads])
    gradients = torch.autograd.grad(results, inputs + trained, grads)
    for gradient, true in zip(gradients, [of_x] * len(inputs) + [of_gain] * len(trained), strict=True):
        assert_rounded(gradient, true)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("shape", [(1, 2048), (3, 7168), (2, 35, 128), (5, 77), (3,), (4, 1)], ids=str)
def test_values_and_gradients(target, shape, dtype):
    src, residual = torch.randn(2, *shape, device=target.device).to(dtype) * 3
    check(src, torch.randn(shape[-1], device=target.device).to(dtype), residual, eps=0.5)


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("weight", ["none", "frozen", "trained"])
def test_optional_operands(target, weight, has_residual):
    src, residual = torch.randn(2, 19, 96, device=target.device)
    gain = None if weight == "none" else torch.randn(96, device=target.device)
    check(src, gain, residual if has_residual else None, eps=0, trains_weight=weight == "trained")


@pytest.mark.parametrize("types", [(F16, F32, F32), (F32, F16, F16), (F16, F32, F16), (BF16, F32, F16)], ids=str)
def test_mixed_types(target, types):
    shapes = (5, 72), (72,), (5, 72)
    check(*(torch.randn(shape, device=target.device).to(dtype) for shape, dtype in zip(shapes, types, strict=True)))


VIEWS = {  # Each with whether kernels need a copy of it.
    "heads of a projection": (lambda new: new(2, 5, 7 * 32)[..., :96].unflatten(-1, (3, 32)), False),
    "heads first": (lambda new: new(2, 5, 3, 32).transpose(1, 2), False),
    "last tokens": (lambda new: new(3, 5, 32)[:, -1:], False),
    "repeated": (lambda new: new(3, 1, 32).expand(3, 4, 32), False),
    "unaligned": (lambda new: new(4, 35)[:, 1:33], False),
    "transposed": (lambda new: new(32, 6).T, True),
    "four levels": (lambda new: new(2, 3, 2, 3, 32).permute(3, 2, 1, 0, 4), True),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(target, name):
    view, is_copied = VIEWS[name]
    src, weight = view(lambda *shape: torch.randn(shape, device=target.device)), torch.randn(32, device=target.device)
    explanation = dt.explain(dt.rms_norm, src, weight)
    if target.family != "ref":
        assert explanation.impl == f"{target.family}:rows"
        assert [kernel.name for kernel in explanation.kernels] == ["contiguous"] * is_copied + ["normalize_rows"]
    check(src, weight, torch.randn(src.shape, device=target.device))


def test_a_strided_weight_and_a_broadcast_gradient(target):
    src, weight = torch.randn(4, 24, device=target.device), torch.randn(48, device=target.device)[::2]
    check(src, weight)
    exact = functional.rms_norm(x := src.double(), (24,), weight.double(), 1e-6)
    assert_rounded(torch.autograd.grad(dt.rms_norm(src, weight).sum(), src)[0], torch.autograd.grad(exact.sum(), x)[0])


def test_many_rows_give_the_same_bits_on_any_number_of_threads(target):
    src = torch.randn(30 if target.interpreted else 1500, 1030, device=target.device)
    weight, grad, threads = torch.randn_like(src[0]), torch.randn_like(src), torch.get_num_threads()
    check(src, weight)
    runs = []
    try:
        for count in (threads, threads) if target.family == "ref" else (1, 3):
            torch.set_num_threads(count)
            runs.append((result := dt.rms_norm(src, weight), *torch.autograd.grad(result, (src, weight), grad)))
    finally:
        torch.set_num_threads(threads)
    assert_close(*runs, rtol=0, atol=0)


def test_a_bad_row_spoils_only_itself(target):
    src = torch.randn(5, 40, device=target.device)
    expected = dt.rms_norm(src)
    src[1, 39], src[2, 0], src[3] = math.nan, math.inf, 0
    result = dt.rms_norm(src)
    assert torch.equal(result[::4], expected[::4])
    assert result[1].isnan().all() and result[2, 0].isnan() and not result[3].any()


def test_squares_do_not_overflow_float16(target):
    check(torch.full((2, 64), 60000, dtype=F16, device=target.device))


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)], ids=str)
def test_nothing_to_normalize(target, shape):
    src, weight = (torch.ones(size, device=target.device, requires_grad=True) for size in (shape, shape[-1]))
    gradients = torch.autograd.grad(dt.rms_norm(src, weight).sum(), (src, weight))
    assert gradients[0].shape == shape and torch.equal(gradients[1], torch.zeros_like(weight))


def test_either_result_may_go_unused(device):
    src, residual = torch.randn(2, 3, 8, device=device, dtype=torch.float64).requires_grad_()
    for used in range(2):
        assert torch.autograd.gradcheck(lambda x, r, i=used: dt.rms_norm(x, residual=r)[i], (src, residual))


def test_autocast_leaves_the_types_alone(device):
    src, residual, weight = torch.randn(3, 8, device=device)
    with torch.autocast(device.type, BF16):
        results = dt.rms_norm(src.bfloat16(), weight), *dt.rms_norm(src.bfloat16(), weight, residual=residual)
    assert [result.dtype for result in results] == [BF16, F32, F32]
    assert torch.equal(results[1], dt.rms_norm(src.bfloat16() + residual, weight))


def test_the_registered_operators():
    src, residual, weight = torch.randn(3, 8)
    assert torch.equal(torch.ops.dnnl_torch.rms_norm(src, weight), dt.rms_norm(src, weight))
    assert_close(torch.ops.dnnl_torch.add_rms_norm(src, residual, eps=2), dt.rms_norm(src, None, 2, residual=residual))


X = torch.ones(2, 8)
REFUSED = {
    r"src has shape \[\]": lambda: dt.rms_norm(X[0, 0]),
    "src has type s64": lambda: dt.rms_norm(X.long()),
    r"weight has shape \[1, 8\]; expected \[N\] = \[8\]": lambda: dt.rms_norm(X, X[:1]),
    "weight is a list; expected a tensor": lambda: dt.rms_norm(X, (8,)),
    "weight is on meta": lambda: dt.rms_norm(X, X[0].to("meta")),
    r"residual has shape \[8\]": lambda: dt.rms_norm(X, residual=X[0]),
    "eps is -1; expected 0 or more": lambda: dt.rms_norm(X, eps=-1),
    "eps is nan": lambda: dt.rms_norm(X, eps=math.nan),
    "eps is None": lambda: dt.rms_norm(X, eps=None),
    "eps is a tensor": lambda: dt.rms_norm(X, None, X),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(dt.InvalidArguments, match=message):
        REFUSED[message]()
