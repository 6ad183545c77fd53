"""What is particular to the C++ kernels behind eltwise, binary and reorder: their choice, their edges and threads."""

import itertools
import math
import random

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.backends.cpu import isa, nest
from tests.guarded import guarded

WIDTHS = [torch.int8, torch.int16, torch.int32, torch.int64]
TUNED = [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int8, torch.uint8]


@pytest.fixture(params=isa.usable_families(), ids="{}-cpu".format)
def family(request):
    """Unlike `target`, it fails a test whose call the family declines."""
    with dt.using(request.param):
        yield request.param


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def numbers(*shape, dtype=torch.float32):
    """Small whole numbers, which every type holds and sums exactly."""
    return torch.randint(0, 60, shape).to(dtype)


def bits(*shape, dtype):
    return torch.randint(0, 256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8).view(dtype).view(shape)


def same(actual, expected):
    return actual.shape == expected.shape and actual.contiguous().numpy().tobytes() == expected.numpy().tobytes()


def kernels_of(monkeypatch, call):
    """The kernels of each stage of the largest tiling that a new call plans."""
    planned, plan = [], nest.tilings
    monkeypatch.setattr(nest, "tilings", lambda walk: planned.extend(plan(walk)) or planned)
    monkeypatch.setattr("dnnl_torch.core.dispatch._plans", {})
    call()
    return [stage.kernel for stage in planned[0].stages]


IMAGE, CHANNELS = torch.ones(2, 32, 16, 16), torch.ones(32, 1, 1)
STAGES = {
    "stream": (lambda: dt.eltwise(IMAGE, "exp"), ["compute"]),
    "broadcast": (lambda: dt.binary(IMAGE, CHANNELS, "add"), ["compute"]),
    "short rows are joined": (lambda: dt.binary(torch.ones(999, 3), torch.ones(3), "add"), ["copy", "compute"]),
    "crossed operands": (lambda: dt.binary(IMAGE, IMAGE.mT, "add"), ["transpose", "compute"]),
    "copy": (lambda: dt.reorder(IMAGE), ["copy"]),
    "channels last": (lambda: dt.reorder(IMAGE, "nhwc"), ["transpose"]),
    "narrowed first": (lambda: dt.reorder(IMAGE, "nhwc", out_dtype="s8"), ["compute", "transpose"]),
    "widened last": (lambda: dt.reorder(IMAGE.char(), "nhwc", out_dtype="f32"), ["transpose", "compute"]),
    "four bytes as one": (lambda: dt.reorder(torch.ones(64, 64).char(), "AB16b16a4b"), ["transpose"]),
    "padding": (lambda: dt.reorder(IMAGE[:, :3], "nChw16c"), ["copy", "copy", "transpose"]),
}


@pytest.mark.parametrize("case", STAGES)
def test_stages(case, family, monkeypatch):
    call, expected = STAGES[case]
    assert kernels_of(monkeypatch, call) == expected


def test_dispatch_takes_the_best_family():
    best = isa.usable_families()[0]
    for src, dst in itertools.product(TUNED, TUNED):
        x = torch.ones(4, 20, 3, 3, dtype=src)
        assert dt.explain(dt.reorder, x, "nChw16c", out_dtype=dst).impl == f"{best}:tiles"
        assert dt.explain(dt.binary, x, x.mT, "add", post_ops=[post.eltwise("tanh")], out_dtype=dst).impl.startswith(
            best
        )


@pytest.mark.parametrize(
    ("dtype", "objection"), [(torch.float64, "f64 is copied, but not computed on"), (torch.int64, "does not hold s64")]
)
def test_wide_arithmetic_is_left_to_the_reference(dtype, objection):
    x = torch.ones(3, 4, dtype=dtype)
    explanation = dt.explain(dt.binary, x, x, "add")
    assert explanation.impl.startswith("ref") and objection in explanation.declined["portable:tiles"][0]
    assert dt.explain(dt.reorder, x, "ba").impl.endswith(":tiles")


SIDES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 67, 130]


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_transposes_of_every_edge_stay_inside(dtype, family):
    for index, (rows, columns) in enumerate(itertools.product(SIDES, SIDES)):
        x = bits(rows, columns, dtype=dtype)
        out = guarded(torch.zeros(columns, rows, dtype=dtype), at_start=index % 3 == 0)
        dt.reorder(guarded(x, at_start=index % 3 == 0).mT, out=out)
        assert same(out, x.mT), (rows, columns)


