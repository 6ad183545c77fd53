"""A prompt's attention against float64, on every family of C++ kernels and on the reference."""

import math

import pytest
import torch
from torch.testing import assert_close

import dnnl_torch as dt
from dnnl_torch.backends.cpu.isa import FEATURES, usable_families
from dnnl_torch.ops.attend_prompt import attend_prompt
from tests.calls import Recorder
from tests.guarded import guarded

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(params=[*usable_families(), "ref"], ids="{}-cpu".format)
def any_family(request):
    with dt.using(request.param):
        yield request.param


def new_prompt(
    sequences=1, heads=2, key_heads=1, tokens=21, cached=0, channels=8, value_channels=None, dtype=F32, **options
):
    """The arguments of `attend_prompt`, by name, laid out as a model's projections leave them."""
    length = cached + tokens
    shapes = (tokens, heads, channels), (length, key_heads, channels), (length, key_heads, value_channels or channels)
    q, keys, values = (torch.randn(sequences, *shape).to(dtype).transpose(1, 2) for shape in shapes)
    call = {"q": q, "keys": keys, "values": values, "scale": 2 * channels**-0.5, "causal": options.get("causal", True)}
    if options.get("sinks"):
        call["sinks"] = (2 * torch.randn(heads)).to(dtype)
    if window := options.get("window"):
        call["mask"] = torch.ones(tokens, length, dtype=torch.bool).triu(cached + 1 - window)
    if padding := options.get("padding"):  # For each sequence, a slice of hidden keys.
        call["mask"] = torch.ones(sequences, 1, length, dtype=torch.bool)
        for row, hidden in zip(call["mask"], padding, strict=True):
            row[:, hidden] = False
    if share := options.get("scattered"):
        call["mask"] = torch.rand(sequences, tokens, length) < share
    return call


def sight(call):
    """[B, T, S]"""
    (sequences, _, tokens, _), length = call["q"].shape, call["keys"].shape[2]
    is_past = torch.arange(length) <= torch.arange(length - tokens, length)[:, None]
    return ((is_past | (not call["causal"])) & call.get("mask", True)).expand(sequences, tokens, length)


def expected(call):
    """A token at a time, from the keys that it sees alone. BLAS is avoided, as it is not always right under qemu."""
    q, seen = call["q"].double(), sight(call)
    group = q.shape[1] // call["keys"].shape[1]
    keys, values = (call[name].double().repeat_interleave(group, 1) for name in ("keys", "values"))
    sinks = call.get("sinks", torch.full(q.shape[1:2], -math.inf)).double()[:, None]
    result = q.new_zeros(len(q), q.shape[2], q.shape[1], values.shape[3])
    for sequence, token in seen.any(-1).nonzero().tolist():
        visible = seen[sequence, token].nonzero()[:, 0]
        scores = (q[sequence, :, token, None] * keys[sequence].index_select(1, visible)).sum(-1) * call["scale"]
        shares = torch.cat((scores, sinks), 1).softmax(1)[:, :-1, None]
        result[sequence, token] = (shares * values[sequence].index_select(1, visible)).sum(1)
    return result


def check(call, atol=1e-5):
    """The result is float64's, rounded once."""
    result = attend_prompt(**call)
    assert result.dtype is call["q"].dtype and result.is_contiguous()
    rtol = torch.finfo(result.dtype).eps * 0.51
    assert_close(result.double(), expected(call), rtol=rtol, atol=atol, equal_nan=True)
    return result


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


