"""eltwise and binary beside a real oneDNN, and on problems from oneDNN's own test suite."""

import pytest
import torch

import dnnl_torch as dt
from tests.elementwise import BINARY, F32, INTEGERS, S8, S32, U8, assert_about, halves, post_ops, thoroughly, true_chain
from tests.products import EMULATED, name_of
from tests.targets import onednn_cases
from tools import onednn_oracle as oracle
from tools.accuracy import FORMULAS, SETTINGS, true_value

pytestmark = pytest.mark.sampled(5)

needs_onednn = pytest.mark.skipif(not oracle.available(), reason="set ONEDNN_LIB to a libdnnl")


def in_domain(x, alg, beta):
    needs_positive = alg in ("log", "sqrt") or (alg == "pow" and (beta < 1 or beta % 1))
    return (x.float().abs() + 0.5).to(x.dtype) if needs_positive else x


@needs_onednn
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_eltwise_agrees_with_onednn(setting, target):
    if target.interpreted and setting.alpha < 0:
        pytest.skip("one setting of each algorithm will do")
    alg, alpha, beta = setting
    x = in_domain(torch.cat((3 * torch.randn(100), torch.tensor([0.0, -2, 3]) * (alpha != 1 / 6))), alg, beta)
    leaf, grad = x.to(target.device).clone().requires_grad_(), halves(len(x))
    actual = dt.eltwise(leaf, *setting)
    assert_about(actual, oracle.eltwise(alg, x, alpha, beta, impl="ref").run().double())
    if alg != "round":
        expected = oracle.eltwise_backward(alg, x, grad, alpha, beta, impl="ref").run()
        assert_about(*torch.autograd.grad(actual, leaf, grad.to(target.device)), expected.double())


@needs_onednn
@pytest.mark.parametrize("types", [(F32, F32, F32), (S8, U8, S32), (F32, S32, U8)], ids=str)
@pytest.mark.parametrize("alg", [*BINARY, "select"])
def test_binary_agrees_with_onednn(alg, types, target):
    a, b = halves(4, 1, 9, dtype=types[0]) * 20, halves(1, 3, 9, dtype=types[1]) * 2 + 1
    b, cond = torch.where(b == 0, 4, b), halves(4, 3, 9, dtype=S8) if alg == "select" else None
    expected = oracle.binary(alg, a, b, cond, dst=torch.empty(4, 3, 9, dtype=types[2]), impl="ref").run()
    a, b, cond = (each if each is None else each.to(target.device) for each in (a, b, cond))
    assert_about(dt.binary(a, b, alg, cond=cond, out_dtype=types[2]), expected.double(), 1e-6)


@needs_onednn
@pytest.mark.parametrize("dtype", [F32, *INTEGERS], ids=name_of)
def test_scales_and_a_chain_agree_with_onednn(dtype, target):
    a, b, old = halves(3, 4, 9, dtype=dtype)
    row, column = halves(4, 1), halves(1, 9, dtype=S8)
    scales = {"src": oracle.Quant(torch.tensor(8.0)), "src1": oracle.Quant(torch.tensor(0.25))}
    theirs = [("mul", column), ("sum", 0.5, 0), ("relu", -0.5, 0), ("sub", row)]
    expected = oracle.binary("add", a, b, dst=old.clone(), attr=oracle.Attr(scales, post_ops=theirs), impl="ref").run()
    a, b, old, row, column = (each.to(target.device) for each in (a, b, old, row, column))
    ours = post_ops([("mul", column), ("sum", old, 0.5), ("relu", -0.5), ("sub", row)])
    assert torch.equal(dt.binary(a, b, "add", scales=(8, 0.25), post_ops=ours, out=old).cpu(), expected)


def cases(op):
    return pytest.mark.parametrize("case", onednn_cases(op))


def share_out(case, thorough, target):
    """Where a case is costly, the quick suite takes one in eight and the thorough one the rest."""
    costly = target.family == "triton" or EMULATED
    if thorough != (costly and int(case["id"][-3:]) % 8 != 0):
        pytest.skip("runs in the other suite")


def chain_of(case, old, device):
    def link(op, alpha=0, beta=0, dtype=None, shape=None, scale=1, zero_point=0):
        if op == "sum":
            return op, old, scale, zero_point
        return (op, alpha, beta) if op in FORMULAS else (op, halves(*shape, dtype=oracle.TORCH[dtype], device=device))

    return [link(**entry) for entry in case.get("post_ops", ())]


@thoroughly
@cases("eltwise")
def test_onednns_eltwise_cases(case, thorough, target):
    share_out(case, thorough, target)
    setting = alg, _, beta = case["alg"].removesuffix("_dst"), case["alpha"], case["beta"]
    x = in_domain(halves(*case["shape"], dtype=oracle.TORCH[case["dtype"]], device=target.device), alg, beta)
    chain, laid = chain_of(case, None, target.device), dt.reorder(x, case["tag"])
    if case["direction"] == "forward":
        return assert_about(dt.eltwise(laid, *setting, post_ops=post_ops(chain)), true_chain(x, [setting, *chain]))
    grad, wide = halves(*x.shape, dtype=x.dtype, device=target.device), x.cpu().double().requires_grad_()
    (expected,) = torch.autograd.grad(true_value(wide, *setting), wide, grad.cpu().double())
    assert_about(*torch.autograd.grad(dt.eltwise(laid.requires_grad_(), *setting), laid, grad), expected)


@thoroughly
@cases("binary")
def test_onednns_binary_cases(case, thorough, target):
    share_out(case, thorough, target)
    shapes = [*case["shapes"], torch.broadcast_shapes(*case["shapes"])]
    a, b, old = plain = [
        halves(*shape, dtype=oracle.TORCH[name], device=target.device)
        for shape, name in zip(shapes, case["dtypes"], strict=True)
    ]
    scales = tuple(case.get("scales", {}).get(name, {}).get("value", 1) for name in ("src", "src1"))
    conds = [halves(*old.shape, dtype=S8, device=target.device)] if case["alg"] == "select" else []
    chain = chain_of(case, old, target.device)
    expected = true_chain(scales[0] * a.double(), [(case["alg"], scales[1] * b.double(), *conds), *chain])
    src0, src1, out = (dt.reorder(tensor, tag) for tensor, tag in zip(plain, case["tags"], strict=True))
    ops = post_ops([("sum", out, *link[2:]) if link[0] == "sum" else link for link in chain])
    dt.binary(src0, src1, case["alg"], cond=next(iter(conds), None), scales=scales, post_ops=ops, out=out)
    assert_about(dt.reorder(out), expected, 1e-6)
