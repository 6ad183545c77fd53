"""Compare random calls of every operator with the reference. Each fault comes with the command that repeats it."""

from __future__ import annotations

import argparse
import itertools
import sys
import time
import warnings
from collections import Counter

import torch

from dnnl_torch.core.request import FAMILIES

from .calls import OPERATORS
from .trial import Trial

MOST_FAILURES = 10


def parse(argv: list[str] | None) -> argparse.Namespace:
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("operators", nargs="*", type=str.lower, help=f"of {', '.join(OPERATORS)} (default: all)")
    parser.add_argument("--device", type=str.lower, choices=devices, default=devices[-1])
    parser.add_argument("--family", type=str.lower, choices=sorted(FAMILIES), default="", help="default: any")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--seconds", type=float, default=60, help="start no case after this long; 0 runs one seed")
    parser.add_argument("--elements", type=int, default=Trial._field_defaults["elements"], help="of the larger tensors")
    parser.add_argument("--verbose", action="store_true", help="print each call first, to find one that crashes")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.operators if name not in OPERATORS]:
        parser.error(f"there is no operator {unknown[0]!r}; the operators are {', '.join(OPERATORS)}")
    if options.elements < 1:
        parser.error(f"--elements is {options.elements}; expected a positive number")
    options.operators = options.operators or list(OPERATORS)
    return options


def command(trial: Trial) -> str:
    family = f" --family {trial.family}" if trial.family else ""
    options = f"--device {trial.device}{family} --elements {trial.elements} --seed {trial.seed} --seconds 0"
    return f"python -m tools.fuzz {trial.operator} {options}"


def main(argv: list[str] | None = None) -> int:
    options, start = parse(argv), time.monotonic()
    outcomes: Counter[tuple[str, str]] = Counter()
    failures = 0
    for seed, operator in ((seed, name) for seed in itertools.count(options.seed) for name in options.operators):
        is_late = time.monotonic() - start > options.seconds if options.seconds else seed > options.seed
        if is_late or failures == MOST_FAILURES:
            break
        trial = Trial(operator, seed, torch.device(options.device), options.family, options.elements)
        if options.verbose:
            print(f"{seed}: {trial}", flush=True)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "dnnl_torch runs .* on its slow reference")
                warnings.filterwarnings("error", "dnnl_torch does without its Gluon kernel")
                outcomes[operator, trial.run()] += 1
        except Exception as error:
            failures += 1
            print(f"{command(trial)}\n  {trial}\n  {type(error).__name__}: {error}", flush=True)
    for (operator, outcome), count in sorted(outcomes.items()):
        print(f"{count:8} {operator} {outcome}")
    print(f"{outcomes.total():8} passed or declined, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