@pytest.mark.parametrize("dtype", WIDTHS[:3], ids=str)
def test_gaps_between_rows_are_left_alone(dtype, family):
    for rows, columns in [(3, 70), (70, 3), (9, 40), (40, 9), (35, 35)]:
        x = guarded(bits(columns, rows + 1, dtype=dtype)[:, :rows])
        frame = bits(rows, columns + 1, dtype=dtype)
        expected = torch.cat([x.mT, frame[:, columns:]], 1)
        dt.reorder(x.mT, out=frame[:, :columns])
        assert same(frame, expected), (rows, columns)


@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_streams_of_every_length_stay_inside(dtype, family):
    for count in [*range(1, 19), 31, 33, 63, 65, 255, 257, 1023, 1025, 8193]:
        x, y, out = (guarded(numbers(count, dtype=dtype)) for _ in range(3))
        wide = guarded(torch.zeros(count))
        assert torch.equal(dt.eltwise(x, "clip", 5, 40, out=out), x.float().clamp(5, 40).to(dtype))
        assert torch.equal(dt.binary(x, y, "add", out=out), (x.float() + y.float()).to(dtype))
        assert torch.equal(dt.binary(x, y, "mul", post_ops=[post.binary("add", y)], out=wide), (x.float() + 1) * y)


def laid_out(rng, tensor):
    """The same values with their dimensions in a random order, and perhaps with gaps."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    strides, step = [0] * tensor.ndim, rng.choice([1, 1, 1, 2])
    for dim in order:
        strides[dim], step = step, step * tensor.shape[dim] + rng.choice([0, 0, 0, 1, 4])
    return guarded(torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor))


def random_shape(rng, most):
    while math.prod(shape := rng.choices([2, 3, 4, 9, 16, 37, 64, 100, 515], k=rng.randint(2, 5))) > most:
        pass
    return shape


@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_partial_tiles_in_any_orders(rounds, family):
    rng = random.Random(rounds)
    for _ in range(rounds):
        shape, (first, second, result) = random_shape(rng, 150_000), rng.choices(TUNED, k=3)
        x = laid_out(rng, numbers(*shape, dtype=first))
        y = laid_out(rng, numbers(*(rng.choice([1, size, size]) for size in shape), dtype=second))
        out, copy = laid_out(rng, torch.zeros(shape, dtype=result)), laid_out(rng, torch.zeros(shape, dtype=first))
        total = dt.binary(x, y, "add", scales=(1, -1), post_ops=[post.eltwise("abs")], out=out)
        assert torch.equal(total, (x.float() - y.float()).abs().to(result))
        assert torch.equal(dt.reorder(x, out=copy), x)


@pytest.mark.parametrize("tag", ["aBc4b", "aBc16b", "aBc128b", "ABc4b16a4b", "ABc16b16a", "Acb48a"])
@pytest.mark.parametrize("shape", [(2, 3, 700), (50, 70, 9), (300, 260, 1)], ids=str)
def test_padding_and_compensation_match_the_reference(shape, tag, family):
    x = guarded(torch.randint(-128, 128, shape).float())
    for arguments in ({}, {"out_dtype": "s8", "compensation": dt.Compensation(s8s8=1, zero_point=3)}):
        with dt.using("ref"):
            expected = dt.reorder(x, tag, **arguments)
        out = dt.reorder(x, tag, **arguments)
        out.buffer.fill_(0xA5)
        dt.reorder(x, out=out)
        assert torch.equal(out.buffer, expected.buffer)


@pytest.mark.parametrize("count", [3, 7])
def test_threads_change_no_bit(count, family, threads):
    x, bias = torch.randn(5, 67, 1031), torch.randn(67, 1)
    chain, tables = [post.eltwise("gelu"), post.binary("mul", x.mT.contiguous().mT)], dt.Compensation(s8s8=2)

    def results():
        packed = dt.reorder(x * 50, "aBc16b", out_dtype="s8", compensation=tables)
        return dt.binary(x, bias, "add", post_ops=chain), dt.reorder(x, "acb", out_dtype="bf16"), packed.buffer

    threads(1)
    alone = results()
    threads(count)
    assert isa.native.team_size(count) == count
    assert all(map(torch.equal, results(), alone))
