"""A few seeds of tools/fuzz on every family, and proof that it notices a fault."""

import pytest
import torch

import dnnl_torch as dt
from tests.products import EMULATED
from tools.fuzz import __main__ as command
from tools.fuzz.calls import OPERATORS
from tools.fuzz.trial import DECLINED, Trial


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 72), marks=pytest.mark.slow)], ids=["few", "more"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_random_calls_match_the_reference(operator, seeds, target):
    if target == ("ref", "cpu"):
        pytest.skip("it would be compared with itself")
    costly = target.family == "triton" or EMULATED
    device, elements = torch.device(target.device), 2000 if target.interpreted or EMULATED else 100_000
    chosen = {Trial(operator, seed, device, target.family, elements).run() for seed in seeds[:: 3 if costly else 1]}
    if chosen == {DECLINED}:
        pytest.skip("the family declines all these calls")
    assert {name.partition(":")[0] for name in chosen - {DECLINED}} == {target.family}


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
        if dt.core.dispatch.restriction() != "ref":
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
