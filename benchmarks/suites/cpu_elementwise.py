"""Eltwise, binary and chains on the CPU, beside eager PyTorch and oneDNN (if ONEDNN_LIB names one)."""

from ._cpu_streams import ELEMENTWISE, timed_cases

DEVICES = ("cpu",)


def cases(device, tiny):
    return timed_cases(ELEMENTWISE, tiny)
