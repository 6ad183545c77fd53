"""Reorder's bytes on every family, against layouts and roundings worked out without the package."""

import functools
import math

import pytest
import torch
from hypothesis import HealthCheck, given, reject, settings

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.core.types import TYPES, data_type
from tests.layouts import F4_VALUES, JUNK, bytes_of, guarded, laid_out, nibbles, reorders, spread
from tests.products import dirty_allocator

F32, BF16, F16, S8, U8, S32 = torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8, torch.int32
BITS = {1: U8, 2: torch.int16, 4: S32, 8: torch.int64}
COMMON = ("f32", "bf16", "f16", "s8", "u8", "s32")

LAYOUTS = {  # shape, from, to
    "transpose": ((37, 70), "ab", "ba"),
    "batched transpose": ((2, 17, 33), "abc", "acb"),
    "to channels last": ((2, 20, 3, 5), "abcd", "acdb"),
    "three channels, last": ((2, 3, 7, 10), "abcd", "acdb"),
    "three channels, first": ((2, 3, 7, 10), "acdb", "abcd"),
    "rows that move whole": ((5, 3, 20), "abc", "bac"),
    "blocked channels": ((2, 32, 3, 3), "abcd", "aBcd16b"),
    "a partial block": ((2, 19, 3, 3), "acdb", "aBcd8b"),
    "less than a block": ((1, 3, 5, 5), "abcd", "aBcd16b"),
    "out of blocks": ((2, 19, 3, 3), "aBcd16b", "abcd"),
    "from block to block": ((1, 21, 2, 2), "aBcd16b", "aBcd4b"),
    "blocked weights": ((20, 18, 1, 2), "abcd", "ABcd4b16a4b"),
    "one dimension blocked twice": ((19, 15, 3), "cba", "ABc16b16a2b"),
    "blocks that do not divide": ((100, 2, 1, 2), "Acdb48a", "Acdb32a"),
    "twelve dimensions": ((2, 1, 2, 1, 1, 3, 1, 1, 2, 1, 1, 2), "abcdefghijkl", "lkjihgFedcba2f"),
    "one element": ((1, 1), "ab", "Ba4b"),
    "no elements": ((3, 0, 2), "abc", "cAb4a"),
}


def common(target):
    """The types that a family must take. Triton's interpreter has no sound bf16."""
    return tuple(name for name in COMMON if not (target.interpreted and name == "bf16"))


def random_bits(shape, size):
    return torch.randint(256, (math.prod(shape), size), dtype=U8).view(BITS[size]).view(shape)


def packed(bits, type, tag, device):
    return dt.Packed.from_buffer(laid_out(bits, tag).view(U8).to(device), bits.shape, type, tag)


def integers(*shape, limit=8, dtype=F32):
    return torch.randint(-limit * dtype.is_signed, limit + 1, shape).to(dtype)


def moved(device, **arguments):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}


