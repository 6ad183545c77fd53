"""The harness refuses wrong results and reports faults, every suite runs, and the chart follows the figures."""

import dataclasses
import json
import re
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import chart, models, report, runner, timing
from benchmarks.case import Case, Contest

CPU = torch.device("cpu")


def row_of(**candidates):
    return runner.run("suite", Case("case", lambda: Contest(candidates, rounds=1, repeats=1)), CPU)


@pytest.mark.parametrize("wrong", [torch.tensor([1.0, 1.1]), torch.tensor([1.0, torch.nan]), torch.ones(1)], ids=str)
def test_a_wrong_result_is_not_timed(wrong):
    row = row_of(ours=lambda: wrong, theirs=lambda: torch.ones(2))
    assert row.error.startswith("AssertionError") and not row.seconds


def test_a_lone_candidate_needs_an_expected_value():
    assert "nothing to check against" in row_of(ours=lambda: torch.ones(2)).error


def test_ratios_and_their_geometric_mean():
    rows = [report.Row("s", "", "case", {"ours": 1.0, "a": a, "b": 4.0}) for a in (2.0, 8.0)]
    assert rows[0].ratios == {"a": 2, "b": 4, "best": 2}
    assert re.findall(r"[\d.]+", report.table(rows).splitlines()[-1]) == ["4.00", "4.00", "2.83"]


def test_real_routing_keeps_its_histogram():
    histogram = models.GRANITE_HISTOGRAMS[512, 2]
    ids, _ = models.routing_like(histogram, 8, CPU)
    assert ids.flatten().bincount().tolist() == list(histogram) and ids.sort().values.diff().all()


def test_the_command_writes_json_that_the_chart_draws(tmp_path, capsys):
    pytest.importorskip("transformers")
    results, picture = tmp_path / "results.json", tmp_path / "chart.svg"
    assert (
        command.main(["GPU_MOE", "--tiny", "--device", "cpu", "-k", "^forward: mixtral", "--json", str(results)]) == 0
    )
    assert "geometric mean" in capsys.readouterr().out
    chart.main([str(results), str(picture), "--groups", "Forward"])
    texts = [element.text for element in ElementTree.parse(picture).iter()]
    rows = [report.Row(**row) for row in json.loads(results.read_text())["rows"]]
    assert len(rows) == 3 and all(row.name in texts and f"{row.ratios['transformers']:.2f}x" in texts for row in rows)


def test_bars_are_in_proportion():
    rows = [report.Row("s", "g", "<&>", {"ours": 1.0, "theirs": seconds}) for seconds in (1.5, 3.0)]
    shapes = ElementTree.fromstring(chart.draw(rows, "device"))
    *_, short, long = (float(shape.get("width")) for shape in shapes if shape.get("fill") == chart.OURS)
    assert long == 2 * short


@pytest.mark.parametrize(
    ("main", "arguments", "message"),
    [
        (command.main, ["moo"], "there is no suite 'moo'"),
        (command.main, ["-k", "("], "no regular expression"),
        (command.main, ["--json", "."], "expected a file"),
        (chart.main, [__file__, "chart.svg"], "holds no results"),
        (chart.main, ["chart.svg", "results.json"], "expected a name ending in .svg"),
    ],
)
def test_refused(main, arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("suite", runner.suite_names())
def test_a_case_of_every_group_runs_at_a_tiny_size(suite, monkeypatch):
    measure = timing.measure
    monkeypatch.setattr(
        timing, "measure", lambda c, device: measure(dataclasses.replace(c, rounds=1, repeats=1), device)
    )
    cases = {case.group: case for case in runner.Selection(CPU, re.compile(""), tiny=True).cases(suite)}
    rows = [runner.run(suite, case, CPU) for case in cases.values()]
    assert [row.error for row in rows if row.error] == []
    assert rows and all(row.cells() for row in rows)
