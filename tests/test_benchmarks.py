"""The harness refuses wrong results and reports faults, every suite runs, and the chart follows the figures."""

import dataclasses
import json
import re
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import chart, models, peers, report, runner, timing
from benchmarks.case import Case, Contest, Goal
from benchmarks.suites import _humming, gpu_schemes
from benchmarks.suites._schemes import Point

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


def test_the_summary_judges_each_goal_by_its_own_rows():
    times = {"few: a": 2.0, "few: b": 8.0, "many: a": 0.5}
    rows = [report.Row("s", *title.split(": "), {"ours": 1.0, "peer": time}) for title, time in times.items()]
    rows[0].figures = {report.RECORDED: 2.5}
    rows += [report.Row("s", "broken", "a", error="no"), report.Row("other", "few", "a", {"ours": 1.0, "peer": 99.0})]
    goals = {
        Goal("mean", "^few", "x peer", 3, 5): ("4.00", "met"),
        Goal("least", "^few", "x peer", 1, 2, reduce=min): ("2.00", "aim met"),
        Goal("most", "^few", "x peer", 7, reduce=max, at_most=True): ("8.00", "MISSED"),
        Goal("beside a record", "^few: a", report.OVER_RECORDED, 0.93): ("0.800", "MISSED"),
        Goal("a column that one row lacks", "^few", report.OVER_RECORDED, 0.5): ("0.800", "met"),
        Goal("a column that all lack", "^few", "x nobody", 1): ("", "2 FAILED"),
        Goal("with a failure", "^many|^broken", "x peer", 0.1): ("0.500", "1 FAILED"),
    }
    lines = report.summary(rows, {"s": [*goals, Goal("not run", "^none", "x peer", 1)]}).splitlines()[4:]
    assert [tuple(cell.strip() for cell in line.split("|")[4::3]) for line in lines] == list(goals.values())


def test_a_time_that_falls_as_work_grows_is_flagged():
    work_and_times = {
        "a": (1, 1, 5.0),
        "b": (2, 3, 10.0),
        "noise": (3, 3, 9.7),
        "c": (4, 3, 8.0),
        "sparse": (5, 2, 6.0),
    }
    rows = [
        report.Row("s", "g", name, {"ours": time}, flops=flops, bytes=size, swept=True)
        for name, (flops, size, time) in work_and_times.items()
    ]
    rows += [report.Row("s", group, "d", {"ours": 1.0}, flops=9, bytes=9, swept=group != "g") for group in "gh"]
    report.flag_falls(rows)
    assert {row.name: row.figures["flag"] for row in rows if "flag" in row.figures} == {"c": "FALLS from b"}
    goal = Goal("fall", "", report.OVER_LESS_WORK, report.STEEPEST_FALL, reduce=min)
    assert re.search(r"0.800 .* MISSED +\| g: c", report.summary(rows, {"s": [goal]}))


@pytest.mark.parametrize(("tokens", "scale"), [(256, 1), (4096, 1.1)])
def test_only_long_rows_are_scaled_by_our_bf16(tokens, scale):
    recorded, bf16 = (peers.figures(scheme, "Mixtral", tokens) for scheme in ("int4", "bf16"))
    seconds = {"ours": recorded["Humming"] / 2e6, "bf16": 1.1 * bf16[peers.OURS] / 1e6}
    best, named = (gpu_schemes.beside_recorded(Point("Mixtral", "int4", tokens), p, seconds) for p in (None, "Marlin"))
    assert (best["peer"], best["x peer"], best["x peer, scaled"]) == ("Humming", *map(pytest.approx, (2, 2 * scale)))
    assert named["x peer"] == pytest.approx(2 * recorded["Marlin"] / recorded["Humming"])


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="the suite checks its results with it")
def test_a_failure_of_humming_leaves_our_columns(monkeypatch):
    def broken(*arguments):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(_humming, "is_installed", lambda: True)
    monkeypatch.setattr(_humming, "Product", broken)
    (case,) = runner.Selection(CPU, re.compile("Mixtral int4: 1$"), tiny=True).cases("gpu_humming")
    row = runner.run("gpu_humming", case, CPU)
    assert not row.error and row.seconds["ours"] and row.figures["indexed"] == "RuntimeError: no compiler"


