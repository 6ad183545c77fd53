"""Attention over the cache against float64, on every family."""

import math

import pytest
import torch
from torch.testing import assert_close

import dnnl_torch as dt
from dnnl_torch.ops.attend import attend
from tests.attention import attended, new_step
from tests.calls import Recorder

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {torch.float64: 1e-12, F32: 3e-6, BF16: 2e-2, F16: 3e-3}

MODELS = {
    "qwen3": {"sequences": 1, "heads": 8, "key_heads": 1, "channels": 128, "norm": "head"},
    "olmoe": {"heads": 2, "channels": 80, "norm": "all", "clip": 0.9, "eps": 0.1},
    "glm": {"sequences": 1, "heads": 12, "key_heads": 1, "channels": 96, "width": 48, "norm": "head"},
    "gpt-oss": {"channels": 64, "width": 32, "half_tables": True, "sinks": True, "window": 37},
    "wide heads": {"sequences": 1, "heads": 3, "key_heads": 1, "channels": 256, "position": 40},
    "many small heads": {"sequences": 1, "heads": 19, "key_heads": 1, "channels": 7, "width": 4, "position": 9},
}
HISTORIES = {
    "empty": {"position": 0},
    "one slot": {"position": 0, "capacity": 1},
    "last slot": {"position": 64, "capacity": 65},
    "long": {"sequences": 1, "key_heads": 1, "heads": 2, "position": 600, "capacity": 700, "padding": [range(260)]},
    "window of one": {"window": 1},
    "window past the start": {"window": 75},
    "holes": {"padding": [range(0, 70, 3), range(66)], "window": 68},
    "all masked": {"padding": [range(70), range(71)]},
    "all masked but sinks": {"padding": [range(70), range(71)], "sinks": True},
}


def check(step):
    expected, dtype = attended(**step), step["qkv"].dtype
    for ours, true in zip((attend(**step), step["keys"], step["values"]), expected, strict=True):
        assert ours.dtype is dtype
        assert_close(ours.cpu().double(), true, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype], equal_nan=True)


def check_on(target, **options):
    """No family may decline, but for the interpreter with bf16."""
    step = new_step(**options, device=target.device)
    if target.interpreted and options.get("dtype") is BF16:
        pytest.skip("Triton's interpreter gets bf16 wrong")
    try:
        assert dt.explain(attend, **step).impl.startswith(target.family)
    except dt.Unimplemented as declined:
        pytest.fail(str(declined))
    check(step)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_models(target, model, dtype):
    check_on(target, **MODELS[model], dtype=dtype)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_histories(target, history, dtype):
    check_on(target, **HISTORIES[history], dtype=dtype)


def test_float64(device):
    check(new_step(**MODELS["olmoe"], dtype=torch.float64, device=device))


def test_views_and_mixed_types(target):
    step = new_step(norm="head", sinks=True, padding=[[1], [2, 3]], dtype=F16, device=target.device)
    step["keys"] = step["keys"].permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    for name in "qkv", "values", "mask":
        step[name] = torch.cat((step[name][..., :1], step[name]), -1)[..., 1:]
    step |= {name: step[name][:1].float() for name in ("cos", "sin")}
    check(step | {"q_norm": None, "k_norm": step["k_norm"].float(), "sinks": step["sinks"].float()})


