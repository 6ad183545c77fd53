"""eltwise's values and derivatives, on every implementation."""

import math

import pytest
import torch
import torch.nn.functional as F

import dnnl_torch as dt
from tests.elementwise import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FLOATS,
    INTEGERS,
    S8,
    S32,
    accuracy_case,
    assert_about,
    assert_accurate,
    assert_rounded,
    halves,
    thoroughly,
)
from tests.products import EMULATED, name_of
from tools.accuracy import SETTINGS, USUAL, Setting, true_value

pytestmark = pytest.mark.sampled(5)

NAN, INF = math.nan, math.inf


@thoroughly
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_every_value_is_within_the_published_error(setting, dtype, thorough, target):
    thinned = target.interpreted or EMULATED
    if thorough and not thinned:
        pytest.skip("the quick test has taken every value")
    if thinned and not thorough and dtype is not F32 and setting.alg != "swish":
        pytest.skip("left to the thorough test")
    x, expected = accuracy_case(setting, dtype, thinned and not thorough)
    actual = dt.eltwise(x.to(target.device), *setting)
    assert actual.dtype is dtype
    assert_accurate(x, actual, expected, setting.alg)


def derivative_case(setting, dtype, device):
    kinks = torch.tensor([0.0, -2.0, 3.0, 1.0, 1.5, -3.0] if setting.alpha != 1 / 6 else [0.0, 1.0])
    x = torch.cat((kinks, 3 * torch.randn(250), torch.tensor([-80.0, -30.0, -9.0, 9.0, 30.0, 80.0]))).to(dtype)
    if setting.alg in ("log", "sqrt") or setting.beta % 1 or (setting.alg == "pow" and setting.beta < 0):
        x = x if setting.alg.startswith("hard") else x.abs() + 0.125
    grad, wide = halves(len(x), dtype=dtype), x.double().requires_grad_()
    (expected,) = torch.autograd.grad(true_value(wide, *setting), wide, grad.double())
    return x.to(device).requires_grad_(), grad.to(device), expected


@pytest.mark.sampled(1)
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_derivatives(setting, target):
    if target.interpreted and setting not in USUAL:
        pytest.skip("one setting of each algorithm will do")
    x, grad, expected = derivative_case(setting, F32, target.device)
    assert_about(*torch.autograd.grad(dt.eltwise(x, *setting), x, grad), expected)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)
@pytest.mark.parametrize("setting", USUAL, ids=str)
def test_derivatives_in_16_bits(setting, dtype, target):
    if target.interpreted and setting.alg not in ("relu", "swish"):
        pytest.skip("the formulas are those of f32")
    x, grad, expected = derivative_case(setting, dtype, target.device)
    live = x.detach().cpu().abs() < 10
    (actual,) = torch.autograd.grad(dt.eltwise(x, *setting), x, grad)
    from_rounded_output = setting.alg in ("exp", "logistic", "sqrt", "tanh")
    assert actual.dtype is dtype
    assert_about(actual.cpu()[live], expected[live], 3 * torch.finfo(dtype).eps if from_rounded_output else 1e-5)


LIMITS = {  # The derivative at -inf and at +inf.
    Setting("elu", 1): (0, 1),
    Setting("exp"): (0, INF),
    Setting("gelu_erf"): (0, 1),
    Setting("gelu_tanh"): (0, 1),
    Setting("hardswish", 0.25, 0.5): (0, 1),
    Setting("logistic"): (0, 0),
    Setting("mish"): (0, 1),
    Setting("soft_relu", 1): (0, 1),
    Setting("swish", 1): (0, 1),
    Setting("swish", -2): (1, 0),
    Setting("tanh"): (0, 0),
}


@pytest.mark.parametrize("setting", LIMITS, ids=str)
def test_derivatives_reach_their_limits(setting, target):
    x = torch.tensor([-INF, -3e38, -1e15, 1e15, 3e38, INF], device=target.device, requires_grad=True)
    (actual,) = torch.autograd.grad(dt.eltwise(x, *setting), x, torch.ones_like(x))
    assert_about(actual, torch.tensor(LIMITS[setting], dtype=F64).repeat_interleave(3), 1e-6)


@pytest.mark.parametrize("setting", USUAL, ids=str)
def test_nan_stays_nan_and_spares_its_neighbour(setting, target):
    x = torch.tensor([NAN, 1.0, -NAN, 2.0], device=target.device)
    actual = dt.eltwise(x, *setting)
    assert actual.isnan().tolist() == [True, False, True, False]
    assert_about(actual, true_value(x, *setting))


