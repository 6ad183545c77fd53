"""Eltwise, binary and chains on the CPU, beside eager PyTorch and oneDNN (if ONEDNN_LIB names one)."""

from ..case import Goal
from ._cpu_streams import ELEMENTWISE, timed_cases

DEVICES = ("cpu",)
GOALS = [
    Goal("over oneDNN, in cache and out", "", "x oneDNN", 0.9, 1.2),
    Goal("over oneDNN, 256 KiB", "^256 KiB", "x oneDNN", 0.9, 1.2),
    Goal("over eager PyTorch, the worst large case", "^64 MiB", "x torch", 1, reduce=min),
]


def cases(device, tiny):
    return timed_cases(ELEMENTWISE, tiny)
