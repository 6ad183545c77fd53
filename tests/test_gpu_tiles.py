"""What is particular to the Triton kernel behind eltwise, binary and reorder: its tilings, and sizes past 32 bits."""

import contextlib
import itertools
import math

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.backends.gpu import device
from dnnl_torch.backends.gpu.walk import tiling
from tests.elementwise import rounded
from tests.gpu_tiles import CASES, kind_of, maker
from tests.layouts import bytes_of
from tests.targets import DEVICES, HAS_TRITON
from tools.fuzz.trial import Trial

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
on_a_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="there is no GPU")


@pytest.fixture
def planned(monkeypatch, own_plans):
    """Small tensors get the tiles of large ones on a GPU, even in the interpreter. Yields each tiling and its ways."""
    found, for_nest = [], tiling.for_nest
    monkeypatch.setattr(tiling, "for_nest", lambda *arguments: found.append(for_nest(*arguments)) or found[-1])
    monkeypatch.setattr(tiling, "TUNING", tiling.TUNING._replace(small=0))
    monkeypatch.setattr(device, "INTERPRETER", device.Gpu("cuda", 90, 132, 232448))
    with dt.using("triton"):
        yield found


@pytest.mark.parametrize("name", CASES)
def test_each_tiling(name, planned):
    make, kind, runs = CASES[name]
    call, true = make(maker(DEVICES[-1]))
    assert torch.equal(bytes_of(call()), true().view(torch.uint8))
    ((tiles, ways),) = planned
    assert (kind_of(tiles), tuple(way.run for way in ways)) == (kind, runs)


