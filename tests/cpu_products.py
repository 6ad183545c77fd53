"""What the tests of the C++ products share."""

import contextlib
import copy
from typing import NamedTuple

import torch

import dnnl_torch as dt
from dnnl_torch.backends.cpu import isa
from tests.products import BF16, powers_of_two, wide

SCHEMES = ("int8", "w8a8", "int4", "w4a8", "mxfp4")
HAS_AMX = "avx512" in isa.usable_families() and {"amx_tile", "amx_bf16", "amx_int8", "avx512_bf16"} <= isa.FEATURES
F4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def quantized(scheme, groups, k, n):
    """Weights with every code and exact scales, and their values as worked out here."""
    packed = dt.quantize(torch.zeros(groups, k, n, dtype=BF16), scheme)
    codes = packed.buffer.random_(256)
    if scheme in ("int8", "w8a8"):
        packed.scales.copy_(powers_of_two(*packed.scales.shape))
        return packed, codes.view(torch.int8).view(groups, n, k).mT * wide(packed.scales).view(groups, 1, n)
    nibbles = torch.stack((codes & 15, codes >> 4), 1).view(groups, n, k).mT.long()

    def spread(table):
        return wide(table).repeat_interleave(32, 1)[:, :k]

    if scheme == "mxfp4":
        return packed, F4_VALUES[nibbles] * 2 ** (spread(packed.scales.random_(125, 129)) - 127)
    packed.scales.copy_(powers_of_two(*packed.scales.shape))
    return packed, (nibbles - spread(packed.zero_points.random_(16))) * spread(packed.scales)


def with_parts(packed, change):
    """The same weights, with `change` applied to their codes and to each of their tables."""
    moved = copy.deepcopy(packed)
    for part in filter(lambda part: part is not None, (moved.buffer, moved.scales, moved.zero_points)):
        part.set_(change(part))
    return moved


class Task(NamedTuple):
    """One thread's part of a product."""

    method: str
    reader: str
    rows: int


@contextlib.contextmanager
def recorded():
    """Gives a list, which at the end holds every task that the C++ has multiplied."""
    tasks = []
    isa.native.start_recording()
    try:
        yield tasks
    finally:
        tasks += (Task(*kernel, rows) for kernel, rows in isa.native.stop_recording())