@pytest.mark.parametrize("dtype", [F32, F16, S8], ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.sampled(2)
def test_a_copy_keeps_every_bit_and_pads_with_zeros(name, dtype, target):
    shape, source, tag = LAYOUTS[name]
    if target.interpreted and dtype is not F16:
        pytest.skip("the interpreter is slow, and one size of element shows the indexing")
    bits = random_bits(shape, dtype.itemsize)
    expected = laid_out(bits, tag).view(U8)
    out, untouched = guarded(shape, dtype, tag, len(expected), target.device)
    assert dt.reorder(packed(bits, dtype, source, target.device), out=out) is out
    assert torch.equal(out.buffer.cpu(), expected) and untouched()


@pytest.mark.parametrize("name", ["transpose", "three channels, last", "a partial block", "blocked weights"])
@pytest.mark.parametrize(("source", "dtype"), [(F32, S8), (F32, BF16), (U8, F16), (BF16, S32)], ids=str)
@pytest.mark.sampled(3)
def test_layout_and_type_change_together(name, source, dtype, target):
    shape, _, tag = LAYOUTS[name]
    src = integers(*shape, limit=100, dtype=source)
    dirty_allocator(len(laid_out(src, tag)), dtype=F32, device=target.device)
    result = dt.reorder(src.to(target.device), tag, out_dtype=dtype)
    assert isinstance(result, dt.Packed) == (not tag.isalpha()) and (result.shape, result.dtype) == (shape, dtype)
    assert torch.equal(bytes_of(result), laid_out(src.to(dtype), tag).view(U8))


def test_dirty_padding(target):
    src = dt.reorder(torch.ones(1, 17, 1, 1, device=target.device), "aBcd16b")
    src.buffer[17 * 4 :] = JUNK
    out, _ = guarded(src.shape, "f32", "aBcd4b", 80, target.device)
    assert dt.reorder(src, out=out).buffer.view(F32).tolist() == [1] * 17 + [0] * 3


def test_the_example_of_an_offset(target):
    src = torch.zeros(77, 15, 3, dtype=U8, device=target.device)
    src[17, 5, 2] = 1
    buffer = dt.reorder(src, "ABc16b16a2b").buffer
    assert len(buffer) == 7680 and buffer.nonzero().tolist() == [[2627]]


@pytest.mark.parametrize("examples", [30, pytest.param(400, marks=pytest.mark.slow)])
def test_random_round_trips(examples, target):
    @settings(
        max_examples=examples // 10 if target.family == "triton" else examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(reorders(10 if target.interpreted else 20))
    def check(case):
        shape, first, second = case
        dtype = (S8, F16, F32)[sum(shape) % 3]
        bits = random_bits(shape, dtype.itemsize)
        data = bits.view(dtype).to(target.device)
        try:
            for tag in (first, second):
                expected = laid_out(bits, tag).view(U8)
                out, untouched = guarded(shape, dtype, tag, len(expected), target.device)
                data = dt.reorder(data, out=out)
                assert torch.equal(data.buffer.cpu(), expected) and untouched()
            assert torch.equal(dt.reorder(data).cpu().view(bits.dtype), bits)
        except dt.Unimplemented as declined:
            assert "loop nests" in str(declined)
            reject()

    check()


VIEWS = {
    "an odd start": lambda x: x.flatten()[1:85].view(7, 12),
    "a corner": lambda x: x[3:10, 5:17],
    "every other column": lambda x: x[:7, 1:25:2],
    "transposed": lambda x: x.T[2:9, 1:13],
}


@pytest.mark.parametrize("into", VIEWS)
@pytest.mark.parametrize("source", [*VIEWS, "expanded"])
@pytest.mark.sampled(7)
def test_views_on_either_side(source, into, target):
    view = VIEWS.get(source, lambda x: x[1, 3:15].expand(7, 12))
    src, expected = integers(16, 26), torch.full((16, 26), 99, dtype=F16)
    memory = expected.to(target.device, copy=True)
    VIEWS[into](expected).copy_(view(src))
    dt.reorder(view(src.to(target.device)), out=VIEWS[into](memory))
    assert torch.equal(memory.cpu(), expected)


def test_plain_results_have_the_tags_strides(target):
    src = torch.randn(2, 3, 4, 5, device=target.device).permute(1, 0, 3, 2)
    assert dt.reorder(src).is_contiguous() and dt.reorder(src, "nhwc").is_contiguous(memory_format=torch.channels_last)
    copy = dt.reorder(src, "badc")
    assert type(copy) is torch.Tensor and copy.stride() == src.stride() and copy.data_ptr() != src.data_ptr()
    assert dt.reorder(src[0, 0, 0, 0], out_dtype="s8").shape == ()


@pytest.mark.slow
def test_offsets_past_32_bits(target):
    if target.interpreted:
        pytest.skip("the interpreter would copy 2 GiB")
    memory = torch.empty(2**31 + 64, dtype=S8, device=target.device)  # Pages that nothing touches cost nothing.
    far, values = memory.as_strided((3, 40), (2**30, 1)), integers(3, 40, dtype=S8).to(target.device)
    dt.reorder(values.T.contiguous().T, out=far)
    assert torch.equal(far, values) and torch.equal(dt.reorder(far, "ba"), values)


NUMBERS = [0.25, 0.5, 0.75, 1, 1.0626, 1.5, 1.9, 2.5, 3.5, 5, 6.5, 7.5, 15.5, 127.5, 128, 255.5, 257, 464, 465, 1e-3]
NUMBERS += [
    1 + 2**-8 + 2**-30,
    32767.5,
    61440,
    65520,
    2**24 + 1,
    2**31 - 1,
    2**31,
    2**32,
    2**53 + 1,
    2**63,
    2**64,
    1e39,
]
NUMBERS = [0, -0.0, math.nan, *(sign * number for number in (*NUMBERS, 2**-20, math.inf) for sign in (1, -1))]


def decode(codes, type):
    """The numbers that a tensor of codes stands for."""
    if type.name == "f4_e2m1":
        return F4_VALUES[codes.long()].tolist()
    if type.name == "e8m0":
        return [math.nan if code == 255 else 2.0 ** (code - 127) for code in codes.tolist()]
    if type.bits == 4:
        return [code - 16 * (code > type.max) for code in codes.tolist()]
    return codes.view(type.dtype).tolist()


@functools.cache
def magnitudes(type):
    """Of a narrow float type, by code."""
    codes = torch.arange(2 ** (type.bits - 1)).to(BITS[max(type.bits // 8, 1)])
    values = [value for value in decode(codes, type) if math.isfinite(value)]
    beyond = [2 * values[-1] - values[-2]] * (type.name not in ("f4_e2m1", "f8_e4m3"))  # Those two saturate.
    return torch.tensor(values + beyond, dtype=torch.float64)


def encode(numbers, type):
    """Nearest, ties to even, by search."""
    if type.kind == "bool":
        return torch.tensor([number != 0 for number in numbers]).view(U8)
    if type.kind == "int":
        held = [0 if number != number else round(min(max(number, type.min), type.max)) for number in numbers]
        return torch.tensor(held).to(U8) & 15 if type.bits == 4 else torch.tensor(held, dtype=type.dtype)
    exact = torch.tensor([float(number) for number in numbers], dtype=torch.float64)
    if type.bits >= 32:
        return exact.to(type.dtype)
    if type.name == "e8m0":
        powers = [math.frexp(abs(each))[1] + 126 if each else 0 for each in exact.tolist()]
        return torch.tensor(powers).clamp(0, 254).where(exact.isfinite(), 255).to(U8)
    table, size = magnitudes(type), exact.abs().nan_to_num(math.inf)
    above = torch.searchsorted(table, size).clamp(1, len(table) - 1)
    middle = (table[above - 1] + table[above]) / 2
    codes = above - ((size < middle) | ((size == middle) & (above % 2 == 1))).long()
    sign = 1 << (type.bits - 1)
    return (codes + sign * exact.signbit()).where(~exact.isnan(), sign - 1).to(BITS[max(type.bits // 8, 1)])


def as_bytes(codes, type):
    return nibbles(codes) if type.bits == 4 else codes.view(U8)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_pair_of_types(source, target):
    codes = encode(NUMBERS, source)
    src = dt.Packed.from_buffer(as_bytes(codes, source).to(target.device), codes.shape, source.name, "a")
    # Each pair costs Triton a compilation, so there each type is written from f32 and read into it.
    for type in [data_type(F32)] if target.family == "triton" and source.dtype is not F32 else TYPES:
        numbers = decode(codes, source)
        if "f64" not in (source.name, type.name) and (source.is_float or type.is_float):
            numbers = torch.tensor(numbers, dtype=torch.float64).float().tolist()
        try:
            result = bytes_of(dt.reorder(src, out_dtype=type.name))
        except dt.Unimplemented:
            assert not {source.name, type.name} <= set(common(target)) and target.family != "ref"
            continue
        got = torch.stack((result & 15, result >> 4), 1).flatten()[: len(codes)] if type.bits == 4 else result
        expected = decode(encode(numbers, type), type)
        assert list(map(repr, decode(got, type))) == list(map(repr, expected)), f"{source} to {type}"


@pytest.mark.parametrize("type", [type for type in TYPES if type.bits >= 8 and type.kind != "bool"], ids=str)
@pytest.mark.sampled(4)
def test_a_transpose_in_one_type_keeps_nan_payloads_and_low_bits(type, target):
    bits = random_bits((9, 20), type.bits // 8)
    bits[0] = -1 - torch.arange(20) if type.bits > 8 else 255
    result = dt.reorder(packed(bits, type.name, "ab", target.device), "ba")
    assert torch.equal(bytes_of(result), laid_out(bits, "ba").view(U8))


@pytest.mark.parametrize("type", ["s4", "u4", "f4_e2m1"])
@pytest.mark.parametrize(("shape", "tag"), [((3, 5), "ab"), ((6, 64), "ab"), ((7, 9), "ba"), ((5, 20), "BA4a8b2a")])
@pytest.mark.sampled(5)
def test_four_bit_data_fills_the_low_nibble_first(shape, tag, type, target):
    codes = torch.randint(16, shape, dtype=U8)
    values = torch.tensor(decode(codes.flatten(), data_type(type)), dtype=F32).view(shape)
    expected = nibbles(laid_out(codes, tag))
    out, untouched = guarded(shape, type, tag, len(expected), target.device)
    assert torch.equal(dt.reorder(values.to(target.device), out=out).buffer.cpu(), expected) and untouched()
    assert torch.equal(dt.reorder(out, out_dtype=F32).cpu(), values)
    again = dt.reorder(out)
    assert (again.data_type, again.tag) == (type, "ab") and torch.equal(again.buffer.cpu(), nibbles(codes.flatten()))


@pytest.mark.parametrize("tag", ["abc", "acb", "aCB4b8c"])
@pytest.mark.parametrize(
    ("table", "block"),
    [
        ((), None),
        ((1, 10, 1), None),
        ((2, 1, 20), None),
        ((2, 10, 20), None),
        ((2, 3, 20), (4, 1)),
        ((1, 2, 3), (5, 8)),
    ],
    ids=str,
)
@pytest.mark.sampled(5)
def test_scales_and_zero_points_on_both_sides(table, block, tag, target):
    shape = (2, 10, 20)
    src, old = integers(*shape, limit=40, dtype=S8), integers(*shape, dtype=U8)
    given = {
        "src_scales": 2.0 ** integers(*table, limit=1),
        "dst_scales": (2.0 ** integers(*table, limit=1)).half(),
        "src_zero_points": integers(*table, dtype=S32),
        "dst_zero_points": integers(*table, limit=200, dtype=U8),
    }
    mul, div, sub, add = (
        spread(each, shape, block) if block else each for each in map(torch.Tensor.double, given.values())
    )
    expected = ((mul * (src - sub) + 0.5 * (old.double() - 1)) / div + add).round().clamp(0, 255).to(U8)
    out = packed(old, U8, tag, target.device)
    chain = [post.sum(out, 0.5, 1)]
    dt.reorder(src.to(target.device), **moved(target.device, **given), block=block, post_ops=chain, out=out)
    assert torch.equal(out.buffer.cpu(), laid_out(expected, tag))


def test_the_chain_runs_before_the_division(target):
    old, two = torch.full((4,), 2.0, device=target.device), torch.tensor(2.0, device=target.device)
    chain = [post.sum(old, 2.0), post.eltwise("square"), post.binary("sub", 4.0)]
    assert dt.reorder(old, dst_scales=two, post_ops=chain, out=old).tolist() == [16] * 4


def test_uint8_scales_are_e8m0_codes(target):
    scales = torch.tensor([[126, 127, 130]], dtype=U8, device=target.device)
    result = dt.reorder(torch.ones(1, 5, device=target.device), src_scales=scales, block=(1, 2))
    assert result.tolist() == [[0.5, 0.5, 1, 1, 8]]


def test_the_example_of_compensation(target):
    src = torch.tensor([[1, 2, 3], [4, 5, -7]], dtype=S8, device=target.device)
    buffer = dt.reorder(src, compensation=dt.Compensation(s8s8=1, zero_point=1)).buffer
    assert buffer[:8].view(S8).tolist() == [1, 2, 3, 4, 5, -7, 0, 0]
    assert buffer[8:].view(S32).tolist() == [-768, -256, -6, -2]


@pytest.mark.parametrize(
    ("shape", "tag", "mask", "table_tag"),
    [
        ((19, 6, 3), "ABc4b16a4b", 1, "Abc16a"),
        ((20, 70), "BA16a64b4a", 2, "aB64b"),
        ((5, 3, 2, 3), "Abcd4a", 3, "Abcd4a"),
        ((5, 3, 7), "bac", 3, "bac"),
        ((2, 9, 20), "aCB4b16c4b", 5, "aCb16c"),
        ((3, 70, 5), "acb", 5, "acb"),
    ],
)
@pytest.mark.sampled(2)
def test_compensation_sums_the_stored_values(shape, tag, mask, table_tag, target):
    src, compensation = integers(*shape, limit=200), dt.Compensation(mask, mask, scale_adjust=0.5)
    stored = (src * 3 * 0.5).round().clamp(-128, 127).to(S8)
    sums = laid_out(stored.sum([dim for dim in range(len(shape)) if not mask >> dim & 1], True, dtype=S32), table_tag)
    data, tables = laid_out(stored, tag).view(U8), torch.cat((-128 * sums, -sums)).view(U8)
    size = len(data) + -len(data) % 4 + len(tables)
    out, untouched = guarded(shape, "s8", tag, size, target.device, compensation=compensation)
    dt.reorder(src.to(target.device), src_scales=torch.tensor(3.0, device=target.device), out=out)
    assert torch.equal(out.buffer[: len(data)].cpu(), data) and untouched()
    assert torch.equal(out.buffer[-len(tables) :].cpu(), tables)
    assert torch.equal(dt.reorder(out).cpu(), stored)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_family_takes_the_common_types(name, target):
    shape, source, tag = LAYOUTS[name]
    scales = {"dst_scales": torch.ones((shape[0],) + (1,) * (len(shape) - 1), device=target.device)}
    types = common(target)
    for first, second in zip(types * 2, types + types[1:] + types[:1], strict=True):
        src = packed(random_bits(shape, data_type(first).bits // 8), first, source, target.device)
        options = scales | {"compensation": dt.Compensation(1, 1)} if second == "s8" else {}
        try:
            assert dt.explain(dt.reorder, src, tag, out_dtype=second, **options).impl.startswith(target.family)
        except dt.Unimplemented as declined:
            pytest.fail(str(declined))
