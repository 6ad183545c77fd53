"""binary's values, types and layouts, on every implementation."""

import itertools
import math

import numpy as np
import pytest
import torch

import dnnl_torch as dt
from tests.elementwise import (
    BF16,
    BINARY,
    COMPARISONS,
    F16,
    F32,
    F64,
    FLOATS,
    INTEGERS,
    S8,
    S32,
    U8,
    assert_accurate,
    assert_rounded,
    halves,
    in_order,
    true_chain,
)
from tests.products import dirty_allocator, name_of
from tests.targets import DEVICES

pytestmark = pytest.mark.sampled(5)

NAN, INF = math.nan, math.inf
EXACT = {**BINARY, "min": min, "max": max}
del EXACT["div"]


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("alg", BINARY)
def test_every_pair_of_special_values(alg, dtype, target):
    values = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 3.0, 0.1, 6e4, -7e-5, torch.finfo(dtype).max])
    a, b = (side.to(dtype).flatten() for side in torch.meshgrid(values, values, indexing="ij"))
    actual, expected = dt.binary(a.to(target.device), b.to(target.device), alg), true_chain(a, [(alg, b)])
    assert actual.dtype is (torch.bool if alg in COMPARISONS else dtype)
    if alg == "div":
        assert_accurate(a, actual, expected, alg)
    else:
        assert_rounded(actual, expected.float().double())


def edges(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    near = (low, low + 1, -46341, -3, -1, 0, 1, 2, 100, 46341, 2**24, 2**24 + 1, 2**53 + 1, high - 1, high)
    return sorted({value for value in near if low <= value <= high})


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.int16, torch.int64], ids=name_of)
@pytest.mark.parametrize("alg", EXACT)
def test_integers_are_exact_and_saturate(alg, dtype, target):
    pairs = list(itertools.product(edges(dtype), repeat=2))
    a, b = (torch.tensor(side, dtype=dtype, device=target.device) for side in zip(*pairs, strict=True))
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    assert dt.binary(a, b, alg).tolist() == [min(max(EXACT[alg](*pair), low), high) for pair in pairs]


@pytest.mark.parametrize("types", [(S8, U8, S32), (U8, S32, S8), (S32, S8, U8), (S32, S32, F32)], ids=str)
@pytest.mark.parametrize("alg", ["sub", "mul", "max", "lt"])
def test_mixed_integers_are_exact(alg, types, target):
    a, b = (torch.tensor(edges(dtype), dtype=dtype, device=target.device) for dtype in types[:2])
    exact = [[float(EXACT[alg](x, y)) for y in b.tolist()] for x in a.tolist()]
    assert_rounded(dt.binary(a[:, None], b, alg, out_dtype=types[2]), torch.tensor(exact, dtype=F64))


def test_s32_does_not_pass_through_f32(target):
    odd = torch.tensor([16777217], dtype=S32, device=target.device)
    assert dt.binary(odd, 0, "add").item() == 16777217
    assert dt.binary(odd, 16777216, "eq").item() is False
    assert dt.binary(odd, odd - 1, "select", cond=odd > 0).item() == 16777217


def test_integer_division_is_true_division(target):
    a, b = torch.tensor([[7, 5, 1, 1, -1, 0], [2, 2, 2, 0, 0, 0]], dtype=S8, device=target.device)
    assert dt.binary(a[:3], b[:3], "div").tolist() == [3.5, 2.5, 0.5]
    assert dt.binary(a, b, "div", out_dtype="s8").tolist() == [4, 2, 0, 127, -128, 0]


@pytest.mark.parametrize("cond_type", [torch.bool, S8, F32], ids=name_of)
@pytest.mark.parametrize("dtype", [F32, BF16, S32, U8], ids=name_of)
def test_select_broadcasts_all_three(dtype, cond_type, target):
    a, b = halves(4, 1, 19, dtype=dtype, device=target.device), halves(3, 1, dtype=dtype, device=target.device)
    cond = halves(3, 19, dtype=cond_type, device=target.device)
    assert torch.equal(dt.binary(a, b, "select", cond=cond), torch.where(cond != 0, a, b))


def test_select_ignores_what_it_does_not_pick(target):
    a, b, cond = torch.tensor([[NAN, 1, INF], [2, NAN, 3], [0, -0.25, -0.0]], device=target.device)
    assert dt.binary(a, b, "select", cond=cond).tolist() == [2, 1, 3]


@pytest.mark.parametrize("dtype", [F32, F16, S8], ids=name_of)
@pytest.mark.parametrize("alg", ["add", "max", "ge", "select"])
def test_scales_apply_before_the_algorithm(alg, dtype, target):
    a, b = halves(2, 5, 9, dtype=dtype, device=target.device)
    cond = [halves(9, dtype=torch.bool, device=target.device)] if alg == "select" else []
    actual = dt.binary(a, b, alg, scales=(0.5, -4), cond=next(iter(cond), None))
    assert_rounded(actual, true_chain(0.5 * a.double(), [(alg, -4 * b.double(), *cond)]))