def test_large_scores_do_not_overflow(target):
    step = new_step(sinks=True, scale=300.0, device=target.device)
    step["sinks"][:2] = torch.tensor([1e5, -math.inf])
    assert_close(attend(**step).cpu().double(), attended(**step)[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("poisoned", ["qkv", "keys", "values"])
def test_nan_in_sight_reaches_its_own_sequence_alone(target, poisoned):
    step = new_step(heads=2, key_heads=1, clip=5.0, dtype=F16, device=target.device)
    clean = attend(**step)
    step[poisoned][(0,) if poisoned == "qkv" else (0, 0, 3)] = math.nan
    result = attend(**step)
    assert result[0].isnan().all() and torch.equal(result[1], clean[1])


def test_one_plan_serves_each_position_and_the_capacity_changes_no_bit(target):
    step = new_step(sequences=1, heads=2, key_heads=1, position=63, capacity=66, device=target.device)
    for _ in range(3):
        check(step)
        step["position"] += 1
    step["position"] -= 1
    grown = {name: torch.cat([step[name]] * 9, 2) for name in ("keys", "values")}
    if target.family != "ref":
        assert torch.equal(attend(**step), attend(**step | grown))


@pytest.mark.parametrize("position", [-1, 80, 2**32 + 1])
def test_a_position_outside_the_cache(target, position):
    step = new_step(position=79, device=target.device)
    outside, before = step | {"position": torch.tensor([position], device=target.device)}, step["keys"].clone()
    if target.family == "triton" or target.device == "cuda":
        step["position"].fill_(min(max(position, 0), 79))
        assert torch.equal(attend(**outside), attend(**step))
    else:
        with pytest.raises(dt.InvalidArguments, match=f"position is {position}; expected .* from 0 to 79"):
            attend(**outside)
        assert_close(step["keys"], before, rtol=0, atol=0, equal_nan=True)


def test_no_sequences(target):
    assert attend(**new_step(sequences=0, device=target.device)).shape == (0, 128)


def test_threads_change_no_bit(family):
    step, threads = new_step(sequences=1, channels=64, position=1500, capacity=1501), torch.get_num_threads()
    results = []
    try:
        for count in 1, 2, 5:
            torch.set_num_threads(count)
            results.append(attend(**step))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)
    check(step)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
@pytest.mark.parametrize("sequences", [1, 16])
def test_one_cuda_graph_serves_every_position(sequences):
    step = new_step(sequences, 32, 4, 128, capacity=4200, position=4199, norm="head", dtype=BF16, device="cuda")
    attend(**step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = attend(**step)
    for position in 4199, 2048, 200, 0:
        step["position"].fill_(position)
        graph.replay()
        assert_close(result.cpu().double(), attended(**step)[0], rtol=2e-2, atol=3e-3 if position > 200 else 2e-2)


REFUSALS = {
    "heads is 3; expected a multiple": lambda s: {"heads": 3},
    "heads is True": lambda s: {"heads": True},
    "qkv has shape": lambda s: {"qkv": s["qkv"][:, 1:]},
    "keys has type f16; expected f32": lambda s: {"keys": s["keys"].half()},
    "keys has shape": lambda s: {"keys": s["keys"][:, :, :0]},
    "keys overlaps values": lambda s: {"keys": s["values"]},
    "values has shape .* overlaps itself": lambda s: {"values": s["values"][:1].expand_as(s["keys"])},
    "values has shape": lambda s: {"values": s["values"][:, :, 1:]},
    "position is s32": lambda s: {"position": s["position"].int()},
    "position is 3; expected a tensor": lambda s: {"position": 3},
    "expected a width from 1 to 16": lambda s: {"half_tables": True},
    "sin has shape": lambda s: {"sin": s["sin"][:, 2:]},
    "k_norm has shape": lambda s: {"k_norm": torch.ones(128)},
    "sinks has shape": lambda s: {"sinks": torch.ones(2)},
    "mask has type f32": lambda s: {"mask": torch.ones(2, 80)},
    "mask has shape": lambda s: {"mask": torch.ones(2, 71, dtype=torch.bool)},
    "window is 0": lambda s: {"window": 0},
    "scale is nan": lambda s: {"scale": math.nan},
    "clip is -1": lambda s: {"clip": -1},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    attend(**(step := new_step()))
    with pytest.raises(dt.InvalidArguments, match=message):
        attend(**step | REFUSALS[message](step))


def test_the_cache_counts_as_written_and_there_is_no_gradient():
    step = new_step()
    for _ in range(2):
        product = (torch.ones((), requires_grad=True) * step["values"]).sum()
        attend(**step)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()
    step["qkv"].requires_grad_()
    with pytest.raises(dt.Unimplemented, match="attend has no derivative"):
        attend(**step).sum().backward()


def test_opcheck(device):
    with Recorder() as recorder:
        attend(**new_step(position=79, norm="head", sinks=True, padding=[[]], window=80, clip=2.0, device=device))
    ((op, args),) = recorder.calls.items()
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
