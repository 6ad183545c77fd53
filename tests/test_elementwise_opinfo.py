"""eltwise and binary on the reference inputs of PyTorch's own test suite, against PyTorch in float64."""

import functools

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from tests import opinfo
from tests.elementwise import BF16, F16, F32, INTEGERS, assert_about, thoroughly
from tests.products import EMULATED, name_of
from tests.targets import BEST

pytestmark = pytest.mark.sampled(5)


def eltwise(*setting):
    return lambda x: dt.eltwise(x, *setting)


def binary(alg):
    return lambda a, b, alpha=1: dt.binary(a, b, alg, scales=(1, alpha))


def prelu(x, weight):
    by_channel = weight.reshape(-1, *[1] * (x.ndim - 2)) if x.ndim else weight.reshape(())
    return dt.eltwise(x, "linear", post_ops=[post.prelu(by_channel)])


OURS = {  # By OpInfo's name, and with the arguments of PyTorch's function.
    **{name: eltwise(name) for name in ("abs", "exp", "log", "round", "sigmoid", "sqrt", "square", "tanh")},
    **{f"nn.functional.{name}": eltwise(name) for name in ("hardsigmoid", "hardswish", "mish", "relu", "silu")},
    "neg": eltwise("linear", -1),
    "reciprocal": eltwise("pow", 1, -1),
    "rsqrt": eltwise("pow", 1, -0.5),
    "nn.functional.elu": lambda x, alpha=None: dt.eltwise(x, "elu", alpha),
    "nn.functional.gelu": lambda x, approximate: dt.eltwise(x, "gelu_tanh" if approximate == "tanh" else "gelu"),
    "nn.functional.hardtanh": lambda x, min_val=-1, max_val=1: dt.eltwise(x, "clip_v2", min_val, max_val),
    "nn.functional.leaky_relu": lambda x, negative_slope=None, inplace=False: dt.eltwise(
        x, "leaky_relu", negative_slope
    ),
    "nn.functional.logsigmoid": eltwise("soft_relu", -1),
    "nn.functional.prelu": prelu,
    "nn.functional.relu6": eltwise("clip", 0, 6),
    "nn.functional.softplus": lambda x, beta=1: dt.eltwise(x, "softplus", beta),
    **{name: binary(name) for name in ("add", "sub", "mul", "ge", "gt", "le", "lt", "eq", "ne")},
    "div.no_rounding_mode": binary("div"),
    "maximum": binary("max"),
    "minimum": binary("min"),
    "where": lambda a, cond, b: dt.binary(a, b, "select", cond=cond),
}
ON_INTEGERS = ("add", "sub", "mul", "ge", "eq", "div.no_rounding_mode", "maximum", "minimum", "nn.functional.relu")


def widened(value):
    if not torch.is_tensor(value):
        return value
    return value.cpu() if value.dtype is torch.bool else value.cpu().double()


@functools.cache
def small_inputs(name, device, dtype):
    return opinfo.reference_inputs(name, device, dtype, 2000)


def check(name, dtype, thorough, target):
    costly = target.family == "triton" or EMULATED
    if not thorough and (costly or target != BEST or dtype not in (F32, torch.int8)):
        pytest.skip("left to the thorough test")
    whole = thorough and not costly and target == BEST
    samples = (opinfo.reference_inputs if whole else small_inputs)(name, target.device, dtype)
    assert samples
    for sample in samples[:: 4 if costly else 1]:
        arguments, options = opinfo.arguments(sample), {k: v for k, v in sample.kwargs.items() if k != "threshold"}
        numbers = [each for each in arguments if not torch.is_tensor(each)]
        if len(numbers) == len(arguments) or any(isinstance(each, complex) for each in numbers):
            continue
        actual = OURS[name](*arguments, **options)
        expected = opinfo.database()[name](*map(widened, arguments), **{k: widened(v) for k, v in options.items()})
        if name.startswith("nn."):  # At an infinity PyTorch may give NaN, where we give the limit.
            limit = sample.input.cpu().isinf() & expected.isnan()
            expected = torch.where(limit, actual.cpu().double(), expected)
        assert_about(actual, expected.double(), 1e-5 * actual.is_floating_point())


@thoroughly
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=name_of)
@pytest.mark.parametrize("name", OURS)
def test_floats(name, dtype, thorough, target):
    if thorough and dtype is not F32 and (target != BEST or target.family == "triton") and name not in ON_INTEGERS:
        pytest.skip("16-bit inputs are tested exhaustively")
    check(name, dtype, thorough, target)


@thoroughly
@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integers_saturate_where_pytorchs_wrap(name, dtype, thorough, target):
    check(name, dtype, thorough, target)