@pytest.mark.parametrize("dtype", [F32, BF16, S8], ids=name_of)
@pytest.mark.parametrize("number", [3, -0.5, 1000, True])
def test_python_numbers_on_either_side(number, dtype, target):
    x = halves(21, dtype=dtype, device=target.device)
    for actual, sign in ((dt.binary(x, number, "sub"), 1), (dt.binary(number, x, "sub"), -1)):
        assert actual.dtype is torch.result_type(x, number)
        assert_rounded(actual, sign * (x.cpu().double() - float(number)))


@pytest.mark.parametrize("elsewhere", ["meta", *DEVICES[1:]])
def test_a_0d_tensor_on_the_cpu_goes_with_any_device(elsewhere):
    x, two = torch.ones(3, dtype=BF16, device=elsewhere), torch.tensor(2.0)
    for result in (dt.binary(two, x, "mul"), dt.binary(x, 2, "select", cond=two < 0), dt.binary(two, x, "mul")):
        assert (result.device, result.dtype) == (x.device, BF16)
        assert result.is_meta or result.tolist() == [2] * 3


def test_numpys_numbers_count_as_pythons():
    x, half = torch.tensor([-2, 2], dtype=BF16), np.float32(0.5)
    actual = dt.binary(x, np.int64(1), "add", scales=(half, 1), post_ops=[dt.post.binary("sub", half)])
    assert (actual.dtype, dt.eltwise(actual, "relu", half).tolist()) == (BF16, [-0.25, 1.5])


def test_a_number_is_not_rounded_to_the_tensors_type(target):
    x = torch.tensor([2.0**-10], dtype=F16, device=target.device)
    assert dt.binary(x, 2.0**20, "mul").item() == 1024
    assert dt.binary(2.0**-30, x, "div", out_dtype=F32).item() == 2.0**-20
    assert dt.binary(x, 1e39, "min").item() == 2.0**-10


def test_types_promote_as_in_pytorch():
    types = [*FLOATS, F64, *INTEGERS, torch.int64, torch.bool]
    operands = [torch.ones(shape, dtype=dtype) for dtype in types for shape in ((), (2,))]
    for a, b in itertools.product(operands, [*operands, 2, 2.0, True]):
        for alg in ("mul", "div", "lt"):
            actual, expected = dt.binary(a, b, alg), getattr(torch, alg)(a, b)
            assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist()), (a, b, alg)


LAYOUTS = {  # Each gives two operands from a maker of tensors.
    "no dimensions": lambda new: (new(), new()),
    "empty": lambda new: (new(3, 0, 5), new(5)),
    "rank 12": lambda new: (new(*[2, 1] * 6), new(*[1, 2, 2] * 4)),
    "by row": lambda new: (new(7, 131), new(7, 1)),
    "by column": lambda new: (new(7, 131), new(131)),
    "short rows": lambda new: (new(301, 3), new(3)),
    "outer": lambda new: (new(12, 1), new(1, 12)),
    "first is broadcast": lambda new: (new(1, 5, 1, 1), new(2, 5, 6, 9)),
    "expanded": lambda new: (new(1).expand(4, 33), new(4, 33)),
    "channels last": lambda new: (in_order(new(2, 17, 3, 5), (0, 2, 3, 1)), new(17, 1, 1)),
    "transposed": lambda new: (new(37, 70), new(70, 37).T),
    "three orders": lambda new: (new(5, 6, 7).permute(2, 0, 1), new(6, 7, 5).permute(1, 2, 0)),
    "gaps": lambda new: (new(6, 90)[::2, ::3], new(3, 41)[:, 5:35]),
    "odd start": lambda new: (new(200)[1:], new(202)[3:]),
    "overlapping windows": lambda new: (new(40).unfold(0, 9, 2), new(9)),
}


@pytest.mark.parametrize("dtype", [F32, BF16, S8], ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_the_results_memory_order(layout, dtype, target):
    a, b = LAYOUTS[layout](lambda *shape: halves(*shape, dtype=dtype, device=target.device))
    dirty_allocator(*torch.broadcast_shapes(a.shape, b.shape), dtype=F32, device=target.device)
    for actual, expected in ((dt.binary(a, b, "sub"), a - b), (dt.eltwise(a, "abs"), a.abs())):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        moving = [dim for dim, size in enumerate(expected.shape) if size > 1 and expected.numel()]
        assert [actual.stride(dim) for dim in moving] == [expected.stride(dim) for dim in moving]


def test_a_negated_view_is_read_as_its_values(device):
    x = torch.tensor([1 + 2j, 3 - 4j], device=device).conj().imag
    assert dt.binary(x, x, "add").tolist() == [-4, 8]
    assert dt.eltwise(x, "relu").tolist() == [0, 4]
