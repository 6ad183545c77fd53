"""The rotary embedding and its gradients against float64, on every family."""

import pytest
import torch
from torch.testing import assert_close

import dnnl_torch as dt
from dnnl_torch.ops.rotate import rotate
from tests.attention import new_rotation, rotated

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16

SHAPES = {
    "whole": {"channels": 128, "heads": 9, "key_heads": 2},
    "partial": {"channels": 80, "width": 20},
    "half tables": {"channels": 96, "width": 48, "tokens": 19},
    "odd": {"channels": 7, "width": 2, "tokens": 1},
    "wide": {"channels": 256, "width": 192, "sequences": 1},
}


def check(q, k, cos, sin, half_tables=False):
    """Results and gradients are float64's, rounded once."""
    ours = [x.detach().requires_grad_() for x in (q, k)]
    wide = [x.detach().cpu().double().requires_grad_() for x in (q, k)]
    results = rotate(*ours, cos, sin, half_tables=half_tables)
    expected = [rotated(x, cos[:, None], sin[:, None], half_tables) for x in wide]
    grads = [torch.randn(result.shape).to(result) for result in results]
    torch.autograd.backward([*results, *expected], grads + [grad.cpu().double() for grad in grads])
    for found, true in zip([*results, *(x.grad for x in ours)], [*expected, *(x.grad for x in wide)], strict=True):
        assert_close(found.cpu().double(), true, rtol=torch.finfo(found.dtype).eps * 0.51, atol=1e-6)
    return results


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_values_and_gradients(target, shape, dtype):
    if target.interpreted and dtype is BF16:
        pytest.skip("Triton's interpreter gets bf16 wrong")
    inputs = new_rotation(**SHAPES[shape], dtype=dtype, device=target.device)
    try:
        assert dt.explain(rotate, *inputs).impl.startswith(target.family)
    except dt.Unimplemented as declined:
        pytest.fail(str(declined))
    q, _ = check(*inputs, half_tables=shape == "half tables")
    assert q.dtype is dtype and q.transpose(1, 2).is_contiguous()


def test_any_strides_and_one_table_for_all_sequences(target):
    q, k, cos, sin = new_rotation(channels=34, width=32, device=target.device)
    check(q[..., 1:], k.mT.contiguous().mT[..., 1:], cos[:1], sin[:1].mT.contiguous().mT)
    check(q[:, :1].expand_as(q), k[..., :1].expand_as(k), cos[..., ::2], sin[..., 16:])


@pytest.mark.parametrize("empty", ["sequences", "tokens", "heads", "key_heads"])
def test_a_size_of_zero(target, empty):
    check(*new_rotation(**{empty: 0}, device=target.device))


def test_types_promote_as_in_the_formula_with_or_without_autocast(target):
    q, k, cos, sin = new_rotation(device=target.device)
    plain = check(q.half(), k, cos, sin)
    with torch.autocast(target.device, F16):
        assert_close(rotate(q.half(), k, cos, sin), plain, rtol=0, atol=0)
    assert [x.dtype for x in (*plain, *check(q.half(), k, cos.half(), sin.half()))] == [F32, F32, F16, F32]


@pytest.mark.parametrize("half_tables", [False, True])
def test_gradients_of_the_tables_and_of_one_result_alone(half_tables):
    q, k, cos, sin = new_rotation(tokens=2, heads=2, channels=5, width=2, dtype=torch.float64)
    inputs = [x.requires_grad_() for x in (q, k, cos[:1], sin[:1])]
    for checker in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert checker(lambda *given: rotate(*given, half_tables=half_tables), inputs, fast_mode=True)


REFUSALS = {
    "q has shape": lambda q, k, cos, sin: (q[0], k, cos, sin),
    "k has shape": lambda q, k, cos, sin: (q, k[:, :, 1:], cos, sin),
    "k has type s32": lambda q, k, cos, sin: (q, k.int(), cos, sin),
    "cos is None": lambda q, k, cos, sin: (q, k, None, sin),
    r"expected \[2 or 1, 5, R\]": lambda q, k, cos, sin: (q, k, cos[0], sin[0]),
    "expected an even width from 2 to 32": lambda q, k, cos, sin: (q, k, cos[..., 1:], sin[..., 1:]),
    "expected an even width from 2 to 30": lambda q, k, cos, sin: (q[..., 2:], k[..., 2:], cos, sin),
    "sin has shape": lambda q, k, cos, sin: (q, k, cos, sin[:1]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(dt.InvalidArguments, match=message):
        rotate(*REFUSALS[message](*new_rotation()))