def offsets_along(axis, operand):
    offsets = torch.zeros(1, dtype=torch.int64)
    for loop in axis.loops:
        offsets = (torch.arange(loop.count)[:, None] * loop.strides[operand] + offsets).flatten()
    return offsets


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.slow)], ids=["few", "more"]
)
def test_vectors_of_random_calls_are_aligned_neighbours_under_one_mask(seeds, planned, monkeypatch):
    """Nothing is launched, so this reaches far more tilings than a kernel could be run on."""
    for_nest = tiling.for_nest

    def checked(nest, bits, *rest):
        tiles, ways = for_nest(nest, bits, *rest)
        assert math.prod(axis.size for axis in tiles.axes) * math.prod(n for n, _ in tiles.outer) == nest.size
        assert ways[0].run > 1 or bits[0] > 4
        for i, (flipped, along, run, _) in ((i, way) for i, way in enumerate(ways) if way.run > 1):
            dims = [tiles.columns, tiles.rows, tiles.lanes] if flipped else [tiles.rows, tiles.columns, tiles.lanes]
            assert all(axis.extent == 1 or not axis.varies(i) for axis in dims[along + 1 :])
            axis = dims.pop(along)
            assert axis.extent % run == 0 and (tiles.ragged or axis.size % run == 0)
            offsets, counter = (offsets_along(axis, o)[: axis.size // run * run].view(-1, run) for o in (i, -1))
            assert torch.equal(offsets, offsets[:, :1] // run * run + torch.arange(run))
            others = [loop for each in dims for loop in each.loops] + list(tiles.outer)
            assert not any(step % run for step in (nest.offsets[i], *(loop.strides[i] for loop in others)))
            if i and nest.padding:
                starts = {0, *(counter for each in dims for counter in offsets_along(each, -1).tolist())}
                masks = (counter + start < nest.loops[0].count for start in starts)
                assert all(torch.equal(mask.all(1), mask.any(1)) for mask in masks)
        return tiles, ways

    monkeypatch.setattr(tiling, "for_nest", checked)
    monkeypatch.setattr("dnnl_torch.backends.gpu.launch.Launch.__call__", lambda *arguments: None)
    for operator, seed in itertools.product(("binary", "reorder"), seeds):
        with contextlib.suppress(dt.Unimplemented):
            Trial(operator, seed, torch.device(DEVICES[-1]), elements=5000).draw()[0].run()
    assert {kind_of(tiles) for tiles, _ in planned} >= {"stream", "ragged", "transpose", "gathered"}


@pytest.mark.parametrize("count", [1, 2, 3, 7, 49, 641, 50257, 2**16, 2**30 + 1, 2**31 - 1])
def test_a_reciprocal_divides_every_index_below_2_to_the_31(count):
    from dnnl_torch.backends.gpu.walk import geometry

    _, reciprocal = geometry.count(count)
    last = (2**31 - 1) // count * count
    for index in (0, count - 1, count, last - 1, last, 2**31 - 1):  # The error is largest just below a multiple.
        assert index * (reciprocal >> 8 & 0xFFFFFFFF) >> (reciprocal >> 1 & 63) == index // count


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e5m2], ids=str)
def test_quantizing_rounds_the_true_quotient(dtype, planned):
    """Each value lies within two ulp of a tie, so a quotient that is one ulp off changes a code."""
    limits = torch.finfo(torch.float32)
    special = torch.tensor(
        [0.0, limits.tiny / 1000, limits.tiny, 1e-30, 1, 2 - 2**-23, 1e30, limits.max, torch.inf, torch.nan]
    )
    scales = torch.cat((special, -special, torch.rand(44) * 10.0 ** torch.randint(-37, 36, (44,))))[:, None]
    ties = torch.arange(-6, 6) * 9 + 0.5 if dtype is torch.int8 else torch.arange(-11, 13, 2) / 8
    near = ((ties * scales).view(torch.int32)[..., None] + torch.arange(-2, 3).int()).view(torch.float32).flatten(1)
    x = torch.cat((near, torch.cat((special, -special)).expand(len(scales), -1)), 1)
    actual = dt.reorder(x.to(DEVICES[-1]), dst_scales=scales.to(DEVICES[-1]), out_dtype=dtype).cpu().float()
    expected = rounded((x / scales).double(), dtype).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


def test_offsets_past_32_bits_in_a_transpose(planned):
    memory = torch.empty(2**31 + 64, dtype=torch.int8, device=DEVICES[-1])  # Mostly untouched.
    far, values = memory.as_strided((3, 64), (2**30, 1)), maker(memory.device)(64, 3, dtype=torch.int8)
    assert torch.equal(dt.reorder(values.T, out=far), values.T) and torch.equal(dt.reorder(far.T), values)
    assert [kind_of(tiles) for tiles, _ in planned] == ["woven", "woven"]


ROWS, COLUMNS = 2**15 + 16, 2**16 + 16


def pattern(rows=ROWS, columns=COLUMNS):
    """More than 2^31 bytes, whose periods no wrapped index keeps."""
    down, across = ((torch.arange(size, device="cuda") % period).char() for size, period in ((rows, 61), (columns, 59)))
    return down[:, None] - across, down[:, None], across


def same(actual, expected):
    return all(map(torch.equal, actual.chunk(16), expected.chunk(16)))


@on_a_gpu
@pytest.mark.slow
@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS + 1])
def test_a_chain_on_more_than_2_to_the_31_elements(columns):
    x, down, across = pattern(columns=columns)
    with dt.using("triton"):
        assert not dt.binary(x, across, "add", post_ops=[post.binary("ne", down)]).any()
        assert same(dt.eltwise(x, "relu"), x.relu())


@on_a_gpu
@pytest.mark.slow
def test_reorders_of_more_than_2_to_the_31_elements():
    x, _, _ = pattern()
    with dt.using("triton"):
        assert same(dt.reorder(x, "ba"), x)
        assert same(dt.reorder(x.view(3, -1), "ba").T, x.view(3, -1).T)
        assert same(dt.reorder(dt.reorder(x, out_dtype="s4"), out_dtype="s8"), x.clamp(-8, 7))
        packed = dt.reorder(x, "Ab16a", compensation=dt.Compensation(zero_point=1))
    data, sums = packed.buffer.view(torch.int8).split(x.numel())
    assert same(data.view(-1, COLUMNS, 16).mT, x.view(-1, 16, COLUMNS))
    assert torch.equal(sums.view(torch.int32), -torch.cat([rows.sum(1, dtype=torch.int32) for rows in x.chunk(16)]))