def test_one_process_warms_up_the_cases_that_share_weights():
    batches = runner.batches(runner.Selection(CPU, re.compile("^Mixtral .*4: (1|16)$"), tiny=True), ["gpu_schemes"])
    assert sorted([case.title for case in batch] for batch in batches) == [
        [f"Mixtral {scheme}: {tokens}" for tokens in (1, 16)] for scheme in ("int4", "mxfp4", "nvfp4")
    ]


def test_saved_runs_merge_and_the_later_wins(tmp_path):
    first, second, elsewhere = paths = [tmp_path / name for name in "abc"]
    old, kept, new = (report.Row("s", "", name, {"ours": time}) for name, time in (("a", 1), ("b", 2), ("a", 3)))
    for path, device, rows in zip(paths, "xxy", ([old, kept], [new], []), strict=True):
        report.save(path, {"device": device}, rows)
    assert report.load([first, second]) == ({"device": "x"}, [new, kept])
    with pytest.raises(ValueError, match="come from x and y"):
        report.load([first, elsewhere])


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
    printed = capsys.readouterr().out
    assert "geometric mean" in printed and "forward, over transformers" in printed
    assert command.main(["--show", str(results)]) == 0 and capsys.readouterr().out == printed
    chart.main([str(results), str(picture), "--groups", "Forward"])
    texts = [element.text for element in ElementTree.parse(picture).iter()]
    rows = [report.Row(**row) for row in json.loads(results.read_text())["rows"]]
    assert len(rows) == 3 and all(row.name in texts and f"{row.ratios['transformers']:.2f}x" in texts for row in rows)


@pytest.mark.slow
def test_warming_up_runs_each_case_once_in_other_processes(capfd, monkeypatch):
    monkeypatch.setenv("DNNL_TORCH_VERBOSE", "profile_exec")
    with runner.warming_up(runner.Selection(CPU, re.compile("^row scales: Mixtral"), tiny=True), ["gpu_fp8"], 2):
        pass
    assert len(re.findall(r",exec,.*grouped_gemm", capfd.readouterr().out)) == 2


def test_bars_are_in_proportion():
    rows = [
        report.Row("s", "g", "<&>", {"ours": 1.0, "theirs": 1.5}),
        report.Row("s", "g", "job", figures={"speed-up": 3}),
    ]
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
@pytest.mark.parametrize("suite", runner.suite_names(emulated=False))
def test_a_case_of_every_group_and_goal_runs_at_a_tiny_size(suite, monkeypatch):
    measure = timing.measure
    monkeypatch.setattr(
        timing, "measure", lambda c, device: measure(dataclasses.replace(c, rounds=1, repeats=1), device)
    )
    everything = runner.Selection(CPU, re.compile(""), tiny=True).cases(suite)
    goals = getattr(runner.load(suite), "GOALS", ())
    cases = {case.title: case for case in {case.group: case for case in everything}.values()}
    cases |= {
        case.title: case for goal in goals for case in [c for c in everything if re.search(goal.rows, c.title)][:1]
    }
    rows = [runner.run(suite, case, CPU) for case in cases.values()]
    assert [row.error for row in rows if row.error] == []
    assert rows and all(row.cells() for row in rows)
    report.flag_falls(rows)
    assert "FAILED" not in report.summary(rows, {suite: goals})


@pytest.mark.slow
@pytest.mark.parametrize("suite", runner.suite_names())
def test_every_goal_has_rows(suite):
    module = runner.load(suite)
    titles = [case.title for device in module.DEVICES for case in module.cases(torch.device(device), False)]
    assert [g.name for g in getattr(module, "GOALS", ()) if not any(re.search(g.rows, title) for title in titles)] == []
