"""Operands and chains for eltwise and binary, and their true values in float64.

A chain is a list of tuples: (eltwise algorithm, alpha, beta), (binary algorithm, other), ("select", other, cond),
("sum", old, scale, zero point) or ("prelu", weights).
"""

import functools
import operator

import pytest
import torch

from dnnl_torch import post
from tools import accuracy

F32, BF16, F16 = FLOATS = (torch.float32, torch.bfloat16, torch.float16)
S32, S8, U8 = INTEGERS = (torch.int32, torch.int8, torch.uint8)
F64, E4M3, E5M2 = torch.float64, torch.float8_e4m3fn, torch.float8_e5m2

COMPARISONS = {name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")}
ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
BINARY = {**ARITHMETIC, "min": torch.minimum, "max": torch.maximum, **COMPARISONS}

thoroughly = pytest.mark.parametrize(
    "thorough", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["quick", "thorough"]
)


def halves(*shape, dtype=F32, device="cpu"):
    """Small multiples of a half, or small integers, on which f32 arithmetic is exact."""
    if dtype is torch.bool:
        return torch.rand(shape).to(device) < 0.5
    values = torch.randint(0 if dtype is U8 else -6, 7, shape)
    return (values / 2 if dtype.is_floating_point else values).to(dtype).to(device)


def in_order(tensor, order):
    """The same values, with the dimensions laid in `order`, slowest first."""
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def post_ops(chain):
    def entry(name, *arguments):
        if name in accuracy.FORMULAS:
            return post.eltwise(name, *arguments)
        if name in ("sum", "prelu"):
            return getattr(post, name)(*arguments)
        return post.binary(name, arguments[0], cond=arguments[1] if name == "select" else None)

    return [entry(*link) for link in chain]


def _wide(value):
    return value.cpu().double() if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=F64)


def true_chain(r, chain):
    r = _wide(r)
    for name, *arguments in chain:
        if name in accuracy.FORMULAS:
            r = accuracy.true_value(r, name, *arguments)
            continue
        other, *rest = map(_wide, arguments)
        if name == "sum":
            r = r + rest[0] * (other - rest[1])
        elif name == "prelu":
            r = torch.where(r > 0, r, r * other)
        elif name == "select":
            r = torch.where(rest[0] != 0, r, other)
        else:
            r = BINARY[name](r, other).double()
    return r


def rounded(values, dtype):
    """The one rounding of float64 values."""
    if dtype is E4M3:
        values = values.clamp(-448, 448)
    elif not (dtype.is_floating_point or dtype is torch.bool):
        values = values.nan_to_num(0).round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return values.to(dtype)


def assert_rounded(actual, expected):
    """Equal to the true value, rounded once."""
    torch.testing.assert_close(_wide(actual), rounded(expected, actual.dtype).double(), rtol=0, atol=0, equal_nan=True)


def assert_about(actual, expected, slack=1e-5):
    """Between the roundings of two values that lie `slack` * max(1, |expected|) to each side of the true one."""
    assert actual.shape == expected.shape
    got, margin = _wide(actual), slack * expected.abs().nan_to_num(1, 1).clamp(min=1)
    low, high = (rounded(expected + side, actual.dtype).double() for side in (-margin, margin))
    wrong = ~(((low <= got) & (got <= high)) | (got.isnan() & low.isnan()))
    assert not wrong.any(), f"{int(wrong.sum())} wrong: got {got[wrong][:4]}, expected {expected[wrong][:4]}"


def assert_accurate(x, actual, expected, alg):
    """Within the published bounds."""
    ulps, absolute = accuracy.errors(x, actual, expected)
    wrong = ulps > accuracy.ULPS[actual.dtype]
    if alg in accuracy.CANCELLING:
        wrong &= absolute > accuracy.ABSOLUTE
    if wrong.any():
        worst = torch.where(wrong, ulps, 0).argmax()
        at, got, true, off = (each.flatten()[worst].item() for each in (x.cpu(), actual.cpu(), expected, ulps))
        pytest.fail(f"{int(wrong.sum())} wrong: {alg}({at!r}) gave {got!r}, which is {off:.3g} ulp from {true!r}")


@functools.cache
def accuracy_case(setting, dtype, thinned):
    x = accuracy.inputs(dtype)
    if thinned:
        x = torch.cat((x[:12], x[x.isinf()], x[:: len(x) // 1000]))
    return x, accuracy.true_value(x, *setting)
