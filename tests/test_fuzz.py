"""A few seeds of tools/fuzz on every family, and proof that it notices a fault."""

import math

import pytest
import torch

import dnnl_torch as dt
from tests.products import EMULATED
from tools.fuzz import __main__ as command
from tools.fuzz.calls import OPERATORS
from tools.fuzz.draw import Draw
from tools.fuzz.trial import DECLINED, Trial


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 72), marks=pytest.mark.slow)], ids=["few", "more"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_random_calls_match_the_reference(operator, seeds, target):
    if target == ("ref", "cpu"):
        pytest.skip("it would be compared with itself")
    step, elements = (6, 500) if target.interpreted or EMULATED else (1 if target.device == "cpu" else 4, 100_000)
    trials = (Trial(operator, seed, torch.device(target.device), target.family, elements) for seed in seeds[::step])
    chosen = {trial.run() for trial in trials}
    if chosen == {DECLINED}:
        pytest.skip("the family declines all these calls")
    assert {name.partition(":")[0] for name in chosen - {DECLINED}} == {target.family}


def test_an_empty_shape_is_bounded_too():
    shapes = [Draw(str(seed), torch.device("cpu"), 1000).shape() for seed in range(2000)]
    assert any(0 in shape for shape in shapes)
    assert max(math.prod(filter(None, shape)) for shape in shapes) <= 1000


def wrong_element(result):
    (result.buffer if isinstance(result, dt.Packed) else result).detach()[..., -1:] = 77


def stray_write(result):
    torch.empty(0, dtype=torch.uint8).set_(getattr(result, "buffer", result).untyped_storage())[:1] = 77


@pytest.mark.parametrize(
    ("operator", "fault"),
    [*((name, wrong_element) for name in ("eltwise", "grouped_gemm", "moe")), ("reorder", stray_write)],
)
def test_a_fault_is_reported_with_the_command_that_repeats_it(operator, fault, monkeypatch, capsys):
    right = getattr(dt, operator)

    def faulty(*arguments, **options):
        result = right(*arguments, **options)
        if dt.core.request.restriction() != "ref":
            fault(result)
        return result

    monkeypatch.setattr(dt, operator, faulty)
    monkeypatch.setattr(command, "MOST_FAILURES", 1)
    assert command.main([operator.upper(), "--device", "cpu", "--elements", "500", "--seconds", "20"]) == 1
    repeat, _, message, *_ = capsys.readouterr().out.splitlines()
    assert "is wrong in" in message
    assert command.main(repeat.split()[3:]) == 1
    monkeypatch.undo()
    assert command.main(repeat.split()[3:]) == 0