@pytest.mark.parametrize("alg", ["gelu_erf", "gelu_tanh", "hardswish", "mish", "relu", "soft_relu", "swish"])
def test_rectifiers_reach_their_limits(alg, target):
    assert dt.eltwise(torch.tensor([-INF, INF], device=target.device), alg).tolist() == [0, INF]


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
@pytest.mark.parametrize("setting", [("relu",), ("relu", 0.5), ("relu", -2), ("linear", 1.5, 100), ("clip", -2.5, 3.5)])
def test_integers_round_to_even_and_saturate(setting, dtype, target):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.cat((torch.arange(max(low, -300), min(high, 300)), torch.tensor([low, high]))).to(dtype)
    actual = dt.eltwise(x.to(target.device), *setting)
    assert actual.dtype is dtype
    assert_rounded(actual, true_value(x.float(), *setting).float().double())


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, E4M3, E5M2, F64, torch.bool, torch.int16], ids=name_of)
def test_any_output_type_is_one_rounding(dtype, target):
    edges = [0.5, 1.5, 2.5, 1.0626, 1 + 2**-8, 1 + 3 * 2**-8, 127.5, 255.5, 464, 465, 61440, 65520, 2**31, 3e38, INF]
    x = torch.tensor([0.0, NAN, *edges, *(-edge for edge in edges)])
    actual = dt.eltwise(x.to(target.device), "linear", out_dtype=dtype)
    assert actual.dtype is dtype
    assert_rounded(actual, x.double())


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, E4M3, E5M2, torch.bool, torch.int16], ids=name_of)
def test_any_input_type_is_widened(dtype, target):
    x = halves(70, dtype=dtype, device=target.device)
    assert_about(dt.eltwise(x, "tanh", out_dtype="f32"), true_value(x, "tanh"))


@pytest.mark.parametrize("setting", USUAL, ids=str)
def test_float64_computes_in_float64(setting, device):
    x = torch.rand(50, dtype=F64) * 2 + 0.1
    setting = setting._replace(alpha=0.25) if setting.alpha == 1 / 6 else setting
    assert_about(dt.eltwise(x.to(device), *setting), true_value(x, *setting), 1e-14)


PYTORCH = {
    "elu": F.elu,
    "gelu": F.gelu,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "leaky_relu": F.leaky_relu,
    "linear": torch.clone,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softplus": F.softplus,
    "SiLU": F.silu,
    " Eltwise_GELU_erf\r\n": F.gelu,
}


@pytest.mark.parametrize("name", PYTORCH, ids=str.strip)
def test_names_and_defaults_are_pytorchs(name, device):
    x = 3 * torch.randn(40, device=device)
    torch.testing.assert_close(dt.eltwise(x, name), PYTORCH[name](x))
    torch.testing.assert_close(torch.ops.dnnl_torch.eltwise(x, name), PYTORCH[name](x))


def test_a_changed_alpha_takes_effect(target):
    x = torch.tensor([-4.0, 4.0], device=target.device)
    assert [dt.eltwise(x, "relu", alpha).tolist() for alpha in (0, 0.5, 1, 0)] == [[0, 4], [-2, 4], [-4, 4], [0, 4]]


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=name_of)
def test_every_family_takes_the_common_types(dtype, target):
    x, chain = halves(5, 5, dtype=dtype, device=target.device), [dt.post.prelu(halves(5, device=target.device))]
    calls = [(dt.eltwise, x, "relu"), (dt.binary, x, x[0], "add"), (dt.binary, x.T, x.T.contiguous(), "div")]
    try:
        chosen = [dt.explain(*call, post_ops=ops).impl for call in calls for ops in ((), chain)]
    except dt.Unimplemented as declined:
        pytest.fail(str(declined))
    assert {name.partition(":")[0] for name in chosen} == {target.family}


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(target):
    if target.interpreted or target.family == "ref" or EMULATED:
        pytest.skip("too slow or too large there")
    x = torch.zeros(2**31 + 1, dtype=S8, device=target.device)
    x[-1] = 5
    dt.eltwise(x, "linear", 1, 1, out=x)
    assert (x[:-1].min().item(), x[:-1].max().item(), x[-1].item()) == (1, 1, 6)


def test_rows_more_than_2_to_the_31_elements_apart(target):
    rows = torch.empty(2**31 + 40, dtype=S8, device=target.device).as_strided((3, 40), (2**30, 1))  # Mostly untouched.
    rows.copy_(values := halves(3, 40, dtype=S8))
    assert_rounded(dt.eltwise(rows, "linear", 1, 1, out_dtype=S32), values.double() + 1)
    assert_rounded(dt.eltwise(rows.T, "linear", 1, 2, out=rows.T), values.T.double() + 2)