CASES = {
    "one token": {"tokens": 1, "heads": 1},
    "groups that straddle panels": {"sequences": 2, "heads": 6, "key_heads": 2, "tokens": 13, "channels": 7},
    "a group wider than a panel": {"heads": 35, "tokens": 3, "channels": 3},
    "one past a block": {"heads": 1, "tokens": 97},
    "a cached prefix": {"tokens": 9, "cached": 200, "channels": 17},
    "several tasks for a head": {"heads": 4, "tokens": 18, "channels": 256},
    "narrower values": {"channels": 72, "value_channels": 11},
    "wider values": {"channels": 5, "value_channels": 35, "causal": False},
    "padding on the left": {"sequences": 3, "tokens": 12, "cached": 95, "padding": [slice(0), slice(9), slice(100)]},
    "padding on the right": {"sequences": 2, "causal": False, "padding": [slice(4, None), slice(None)]},
    "padding between turns": {"sequences": 2, "tokens": 7, "cached": 200, "padding": [slice(90, 195), slice(3, 4)]},
    "a window": {"tokens": 40, "cached": 70, "window": 9},
    "a window over blocks": {"tokens": 11, "cached": 290, "window": 110},
    "sinks": {"heads": 6, "key_heads": 2, "tokens": 7, "cached": 95, "window": 30, "sinks": True},
    "sinks and no key in sight": {"tokens": 5, "padding": [slice(3)], "sinks": True},
    "any mask": {"sequences": 2, "tokens": 10, "cached": 100, "scattered": 0.3, "causal": False},
}


@pytest.mark.parametrize("case", CASES)
def test_matches_float64(any_family, case):
    call = new_prompt(**CASES[case])
    assert dt.explain(attend_prompt, **call).impl.startswith(any_family)
    check(call)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("case", ["groups that straddle panels", "a cached prefix", "sinks"])
def test_16_bit_types_are_rounded_once(any_family, case, dtype):
    check(new_prompt(**CASES[case], dtype=dtype))


@pytest.mark.parametrize("channels", [2, 67, 64, 134])
def test_bf16_is_scored_in_pairs_where_the_cpu_multiplies_them(family, channels):
    call = new_prompt(heads=3, tokens=13, cached=95, channels=channels, value_channels=5, dtype=BF16, window=100)
    has_pairs = family == "avx512" and FEATURES & {"avx512_bf16", "amx_bf16"} == {"avx512_bf16"} and channels % 2 == 0
    (kernel,) = dt.explain(attend_prompt, **call).kernels
    assert kernel.variant == ("bf16 as f32, scores from pairs" if has_pairs else "bf16 as f32")
    result = check(call)
    strided = {"q": call["q"].mT.contiguous().mT, "keys": call["keys"].repeat_interleave(2, 3)[..., ::2]}
    assert torch.equal(attend_prompt(**call | strided), result)
    assert torch.equal(attend_prompt(**call | {name: guarded(call[name]) for name in strided}), result)

    # Only the product of pairs takes a subnormal key as zero.
    q, keys = torch.full((1, 1, 1, channels), 2.0**120), torch.zeros(1, 1, 2, channels)
    keys[0, 0, 1, 0] = 2.0**-127
    operands = (each.to(BF16) for each in (q, keys, torch.tensor([-1.0, 1.0]).view(1, 1, 2, 1)))
    assert (attend_prompt(*operands, scale=1.0).item() == 0) == has_pairs


def test_scores_far_apart_and_far_from_zero(any_family):
    call = new_prompt(tokens=4, cached=200, channels=1) | {"scale": 1.0}
    call["q"] = torch.tensor([1.0, -1.0]).view(1, 2, 1, 1).expand(1, 2, 4, 1)
    for step, offset in (3, 0), (1 / 8, -300):  # For the first head, each block has a new top.
        call["keys"] = (offset + step * torch.arange(204.0)).view(1, 1, 204, 1)
        check(call, atol=2e-4)


@pytest.mark.parametrize("at_start", [False, True])
def test_any_strides_and_nothing_outside_the_operands_is_read(any_family, at_start):
    call = new_prompt(sequences=2, tokens=5, cached=6, channels=67, dtype=BF16, scattered=0.5, sinks=True)
    strided = {
        "q": call["q"].mT.contiguous().mT,
        "keys": call["keys"].repeat(1, 1, 1, 2)[..., ::2],
        "values": call["values"][:1].expand_as(call["values"]),
        "sinks": call["sinks"].repeat(2)[::2],
    }
    check(call | strided)
    check({name: guarded(x, at_start=at_start) if torch.is_tensor(x) else x for name, x in call.items()})


