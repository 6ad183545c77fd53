"""What is particular to the C++ kernels behind eltwise, binary and reorder: their choice, their edges and threads."""

import itertools
import math
import mmap
import random
import re
from functools import partial
from pathlib import Path

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.backends.cpu import isa
from dnnl_torch.backends.cpu.walk import plan as nest
from dnnl_torch.core import cache
from tests.guarded import guarded
from tests.products import EMULATED

WIDTHS = [torch.int8, torch.int16, torch.int32, torch.int64]
NIBBLES = ["s4", "u4", "f4_e2m1"]
TUNED = [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int8, torch.uint8]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["cached"] if EMULATED else ["cached", "uncached"])
def caches(request, monkeypatch, own_plans):
    """Small calls also take the way of those that outgrow the caches."""
    if request.param == "uncached":
        monkeypatch.setattr(nest, "CACHED_BYTES", 0)


def numbers(*shape, dtype=torch.float32):
    """Small whole numbers, which every type holds and sums exactly."""
    return torch.randint(0, 60, shape).to(dtype)


def bits(*shape, dtype):
    return torch.randint(0, 256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8).view(dtype).view(shape)


def same(actual, expected):
    return actual.shape == expected.shape and actual.contiguous().numpy().tobytes() == expected.numpy().tobytes()


def first_tiling(monkeypatch, call):
    """The largest one that a new call plans."""
    planned, plan = [], nest.tilings
    with monkeypatch.context() as patch:
        patch.setattr(nest, "tilings", lambda walk: planned.extend(plan(walk)) or planned)
        cache.clear()
        call()
    return planned[0]


IMAGE, CHANNELS = torch.ones(2, 32, 16, 16), torch.ones(32, 1, 1)
CODES = dt.Packed.from_buffer(torch.zeros(64, dtype=torch.uint8), (4, 32), "s4", "ab")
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
    "to 4 bits": (lambda: dt.reorder(IMAGE, "nhwc", out_dtype="u4"), ["compute", "transpose", "pack"]),
    "from 4 bits": (lambda: dt.reorder(CODES, out_dtype="bf16"), ["unpack", "compute"]),
}


@pytest.mark.parametrize("case", STAGES)
def test_stages(case, family, monkeypatch):
    call, expected = STAGES[case]
    assert [stage.kernel for stage in first_tiling(monkeypatch, call).stages] == expected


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


@pytest.mark.parametrize("rounds", [25, pytest.param(300, marks=pytest.mark.slow)])
def test_partial_tiles_in_any_orders(rounds, family, caches):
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
@pytest.mark.parametrize("shape", [(2, 3, 700), (50, 70, 9), (300, 260, 1)][: 3 - EMULATED], ids=str)
def test_padding_and_compensation_match_the_reference(shape, tag, family):
    x = guarded(torch.randint(-128, 128, shape).float())
    for arguments in ({}, {"out_dtype": "s8", "compensation": dt.Compensation(s8s8=1, zero_point=3)}):
        with dt.using("ref"):
            expected = dt.reorder(x, tag, **arguments)
        out = dt.reorder(x, tag, **arguments)
        out.buffer.fill_(0xA5)
        dt.reorder(x, out=out)
        assert torch.equal(out.buffer, expected.buffer)


@pytest.mark.parametrize("dtype", TUNED, ids=str)
@pytest.mark.parametrize("shift", [0, 1, 16], ids="{} elements off a line".format)
def test_whole_and_partial_cache_lines(dtype, shift, family, caches):
    shape = (3, 192, 320)
    x, y = guarded(numbers(*shape, dtype=dtype)), guarded(numbers(*shape))
    frame = guarded(torch.zeros(x.numel() + 128, dtype=dtype))
    out = frame[shift : shift + x.numel()].view(shape)
    crossed, runs = out.view(3, 320, 192).mT, out.view(3, 10, 192, 32).transpose(1, 2)
    for call, expected in [
        (lambda: dt.reorder(x, out=out), x),
        (lambda: dt.reorder(y, out=out), y),
        (lambda: dt.reorder(x, out=crossed), x),
        (lambda: dt.reorder(y, out=crossed), y),
        (lambda: dt.reorder(x.view(3, 192, 10, 32), out=runs), x.view(3, 192, 10, 32)),
        (lambda: dt.eltwise(x, "clip", 5, 40, out=out), x.clamp(5, 40)),
        (lambda: dt.binary(x, x[0], "add", out=out), x + x[0]),
        (lambda: dt.binary(out, y, "add", post_ops=[post.binary("sub", y)], out=out), x + x[0]),
    ]:
        assert torch.equal(call(), expected.to(dtype))
    assert not frame[:shift].any() and not frame[shift + x.numel() :].any()


