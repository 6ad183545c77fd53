"""GGUF's quantized types. Each row is a run of blocks, and each block holds its own scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.types import S8, U4
from ...formats.schemes import GGUF
from ...ops.reorder import reorder
from ..entries import Entry
from .floats import mxfp4_rows
from .reader import Parts, Weight
from .rows import CODES, Layout, Rows

UP = "_up"
_CHUNK_BYTES = 1 << 18

# Each function below takes bytes [N, blocks, bytes of a block]. PyTorch is slow over runs of a few bytes, so `reorder`
# gathers them, and they are then moved as wider integers.


def _f16(blocks: Tensor, at: int) -> Tensor:
    return reorder(blocks[..., at : at + 2]).flatten(-2).view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds that many neighbours in its lowest bits, then the next ones in the bits above."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -2).flatten(-4)


def _nibbles(data: Tensor, run: int) -> Tensor:
    """The same for 4 bits, with the result in our order: two neighbours to a byte."""
    pairs = reorder(data).view(torch.int16)
    # In each pair of bytes, the first's high nibble changes places with the second's low one.
    pairs ^= (pairs >> 4).bitwise_xor_(pairs).bitwise_and_(0xF0).mul_(0x11)
    halves = (half.to(torch.uint8).view(torch.int64).unflatten(-1, (-1, run // 16)) for half in (pairs, pairs >> 8))
    return torch.stack(list(halves), -2).flatten(-4).view(torch.uint8)


def _q8_0(blocks: Tensor) -> Rows:
    codes = reorder(blocks[..., 2:]).flatten(-2)
    return Rows(Layout(S8, codes.shape[-1], 32, scheme=GGUF), {CODES: codes, "scales": _f16(blocks, 0)})


def _q4_0(blocks: Tensor) -> Rows:
    codes, scales = _nibbles(blocks[..., 2:], 16), _f16(blocks, 0)
    tables = {CODES: codes, "scales": scales, "zero_points": torch.full_like(scales, 8, dtype=torch.uint8)}
    return Rows(Layout(U4, 2 * codes.shape[-1], 32, scheme=GGUF), tables)


def _q5_0(blocks: Tensor) -> Rows:
    codes = _fields(blocks[..., 6:], 4, 16) | _fields(blocks[..., 2:6], 1, 1) << 4
    return Rows(Layout(S8, codes.shape[-1], 32, scheme=GGUF), {CODES: codes - 16, "scales": _f16(blocks, 0)})


def _mxfp4(blocks: Tensor) -> Rows:
    return mxfp4_rows(_nibbles(blocks[..., 1:], 16), blocks[..., 0].contiguous())


def _k_tables(blocks: Tensor) -> dict[str, Tensor]:
    """Twelve bytes hold eight scales and eight minimums of 6 bits. The minimums are subtracted."""
    scales, minimums, rest = reorder(reorder(blocks[..., 4:16]).view(torch.int32).movedim(-1, 0)).view(torch.uint8)

    def whole(first_four: Tensor, low_bits: Tensor) -> Tensor:
        halves = first_four & 63, low_bits | (first_four >> 6) << 4
        return torch.stack([half.view(torch.int32) for half in halves], -1).flatten(-2).view(torch.int8)

    return {
        "scales": whole(scales, rest & 15),
        "float_offsets": whole(minimums, rest >> 4),
        "second_scales": _f16(blocks, 0),
        "offset_scales": -_f16(blocks, 2),
    }


def _q4_k(blocks: Tensor) -> Rows:
    codes = _nibbles(blocks[..., 16:], 32)
    layout = Layout(U4, 2 * codes.shape[-1], 32, scheme=GGUF, second_depth=256)
    return Rows(layout, {CODES: codes} | _k_tables(blocks))


def _q5_k(blocks: Tensor) -> Rows:
    codes = _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) << 4
    return Rows(Layout(S8, codes.shape[-1], 32, scheme=GGUF, second_depth=256), {CODES: codes} | _k_tables(blocks))


def _q6_k(blocks: Tensor) -> Rows:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    scales = blocks[..., 192:208].flatten(-2).view(torch.int8)
    tables = {CODES: codes - 32, "scales": scales, "second_scales": _f16(blocks, 208)}
    return Rows(Layout(S8, codes.shape[-1], 16, scheme=GGUF, second_depth=256), tables)


class GgmlType(NamedTuple):
    name: str
    weights: int  # Of a block.
    nbytes: int
    read: Callable[[Tensor], Rows] | None = None  # For those that keep their codes.
    dtype: torch.dtype | None = None  # For floats.

    def rows(self, slabs: Iterable[Tensor], shape: Sequence[int]) -> Rows:
        """From bytes [..., bytes of a row], whose rows in turn make up `shape`.

        A few rows are taken at a time, so that the temporaries stay small.
        """
        assert self.read
        tables, filled = {}, 0
        for slab in slabs:
            blocks = slab.reshape(-1, slab.shape[-1] // self.nbytes, self.nbytes)
            for chunk in blocks.split(_CHUNK_BYTES // slab.shape[-1] + 1):
                layout, parts = self.read(chunk)
                for name, part in parts.items():
                    if name not in tables:
                        tables[name] = part.new_empty(math.prod(shape), part.shape[-1])
                    tables[name][filled : filled + len(chunk)] = part
                filled += len(chunk)
        return Rows(layout, {name: table.view(*shape, -1) for name, table in tables.items()})


TYPES = {
    0: GgmlType("F32", 1, 4, dtype=torch.float32),
    1: GgmlType("F16", 1, 2, dtype=torch.float16),
    2: GgmlType("Q4_0", 32, 18, _q4_0),
    3: GgmlType("Q4_1", 32, 20),
    6: GgmlType("Q5_0", 32, 22, _q5_0),
    7: GgmlType("Q5_1", 32, 24),
    8: GgmlType("Q8_0", 32, 34, _q8_0),
    10: GgmlType("Q2_K", 256, 84),
    11: GgmlType("Q3_K", 256, 110),
    12: GgmlType("Q4_K", 256, 144, _q4_k),
    13: GgmlType("Q5_K", 256, 176, _q5_k),
    14: GgmlType("Q6_K", 256, 210, _q6_k),
    16: GgmlType("IQ2_XXS", 256, 66),
    17: GgmlType("IQ2_XS", 256, 74),
    18: GgmlType("IQ3_XXS", 256, 98),
    19: GgmlType("IQ1_S", 256, 50),
    20: GgmlType("IQ4_NL", 32, 18),
    21: GgmlType("IQ3_S", 256, 110),
    22: GgmlType("IQ2_S", 256, 82),
    23: GgmlType("IQ4_XS", 256, 136),
    29: GgmlType("IQ1_M", 256, 56),
    30: GgmlType("BF16", 1, 2, dtype=torch.bfloat16),
    34: GgmlType("TQ1_0", 256, 54),
    35: GgmlType("TQ2_0", 256, 66),
    39: GgmlType("MXFP4", 32, 17, _mxfp4),
}
"""By their numbers in a file."""

_KEPT = {each.name: each for each in TYPES.values() if each.read}


class Ggml:
    """A weight is one tensor of bytes, under its key, a dot and the name of its type.

    The experts' gate and up are two. The gate is named so, and UP follows for the up.
    """

    keeps_dense = True

    def __init__(self, interleaves: bool) -> None:
        self._interleaves = interleaves  # Whether the model has the outputs of gate and up in turn.

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        weights = {}
        for key, entry in entries.items():
            name, _, suffix = key.rpartition(".")
            if kind := _KEPT.get(suffix):
                keys = {suffix: key} | ({UP: key + UP} if key + UP in entries else {})
                *stack, outputs, nbytes = entry.shape
                weights[name] = Weight(keys, (*stack, outputs * len(keys), nbytes // kind.nbytes * kind.weights))
        return weights

    def read(self, parts: Parts) -> Rows:
        name = next(iter(parts.keys))
        kind, data = _KEPT[name], parts.read(name)
        if UP not in parts.keys:
            return kind.rows([data], data.shape[:-1])
        *stack, outputs, nbytes = data.shape
        step = max(_CHUNK_BYTES // (2 * outputs * nbytes), 1)
        gates, ups = (each.reshape(-1, outputs, nbytes).split(step) for each in (data, parts.read(UP, data.shape[1:])))
        slabs = (torch.stack(pair, 2 if self._interleaves else 1) for pair in zip(gates, ups, strict=True))
        return kind.rows(slabs, (*stack, 2 * outputs))
