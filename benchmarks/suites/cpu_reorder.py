"""Reorders on the CPU, beside eager PyTorch and oneDNN (if ONEDNN_LIB names one)."""

from ._cpu_streams import REORDERS, timed_cases

DEVICES = ("cpu",)


def cases(device, tiny):
    return timed_cases(REORDERS, tiny)
