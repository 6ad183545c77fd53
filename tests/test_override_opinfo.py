"""PyTorch's own test inputs under the override, against PyTorch without it. Run with -s to see the counts."""

import itertools
import math
import re
from collections import Counter

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.overrides.elementwise import RULES
from tests import opinfo
from tests.elementwise import BF16, F32, FLOATS, thoroughly
from tests.products import EMULATED, name_of
from tests.targets import BEST, TARGETS

pytestmark = pytest.mark.sampled(7)

PRODUCTS = {
    **{name: name for name in ("mm", "addmm", "bmm")},
    "addmm.decomposed": "addmm",
    "matmul": "b?mm",
    "nn.functional.linear": "(add)?mm",
}
COVERED = {  # OpInfo's name: the aten operators that should serve it.
    **PRODUCTS,
    **{name: name for name in ("abs", "exp", "log", "neg", "reciprocal", "round", "rsqrt", "sigmoid", "sqrt", "tanh")},
    **{name: name for name in ("add", "sub", "mul", "maximum", "minimum", "eq", "ne", "ge", "gt", "le", "lt", "where")},
    **{f"nn.functional.{name}": name for name in ("elu", "gelu", "hardsigmoid", "hardswish", "hardtanh")},
    **{f"nn.functional.{name}": name for name in ("leaky_relu", "mish", "silu", "softplus")},
    **dict.fromkeys(("bfloat16", "float", "half"), "_to_copy"),
    "clamp": "clamp",
    "div.no_rounding_mode": "div",
    "nn.functional.relu": "clamp_min",
    "nn.functional.relu6": "hardtanh",
    "rsub": "sub",
    "square": "pow",
}
IN_PLACE = {name.partition(".")[0] for name in RULES}
LIMITS = ("gelu", "hardswish", "leaky_relu", "mish", "silu")
"""At an infinity PyTorch may give NaN for these, where we give the limit."""


@pytest.fixture(scope="module")
def counts():
    yield (counts := Counter())
    print("", *(f"{count:7}  {outcome}" for outcome, count in sorted(counts.items())), sep="\n")


def excuse(name, sample):
    """Why a sample may go to PyTorch's kernel."""
    given = [each for each in opinfo.arguments(sample) if each is not None]
    tensors = [each for each in given if torch.is_tensor(each) and (name != "where" or each is not given[1])]
    numbers = [each for each in (*given, *sample.kwargs.values()) if isinstance(each, (int, float, complex))]
    if not all(each.numel() for each in given if torch.is_tensor(each)):
        return "no elements"
    if not tensors or any(each.dtype not in FLOATS for each in tensors):
        return "integer, bool or float64 operands"
    if any(isinstance(each, complex) or each != each for each in numbers) or bool in map(type, given):
        return "a bool, complex or NaN Python number"
    if any(torch.finfo(tensors[0].dtype).max < abs(each) < math.inf for each in numbers):
        return "a Python number beyond the type's range"
    if not torch.is_tensor(given[0]) and name != "sub":
        return "a Python number first"
    if len({each.dtype for each in tensors}) > 1 or len({each.device for each in tensors}) > 1:
        return "mixed types or devices"
    if name in PRODUCTS and (sample.kwargs.get("alpha") == 0 or (name == "matmul" and 1 in (t.ndim for t in tensors))):
        return "not a product of matrices"
    if name == "clamp" and (len(tensors) > 1 or any(map(torch.is_tensor, sample.kwargs.values()))):
        return "tensor bounds, which are another operator"
    if COVERED[name] == "_to_copy" and (getattr(torch, name) is tensors[0].dtype or sample.kwargs):
        return "no cast, or one to another memory format"
    if COVERED[name] in ("_to_copy", "hardtanh") and tensors[0].clone().stride() != tensors[0].stride():
        return "a cast or hardtanh of a tensor with gaps"
    if sample.kwargs.get("threshold", 20) < 20:
        return "softplus with a low threshold"
    if sample.kwargs.get("min_val", -1) > sample.kwargs.get("max_val", 1):
        return "crossed bounds"
    return None


def call(function, sample):
    first, *others = opinfo.arguments(sample)
    return function(first.clone() if sample.kwargs.get("inplace") else first, *others, **sample.kwargs)


def in_place(op):
    return lambda first, *args, **kwargs: op.inplace_variant(first.clone(), *args, **kwargs)


def attempt(function, sample):
    try:
        return call(function, sample)
    except Exception as error:
        return type(error), str(error).splitlines()[0]


