"""Time dnnl_torch beside its peers. Tables go to standard output, and progress to standard error."""

from __future__ import annotations

import argparse
import dataclasses
import json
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
    parser.add_argument("suites", nargs="*", type=str.lower, help=f"of {', '.join(known)} (default: all)")
    parser.add_argument("-k", type=_regex, default="", metavar="REGEX", help="only cases whose 'group: name' matches")
    parser.add_argument("--device", type=str.lower, choices=sorted({"cpu", best}), default=best)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here, after every case")
    parser.add_argument("--warm-up", type=int, default=0, metavar="N", help="first compile over N processes")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the suites out on any device")
    parser.add_argument("--list", action="store_true", help="name the chosen cases, and run nothing")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.suites if name not in known]:
        parser.error(f"there is no suite {unknown[0]!r}; the suites are {', '.join(known)}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json is {options.json}; expected a file in a folder that exists")
    options.suites = options.suites or known
    return options


def machine(device: torch.device) -> dict[str, str | int]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name() if device.type == "cuda" else processor
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def progress(text: str) -> None:
    print(f"\r\033[K{text}" if sys.stderr.isatty() else f"{text}\n", end="", file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    options, start = parse(argv), time.monotonic()
    device = torch.device(options.device)
    selection = runner.Selection(device, options.k, options.tiny)
    chosen: dict[str, list[Case]] = {}
    for suite in options.suites:
        try:
            chosen[suite] = selection.cases(suite)
        except Exception:
            traceback.print_exc()
    titles = [f"{suite}: {case.title}" for suite, cases in chosen.items() for case in cases]
    if options.list or not titles:
        print("\n".join(titles) or f"No case matches on {device}.")
        return int(not titles)
    if options.warm_up > 0:
        progress(f"warming up over {options.warm_up} processes")
        runner.warm_up(selection, chosen, options.warm_up)

    print(", ".join(f"{key} {value}" for key, value in machine(device).items()))
    rows: list[report.Row] = []
    for suite, cases in chosen.items():
        for case in cases:
            progress(f"[{len(rows) + 1}/{len(titles)}, {time.monotonic() - start:.0f} s] {suite}: {case.title}")
            rows.append(runner.run(suite, case, device))
            if options.json:
                results = {"version": 1, "machine": machine(device), "rows": list(map(dataclasses.asdict, rows))}
                options.json.write_text(json.dumps(results, indent=1))
        progress("")
        print(report.tables([row for row in rows if row.suite == suite]), end="", flush=True)
    return int(any(row.error for row in rows) or len(chosen) < len(set(options.suites)))


if __name__ == "__main__":
    sys.exit(main())
