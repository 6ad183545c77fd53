"""Reorders on the CPU, beside eager PyTorch and oneDNN (if ONEDNN_LIB names one)."""

from ..case import Goal
from ._cpu_streams import REORDERS, timed_cases

DEVICES = ("cpu",)
GOALS = [
    Goal("over oneDNN", "", "x oneDNN", 1.2, 2),
    Goal("over eager PyTorch, the worst large case", "^64 MiB", "x torch", 1, reduce=min),
]


def cases(device, tiny):
    return timed_cases(REORDERS, tiny, repeats=2)  # PyTorch takes up to half a second for one.
