"""Post-op chains on eltwise and binary: fixed cases, then random shapes, strides and chains."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dnnl_torch as dt
from dnnl_torch import post
from tests.elementwise import (
    BF16,
    BINARY,
    F16,
    F32,
    FLOATS,
    INTEGERS,
    S8,
    U8,
    assert_about,
    assert_rounded,
    halves,
    in_order,
    post_ops,
    thoroughly,
    true_chain,
)
from tests.products import EMULATED, name_of
from tools.accuracy import USUAL

pytestmark = pytest.mark.sampled(5)

ROWS, COLUMNS = 5, 37
CHAINS = {  # From a maker of tensors.
    "lone relu": lambda new: [("relu", 0)],
    "leaky relu": lambda new: [("relu", 0.5)],
    "by row": lambda new: [("mul", new(ROWS, 1))],
    "by column": lambda new: [("sub", new(COLUMNS, dtype=BF16))],
    "by both": lambda new: [("max", new(ROWS, COLUMNS, dtype=S8))],
    "by neither": lambda new: [("min", new())],
    "transposed": lambda new: [("add", new(COLUMNS, ROWS, dtype=F16).T)],
    "numbers": lambda new: [("sub", 1), ("div", -4.0), ("max", -0.25), ("ne", 0)],
    "select": lambda new: [("select", new(COLUMNS), new(ROWS, 1, dtype=torch.bool))],
    "select a number": lambda new: [("select", -7, new(ROWS, COLUMNS, dtype=S8))],
    "sum": lambda new: [("sum", new(ROWS, COLUMNS, dtype=U8), 0.25, 3)],
    "prelu": lambda new: [("prelu", new(COLUMNS))],
    "a mask": lambda new: [("gt", new(COLUMNS)), ("mul", new(ROWS, 1)), ("linear", 2, 1)],
    "32 steps": lambda new: [link for _ in range(16) for link in (("add", new(COLUMNS)), ("clip", -8, 8))],
    "64 operands": lambda new: [("select", new(ROWS, 1), new(COLUMNS, dtype=U8)) for _ in range(32)],
}


@pytest.mark.parametrize("dtype", [F32, BF16, S8], ids=name_of)
@pytest.mark.parametrize("name", CHAINS)
def test_chains(name, dtype, target):
    if target.family == "triton" and dtype is not F32 and name[0].isdigit():
        pytest.skip("slow to compile or interpret, and alike in every type")
    a, b = halves(2, ROWS, COLUMNS, dtype=dtype, device=target.device)
    chain = CHAINS[name](lambda *shape, dtype=F32: halves(*shape, dtype=dtype, device=target.device))
    assert_rounded(dt.binary(a, b, "add", post_ops=post_ops(chain)), true_chain(a, [("add", b), *chain]))
    if dtype is F32:
        assert_rounded(dt.eltwise(a, "abs", post_ops=post_ops(chain)), true_chain(a, [("abs",), *chain]))


@pytest.mark.parametrize("setting", USUAL, ids=str)
def test_every_algorithm_serves_as_a_post_op(setting, target):
    a, b = halves(2, 70, device=target.device)
    chain = [setting, ("mul", b)]
    assert_about(dt.binary(a, 0.25, "add", post_ops=post_ops(chain)), true_chain(a + 0.25, chain))


@pytest.mark.parametrize("dtype", [BF16, F16, S8], ids=name_of)
def test_nothing_is_rounded_midway(dtype, target):
    x = torch.tensor([1, 100], dtype=dtype, device=target.device)
    chain = [("mul", 2.0**20), ("add", 16), ("sub", x.float() * 2.0**20)]
    assert dt.eltwise(x, "linear", post_ops=post_ops(chain)).tolist() == [16, 16]


@pytest.mark.parametrize(
    "link", [("relu", 0), ("clip", 0, 2), ("min", 3), ("max", 0), ("prelu", torch.ones(1))], ids=str
)
def test_nan_survives_a_post_op(link, target):
    x = torch.tensor([math.nan, 1], device=target.device)
    link = [each.to(target.device) if torch.is_tensor(each) else each for each in link]
    assert_rounded(dt.binary(x, x, "mul", post_ops=post_ops([link])), x.cpu().double())


def test_the_operator_takes_a_chain_as_words(device):
    a, b, c = halves(3, 9, device=device)
    actual = torch.ops.dnnl_torch.binary(a, b, "add", None, [2, 1], "Relu+binary_mul+sub:scalar", [c], [0] * 4 + [3, 0])
    assert torch.equal(actual, (2 * a + b).relu() * c - 3)
    assert torch.equal(
        torch.ops.dnnl_torch.eltwise(a, "abs", post_ops="sum+relu", post_operands=[b]), (a.abs() + b).relu()
    )


def test_one_entry_needs_no_list(device):
    x = halves(9, device=device)
    assert torch.equal(dt.eltwise(x, "abs", post_ops=post.binary("add", 1)), x.abs() + 1)


def test_a_chain_allocates_only_its_result(target):
    if target.family == "ref" or target.interpreted:
        pytest.skip("composed of PyTorch's or NumPy's operators")
    x, y = halves(2, 64, 256, dtype=BF16, device=target.device)
    chain = [post.eltwise("gelu"), post.binary("mul", y), post.sum(y.float())]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        dt.binary(x, y[0], "add", post_ops=chain)
    sizes = [max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events()]
    assert sum(size for size in sizes if size > 0) == x.nbytes


TYPES = st.sampled_from([F32, *FLOATS, *INTEGERS])
EXACT_ELTWISE = [("relu", 0), ("relu", -0.5), ("abs",), ("clip", -1, 2.5), ("linear", -2, 0.5), ("round",)]
EXACT_BINARY = [alg for alg in BINARY if alg != "div"]
SMOOTH = [("tanh",), ("swish", 1), ("gelu_erf",), ("soft_relu", 2), ("elu", 1)]


@st.composite
def shapes(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 2, 3, 5, 8, 17, 33, 70, 130]), max_size=6))
    while math.prod(shape) > 3000:
        shape[shape.index(max(shape))] //= 2
    return shape


@st.composite
def views(draw, shape, device, broadcast=True, dtype=None):
    """Any order of dimensions, with gaps and an offset. With `broadcast`, some dimensions are 1 or missing."""
    if broadcast:
        shape = [size if draw(st.booleans()) else 1 for size in shape[draw(st.integers(0, len(shape))) :]]
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    starts = [draw(st.sampled_from([0, 0, 1])) for _ in shape]
    whole = [start + size * step for start, size, step in zip(starts, shape, steps, strict=True)]
    values = halves(*whole, dtype=dtype or draw(TYPES), device=device)
    laid = in_order(values, draw(st.permutations(range(len(shape)))))
    return laid[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]


@st.composite
def links(draw, shape, device):
    """A step that f32 computes exactly, so that a comparison after it has one right answer."""
    kind = draw(st.sampled_from(["eltwise", "binary", "binary", "select", "sum", "prelu"]))
    if kind == "eltwise":
        return draw(st.sampled_from(EXACT_ELTWISE))
    tensor = views(shape, device)
    if kind == "sum":
        return kind, draw(tensor), draw(st.sampled_from([1, -0.5])), draw(st.integers(0, 2))
    if kind == "prelu":
        return kind, draw(tensor)
    other = draw(tensor | st.sampled_from([2, -0.5]))
    if kind == "select":
        return kind, other, draw(views(shape, device, dtype=draw(st.sampled_from([torch.bool, S8]))))
    return draw(st.sampled_from(EXACT_BINARY)), other


@pytest.mark.hypothesis  # The plugin marks only tests that are themselves `given`.
@thoroughly
def test_random_shapes_strides_and_chains(thorough, target):
    costly = target.family == "triton" or EMULATED

    @settings(
        max_examples=(8 if costly else 60) * (4 if thorough else 1),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data(), shapes())
    def check(data, shape):
        torch.manual_seed(0)
        whole = views(shape, target.device, broadcast=False)
        chain = data.draw(st.lists(links(shape, target.device), max_size=4))
        smooth = data.draw(st.lists(st.sampled_from(SMOOTH), max_size=1))
        result = {"out": data.draw(whole)} if data.draw(st.booleans()) else {"out_dtype": data.draw(TYPES)}
        if data.draw(st.booleans()):
            a, b = data.draw(st.permutations([data.draw(whole), data.draw(views(shape, target.device))]))
            head = data.draw(st.sampled_from(EXACT_BINARY)), b
            actual = dt.binary(a, b, head[0], post_ops=post_ops(chain + smooth), **result)
        else:
            a, head = data.draw(whole), data.draw(st.sampled_from(EXACT_ELTWISE))
            actual = dt.eltwise(a, *head, post_ops=post_ops(chain + smooth), **result)
        assert_about(actual, true_chain(a, [head, *chain, *smooth]), 1e-5 if smooth else 0)

    check()