def assert_same(name, sample, actual, expected):
    if not torch.is_tensor(expected):
        assert actual == expected
        return
    assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
    if COVERED[name] in LIMITS:
        expected = torch.where(sample.input.isinf() | (expected.isinf() & (sample.input > 1e38)), actual, expected)
    tolerance = {}
    if expected.dtype in FLOATS and expected.numel() and (name in PRODUCTS or expected.dtype is not F32):
        largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if name in PRODUCTS or sample.kwargs else 0
        step = 2 * torch.finfo(expected.dtype).eps + 1e-6
        tolerance = {"rtol": step, "atol": step * largest + 1e-5}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def compare(name, samples, function, counts, kind):
    """Each sample gives PyTorch's result or error. Unless it has an excuse, our kernels gave it."""
    results = [attempt(function, sample) for sample in samples]
    ours = re.compile(rf"{COVERED[name]}_?(\.\w+)?")
    with dt.override() as override:
        for sample, expected in zip(samples, results, strict=True):
            override.served.clear()
            actual = attempt(function, sample)
            served = any(map(ours.fullmatch, override.served))
            reason = excuse(name, sample) if torch.is_tensor(expected) else "PyTorch's error"
            assert served or reason, sample.summary()
            with dt.using("ref"):  # The comparison's own operators go to PyTorch.
                assert_same(name, sample, actual, expected)
            counts[f"served: {kind}" if served else f"passed on: {reason}"] += 1


def require_kernels(name, target):
    if target != BEST or target.family == "ref":
        pytest.skip("the override uses the best family")
    if name not in opinfo.database():
        pytest.skip("not in this version's database")
    if torch.__version__ < (2, 9) and COVERED[name] in ("hardswish", "hardtanh", "where"):
        pytest.skip("this version cannot hand the operator back")


@thoroughly
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("name", COVERED)
def test_sample_and_reference_inputs(name, dtype, thorough, target, counts):
    require_kernels(name, target)
    op = opinfo.database()[name]
    if thorough:
        samples = opinfo.reference_inputs(name, target.device, dtype, 2000 if EMULATED else math.inf)
    elif dtype is not (BF16 if name in (*PRODUCTS, "float") else F32):
        pytest.skip("left to the thorough test")
    else:
        samples = list(op.sample_inputs(target.device, dtype))
    assert samples
    compare(name, samples, op, counts, "forward")
    if op.inplace_variant and f"{COVERED[name]}_" in IN_PLACE:
        compare(name, [each for each in samples if torch.is_tensor(each.input)], in_place(op), counts, "in place")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", COVERED)
def test_error_inputs(name, target, counts):
    require_kernels(name, target)
    op = opinfo.database()[name]
    if op.error_inputs_func is None:
        pytest.skip("it has none")
    for case in op.error_inputs(target.device):
        with dt.override(), pytest.raises(case.error_type, match=case.error_regex or None):
            call(op, case.sample_input)
        counts["raised PyTorch's error: error inputs"] += 1


@thoroughly
@pytest.mark.parametrize("name", [name for name in COVERED if name not in ("eq", "ne", "ge", "gt", "le", "lt")])
def test_gradients(name, thorough, target, counts):
    require_kernels(name, target)
    op, dtype = opinfo.database()[name], BF16 if thorough else F32

    def gradients(sample):
        leaves = [each for each in opinfo.arguments(sample) if torch.is_tensor(each) and each.requires_grad]
        result = call(op, sample)
        return torch.autograd.grad(result, leaves, torch.full_like(result, 0.5), materialize_grads=True)

    samples = [each for each in op.sample_inputs(target.device, dtype, requires_grad=True) if not excuse(name, each)]
    expected = list(map(gradients, samples))
    with dt.override():
        actual = list(map(gradients, samples))
    for ours, theirs in zip(sum(actual, ()), sum(expected, ()), strict=True):
        step = 1e-5 if BF16 not in (dtype, getattr(torch, name, None)) else 2e-2
        torch.testing.assert_close(ours, theirs, rtol=step, atol=step * float(theirs.abs().max()), equal_nan=True)
    counts["served: with gradients"] += len(samples)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_other_operator_is_undisturbed(target, counts):
    """PyTorch's composite operators call the overridden ones from C++, in ways that Python cannot."""
    if target != next(each for each in TARGETS if each.device == "cpu" and not each.interpreted):
        pytest.skip("once is enough")

    def both_ways(op, sample):
        torch.manual_seed(0)
        result = call(op, sample)
        if torch.is_tensor(result) and result.requires_grad:
            result.backward(torch.ones_like(result))
        return [(each.dtype, each.shape, each.layout) for each in [result] if torch.is_tensor(each)]

    def outcomes(op):
        torch.manual_seed(0)
        samples = list(itertools.islice(op.sample_inputs(target.device, F32, requires_grad=op.supports_autograd), 4))
        return [attempt(lambda *args, sample=sample, **kwargs: both_ways(op, sample), sample) for sample in samples]

    others = [op for name, op in opinfo.database().items() if name not in COVERED and op.supports_dtype(F32, "cpu")]
    expected = {op.full_name: outcomes(op) for op in others}
    with dt.override():
        actual = {op.full_name: outcomes(op) for op in others}
    assert {name: found for name, found in actual.items() if found != expected[name]} == {}
    counts[f"undisturbed: samples of {len(others)} other operators"] += sum(map(len, actual.values()))
