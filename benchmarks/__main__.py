"""Time dnnl_torch beside its peers. Tables and a summary go to standard output, and progress to standard error."""

from __future__ import annotations

import argparse
import platform
import re
import sys
import time
import traceback
from pathlib import Path

import torch

from . import report, runner
from .case import Case


def _regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def parse(argv: list[str] | None) -> argparse.Namespace:
    known, best = runner.suite_names(), "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", type=str.lower, help=f"of {', '.join(known)} (default: all but rv64_*)")
    parser.add_argument("-k", type=_regex, default="", metavar="REGEX", help="only cases whose 'group: name' matches")
    parser.add_argument("--device", type=str.lower, choices=sorted({"cpu", best}), default=best)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here, after every case")
    parser.add_argument("--warm-up", type=int, default=0, metavar="N", help="first compile over N processes")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the suites out on any device")
    parser.add_argument("--list", action="store_true", help="name the chosen cases, and run nothing")
    parser.add_argument("--show", nargs="+", type=Path, metavar="FILE", help="print saved results, and run nothing")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.suites if name not in known]:
        parser.error(f"there is no suite {unknown[0]!r}; the suites are {', '.join(known)}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json is {options.json}; expected a file in a folder that exists")
    options.suites = list(dict.fromkeys(options.suites or runner.suite_names(emulated=False)))
    return options


def machine(device: torch.device) -> report.Machine:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name() if device.type == "cuda" else processor
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def heading(machine: report.Machine) -> str:
    return ", ".join(f"{key} {value}" for key, value in machine.items())


class Progress:
    """One line that is rewritten on a terminal. A log gets one every few seconds."""

    def __init__(self) -> None:
        self._start = self._logged = time.monotonic()

    def show(self, text: str) -> None:
        now = time.monotonic()
        line = text and f"[{now - self._start:.0f} s] {text}"
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
        elif line and now - self._logged > 5:
            print(line, file=sys.stderr, flush=True)
            self._logged = now


def choose(selection: runner.Selection, suites: list[str]) -> dict[str, list[Case]]:
    """A suite that cannot be loaded says why, and is left out."""
    chosen = {}
    for suite in suites:
        try:
            chosen[suite] = selection.cases(suite)
        except Exception:
            traceback.print_exc()
    return chosen


def show(paths: list[Path]) -> int:
    try:
        recorded_on, rows = report.load(paths)
    except ValueError as error:
        sys.exit(f"--show: {error}")
    report.flag_falls(rows)
    print(heading(recorded_on), report.tables(rows) + report.summary(rows, runner.goals(rows)), sep="\n", end="")
    return 0


def main(argv: list[str] | None = None) -> int:
    options, progress = parse(argv), Progress()
    if options.show:
        return show(options.show)
    device = torch.device(options.device)
    selection = runner.Selection(device, options.k, options.tiny)
    progress.show("loading and warming up" if options.warm_up else "loading")
    with runner.warming_up(selection, options.suites, 0 if options.list else options.warm_up):
        chosen = choose(selection, options.suites)
    progress.show("")
    titles = [f"{suite}: {case.title}" for suite, cases in chosen.items() for case in cases]
    if options.list or not titles:
        print("\n".join(titles) or f"No case matches on {device}.")
        return int(not titles)

    print(heading(machine(device)))
    rows: list[report.Row] = []
    for suite, cases in chosen.items():
        for case in cases:
            progress.show(f"{len(rows) + 1}/{len(titles)} {suite}: {case.title}")
            rows.append(runner.run(suite, case, device))
            if options.json:
                report.save(options.json, machine(device), rows)
        progress.show("")
        report.flag_falls(rows)
        print(report.tables([row for row in rows if row.suite == suite]), end="", flush=True)
    print(report.summary(rows, runner.goals(rows)), end="")
    return int(any(row.error for row in rows) or len(chosen) < len(options.suites))


if __name__ == "__main__":
    sys.exit(main())
