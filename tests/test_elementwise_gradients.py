"""Gradients of binary and of chains, for every operand."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from tests.elementwise import BF16, BINARY, F32, F64, assert_about, halves, post_ops, true_chain
from tests.products import name_of
from tools.accuracy import USUAL

pytestmark = pytest.mark.sampled(5)

ROWS, COLUMNS = 3, 5
MASK = torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS) % 3 == 0
CHAINS = {  # From a tensor by row, one by column and one by both.
    "gate": lambda row, column, both: [("add", column), ("swish", 1), ("mul", both), ("mul", row)],
    "quotient": lambda row, column, both: [("div", row), ("sub", both), ("div", 2.0), ("linear", -2, 1)],
    "extremes": lambda row, column, both: [("max", column), ("min", both), ("max", 0.5)],
    "select": lambda row, column, both: [
        ("select", row, MASK.to(row.device)),
        ("select", 1.0, ~MASK[0].to(row.device)),
    ],
    "sum and prelu": lambda row, column, both: [("sum", both, -0.5, 1), ("prelu", column), ("sum", row, 1, 0)],
    "after a comparison": lambda row, column, both: [("gt", column), ("mul", both)],
    "one tensor twice": lambda row, column, both: [("mul", both), ("tanh",), ("add", both)],
}


def leaves(make, *shapes):
    return [make(*shape).requires_grad_() for shape in shapes]


def nonzero(dtype, device):
    return lambda *shape: torch.where((values := halves(*shape, dtype=dtype, device=device)) == 0, 2, values)


def assert_gradients(actual, expected, tensors):
    grad = halves(*actual.shape, dtype=actual.dtype, device=actual.device)
    ours = torch.autograd.grad(actual, tensors, grad, materialize_grads=True)
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]
    true = torch.autograd.grad(expected(*wide), wide, grad.cpu().double(), materialize_grads=True)
    for tensor, got, want in zip(tensors, ours, true, strict=True):
        assert got.dtype is tensor.dtype
        assert_about(got, want)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("shapes", [((4, 9), (4, 9)), ((2, 1, 9), (4, 1)), ((), (4, 9))], ids=str)
@pytest.mark.parametrize("alg", ["add", "sub", "mul", "div", "min", "max"])
def test_binary_reduces_over_broadcasts_and_shares_ties(alg, shapes, dtype, target):
    if target.family == "triton" and dtype is not F32 and alg != "mul":
        pytest.skip("composed of the same steps as in f32")
    a, b = leaves(nonzero(dtype, target.device), *shapes)
    assert_gradients(dt.binary(a, b, alg), BINARY[alg], (a, b))


@pytest.mark.parametrize("alg", ["add", "mul", "div", "max"])
def test_scales_and_mixed_types(alg, device):
    a, b = nonzero(BF16, device)(4, 9).requires_grad_(), nonzero(F32, device)(9).requires_grad_()
    assert_gradients(dt.binary(a, b, alg, scales=(2, -0.5)), lambda a, b: BINARY[alg](2 * a, -0.5 * b), (a, b))


def test_numbers(device):
    x = nonzero(F32, device)(9).requires_grad_()
    assert_gradients(dt.binary(3, x, "div"), lambda x: 3 / x, (x,))
    assert_gradients(dt.binary(x, 0.5, "mul"), lambda x: x / 2, (x,))


def test_select_sends_nothing_to_the_other_side(target):
    a, b = torch.ones(2, 2, device=target.device).requires_grad_()
    picked = dt.binary(a, b, "select", cond=torch.tensor([True, False], device=target.device))
    grads = torch.autograd.grad(picked, (a, b), torch.tensor([torch.inf, 2], device=target.device))
    assert [grad.tolist() for grad in grads] == [[torch.inf, 0], [0, 2]]


@pytest.mark.parametrize("head", ["eltwise", "binary"])
@pytest.mark.parametrize("name", CHAINS)
def test_chains_give_every_operand_a_gradient(name, head, target):
    if target.family == "triton" and head == "eltwise" and name != "gate":
        pytest.skip("composed of the same steps as after binary")
    shapes = (ROWS, COLUMNS), (ROWS, 1), (COLUMNS,), (ROWS, COLUMNS)
    x, *operands = tensors = leaves(nonzero(F32, target.device), *shapes)
    ops = post_ops(CHAINS[name](*operands))
    actual = dt.eltwise(x, "square", post_ops=ops) if head == "eltwise" else dt.binary(x, x, "mul", post_ops=ops)
    assert_gradients(actual, lambda x, *operands: true_chain(x * x, CHAINS[name](*operands)), tensors)


@pytest.mark.parametrize("wanted", range(4))
def test_only_one_operand_needs_a_gradient(wanted, device):
    tensors = [halves(*shape, device=device) for shape in ((ROWS, COLUMNS), (ROWS, 1), (COLUMNS,), (ROWS, COLUMNS))]
    x, *operands = tensors
    tensors[wanted].requires_grad_()

    def expected(leaf):
        x, *operands = (leaf if i == wanted else tensor for i, tensor in enumerate(tensors))
        return true_chain(x, [("tanh",), *CHAINS["gate"](*operands)])

    assert_gradients(dt.eltwise(x, "tanh", post_ops=post_ops(CHAINS["gate"](*operands))), expected, [tensors[wanted]])


def assert_differentiable_twice(function, tensors):
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def away_from_kinks(*shape):
    return torch.rand(shape, dtype=F64) + 0.1


@pytest.mark.parametrize("setting", USUAL, ids=str)
def test_gradcheck_and_gradgradcheck_of_eltwise(setting):
    x = away_from_kinks(6) * (1 if setting.alg in ("log", "pow", "sqrt") else torch.tensor([1, -1]).repeat(3))
    assert_differentiable_twice(lambda x: dt.eltwise(x, *setting), [x.requires_grad_()])


@pytest.mark.parametrize("alg", ["add", "sub", "mul", "div", "min", "max", "select"])
def test_gradcheck_and_gradgradcheck_of_binary(alg):
    options = {"cond": MASK if alg == "select" else None, "scales": (2, 1.5)}
    tensors = leaves(away_from_kinks, (ROWS, 1), (COLUMNS,))
    assert_differentiable_twice(lambda a, b: dt.binary(a, b, alg, **options), tensors)


@pytest.mark.parametrize("name", CHAINS)
def test_gradcheck_and_gradgradcheck_of_chains(name):
    tensors = leaves(away_from_kinks, (ROWS, COLUMNS), (ROWS, 1), (COLUMNS,), (ROWS, COLUMNS))
    assert_differentiable_twice(lambda x, *rest: dt.eltwise(x, "log", post_ops=post_ops(CHAINS[name](*rest))), tensors)


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        return call(), {tensor.data_ptr() for tensor in saved}


@pytest.mark.parametrize("alg", ["relu", "elu", "exp", "logistic", "sqrt", "tanh"])
def test_the_output_is_kept_in_place_of_the_input(alg):
    x = torch.rand(8, requires_grad=True)
    y, saved = saved_by(lambda: dt.eltwise(x, alg))
    assert saved == {y.data_ptr()}


def test_binary_keeps_only_what_it_needs():
    a, b = torch.rand(8, requires_grad=True), torch.rand(8)
    assert saved_by(lambda: dt.binary(a, b, "add"))[1] == set()
    assert saved_by(lambda: dt.binary(a, b, "mul"))[1] == {b.data_ptr()}


def test_a_gradient_of_stride_zero_and_an_odd_start(target):
    x = halves(42, dtype=BF16, device=target.device)[1:].requires_grad_()
    dt.eltwise(x, "square", post_ops=[post.binary("add", x)]).sum().backward()
    assert torch.equal(x.grad, 2 * x + 1)


def test_no_elements_give_zeros(device):
    x, bias = leaves(lambda *shape: torch.ones(shape, device=device), (0, 4), (4,))
    dt.binary(x, bias, "mul").sum().backward()
    assert (x.grad.shape, bias.grad.tolist()) == (x.shape, [0] * 4)


def test_sums_do_not_depend_on_the_thread_count():
    x, threads, grads = torch.randn(3001, 37), torch.get_num_threads(), []
    factors = leaves(torch.randn, (37,), (3001, 1), (1,))
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            y = dt.eltwise(x, "tanh", post_ops=[post.binary("mul", factor) for factor in factors])
            grads.append(torch.autograd.grad(y, factors, x))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(grads[1:], grads[:1] * 2, rtol=0, atol=0)
    expected = (x.double() * x.double().tanh() * factors[1] * factors[2]).sum(0)
    torch.testing.assert_close(grads[0][0].double(), expected, rtol=1e-4, atol=1e-3)