@pytest.mark.parametrize("empty", ["sequences", "tokens", "heads"])
def test_a_size_of_zero(any_family, empty):
    call = new_prompt(cached=3, **{empty: 0})
    assert attend_prompt(**call).shape == call["q"].transpose(1, 2).shape


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e30])
@pytest.mark.parametrize("operand", ["keys", "values"])
@pytest.mark.parametrize("options", [{"window": 5}, {"scattered": 0.5}], ids=["window", "any mask"])
def test_a_key_bears_only_on_the_tokens_that_see_it(any_family, options, operand, value):
    call = new_prompt(tokens=12, cached=90, channels=7, **options)
    before, sees = attend_prompt(**call), sight(call)[..., 94]
    call[operand][:, :, 94] = value
    after = attend_prompt(**call)
    assert sees.any() and not sees.all() and same_bits(after[~sees], before[~sees])
    assert math.isfinite(value) or not after[sees].isfinite().any()


@pytest.mark.parametrize("operand", ["q", "sinks", "values"])
def test_nan_reaches_the_results_that_it_bears_on_and_no_others(any_family, operand):
    call = new_prompt(tokens=6, sinks=True)
    before = attend_prompt(**call)
    call[operand][(0, 0, 3, 2)[: call[operand].ndim]] = math.nan
    after = check(call)
    is_number = ~after.isnan()
    assert not is_number.all() and same_bits(after[is_number], before[is_number])


def test_a_nan_value_shows_however_faint_its_weight(any_family):
    call = new_prompt(heads=1, tokens=2, channels=1) | {"q": torch.ones(1, 1, 2, 1)}
    call["keys"][0, 0, 1], call["values"][0, 0, 1] = -1e4, math.nan
    assert attend_prompt(**call).isnan().flatten().tolist() == [False, True]


def test_bits_depend_on_neither_the_threads_nor_the_other_tokens(family):
    call, threads = new_prompt(heads=3, tokens=110, cached=90, channels=32, window=120), torch.get_num_threads()
    results = []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(attend_prompt(**call))
    finally:
        torch.set_num_threads(threads)
    last = attend_prompt(**call | {"q": call["q"][:, :, -7:], "mask": call["mask"][-7:]})
    assert same_bits(*results) and same_bits(last, results[0][:, -7:])


def test_what_the_kernels_decline_runs_on_the_reference():
    call = new_prompt(scattered=0.5)
    for other in call | {"mask": call["mask"].mT}, new_prompt(dtype=torch.float64):
        assert dt.explain(attend_prompt, **other).impl == "ref:any"
        with dt.using("ref"):
            check(other)


REFUSALS = {
    "q has shape": lambda c: {"q": c["q"][0]},
    "q has type s32": lambda c: {"q": c["q"].int()},
    "q has 3 heads": lambda c: {"q": c["q"][:, :3]},
    "keys is None": lambda c: {"keys": None},
    r"keys has shape .* expected \[B, KV, S, D\]": lambda c: {"keys": c["keys"][..., 1:]},
    "expected KV, S and D from 1": lambda c: {"keys": c["keys"][:, :0], "values": c["values"][:, :0]},
    "expected a key for each of 21 tokens": lambda c: {"keys": c["keys"][:, :, 1:], "values": c["values"][:, :, 1:]},
    "values has shape": lambda c: {"values": c["values"][:, :, 1:]},
    "values has type f16; expected f32": lambda c: {"values": c["values"].half()},
    "mask has type f32": lambda c: {"mask": torch.ones(21, 21)},
    "mask has shape": lambda c: {"mask": torch.ones(21, 20, dtype=torch.bool)},
    "sinks has shape": lambda c: {"sinks": torch.ones(2)},
    "scale is nan": lambda c: {"scale": math.nan},
    "causal is 1": lambda c: {"causal": 1},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    attend_prompt(**(call := new_prompt(heads=4, key_heads=2)))
    with pytest.raises(dt.InvalidArguments, match=message):
        attend_prompt(**call | REFUSALS[message](call))


def test_there_is_no_gradient():
    call = new_prompt()
    call["q"].requires_grad_()
    with pytest.raises(dt.Unimplemented, match="attend_prompt has no derivative"):
        attend_prompt(**call).sum().backward()


def test_opcheck():
    with Recorder() as recorder:
        attend_prompt(**new_prompt(window=4, sinks=True))
    ((op, args),) = recorder.calls.items()
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