def test_only_large_calls_bypass_the_caches(monkeypatch):
    def ahead(elements):
        x, bias = torch.empty(elements // 1024, 1024), torch.empty(1024)
        return [place.ahead > 0 for place in first_tiling(monkeypatch, lambda: dt.binary(x, bias, "add")).places]

    assert ahead(1 << 20) == [False, False, False] and ahead(1 << 23) == [True, True, False]


@pytest.mark.skipif(EMULATED or not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")
def test_only_new_dense_results_ask_for_huge_pages():
    def asks(prepare):
        memory = torch.frombuffer(mmap.mmap(-1, 80 << 20, mmap.MAP_PRIVATE), dtype=torch.int8)
        out = prepare(memory)
        assert dt.reorder(torch.ones((), dtype=torch.int8).expand(out.shape), out=out).min() == 1
        middle = memory.data_ptr() + (20 << 20)
        mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
        return next("hg" in flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))

    assert asks(lambda memory: memory)
    assert not asks(lambda memory: memory.zero_()) and not asks(lambda memory: memory.view(20, -1)[::2])


def like_the_reference(call):
    with dt.using("ref"):
        expected = call()
    actual = call()
    return torch.equal(getattr(actual, "buffer", actual), getattr(expected, "buffer", expected))


@pytest.mark.parametrize("name", NIBBLES)
def test_every_4_bit_code_and_every_bf16_value(name, family):
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    codes = dt.Packed.from_buffer(guarded(torch.arange(256).byte()), (512,), name, "a")
    for source in (values, values.float().nextafter(torch.tensor(0.0)), values.view(torch.int16)):
        assert like_the_reference(lambda source=source: dt.reorder(source, out_dtype=name))
    for other in ("f32", "bf16", "s8", "u8", *NIBBLES):
        assert like_the_reference(lambda other=other: dt.reorder(codes, out_dtype=other))


@pytest.mark.parametrize("name", NIBBLES)
@pytest.mark.parametrize("shape", [(2, 2, 2), (4, 34, 6), (2, 260, 386)], ids=str)
def test_4_bit_layouts(shape, name, family, caches):
    x = guarded(torch.randint(-9, 17, shape).float())
    tags = ["abc", "acb", "aBc16b", "aBc128b", "aBC8b8c2b", "cba"]
    for tag, other in zip(tags, tags[1:] + tags[:1], strict=True):
        buffer = guarded(torch.full_like(dt.reorder(x, tag, out_dtype=name).buffer, 0xA5))
        packed = dt.reorder(x, out=dt.Packed.from_buffer(buffer, shape, name, tag))
        with dt.using("ref"):
            assert torch.equal(buffer, dt.reorder(x, tag, out_dtype=name).buffer), tag
        assert like_the_reference(partial(dt.reorder, packed, other)), tag
        assert like_the_reference(partial(dt.reorder, packed, other, out_dtype="bf16")), tag
        assert like_the_reference(partial(dt.binary, x, packed, "mul")), tag


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
@pytest.mark.parametrize("k_fastest", [True, False])
def test_4_bit_weights(scheme, k_fastest, family):
    weights = torch.randn(2, 130, 330).mT if k_fastest else torch.randn(2, 330, 130)
    assert like_the_reference(lambda: dt.quantize(weights, scheme))
    assert like_the_reference(partial(dt.reorder, dt.quantize(weights, scheme), out_dtype="f32"))


def test_rows_that_split_a_byte_are_left_to_the_reference():
    explanation = dt.explain(dt.reorder, torch.ones(3, 4), "ba", out_dtype="u4")
    assert explanation.impl.startswith("ref") and "middle of a byte" in explanation.declined["portable:tiles"][0]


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


@pytest.mark.slow
@pytest.mark.skipif(EMULATED, reason="too slow there")
@pytest.mark.exhaustive
def test_more_than_2_to_the_31_elements():
    side = 46_402
    down, across = torch.randint(0, 4, (side, 1), dtype=torch.int8), torch.randint(0, 4, (1, side), dtype=torch.int8)

    def holds(actual, columns, rows):
        return all(torch.equal(part, row + columns) for part, row in zip(actual.split(64), rows.split(64), strict=True))

    with dt.using(isa.usable_families()[0]):
        x = dt.binary(down, across, "add")
        assert x.numel() > 2**31 and holds(x, across, down)
        pairs = dt.reorder(x, "ab", out_dtype="u4").buffer.view(torch.int8).view(side, -1)
        assert holds(pairs, across[:, ::2] + 16 * across[:, 1::2], 17 * down)
        del pairs
        packed = dt.reorder(x, "ba", compensation=dt.Compensation(zero_point=1)).buffer
    assert holds(packed[: x.numel()].view(torch.int8).view(side, side), down.T, across.T)
    assert torch.equal(packed[x.numel() :].view(torch.int32), -(side * down[:, 0].int() + across.sum().int()))
