"""GPTQ and AWQ. Both have `qweight`, `qzeros` and `scales`, with K before N and the codes packed into int32."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..internals import Entry
from .integers import WIDTHS, integer_rows, sorted_by_group
from .reader import SCALE_TYPES, Parts, Reader, Settings, Weight, group_sizes, linear, section, sections, unreadable
from .rows import Rows, unpack

_WORDS = (torch.int32,)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where a word holds each of its eight outputs.


class _Groups(NamedTuple):
    scales: Tensor  # [N, groups]
    zero_words: Tensor  # [groups, words along N]
    depth: int | None


def _find(entries: Mapping[str, Entry], *optional: str) -> dict[str, Weight]:
    modules = [key.removesuffix(".qweight") for key in entries if key.endswith(".qweight")]
    return {f"{each}.weight": linear(each, entries, ("qweight", "qzeros", "scales"), optional) for each in modules}


def _groups(parts: Parts, inputs: int, outputs: int, bits: int, sizes: Collection[int]) -> _Groups:
    count, _ = parts.matrix_shape("scales")
    depth = parts.depth("scales", inputs, count, sizes)
    scales = parts.read("scales", (count, outputs), SCALE_TYPES)
    return _Groups(scales.T, parts.read("qzeros", (count, -(-outputs * bits // 32)), _WORDS), depth)


@dataclass(frozen=True)
class Gptq:
    """A word holds neighbours along K. Layers may differ in width and group size, which their shapes tell."""

    widths: Collection[int]
    sizes: Collection[int]
    zeros_are_less_one: bool
    has_act_order: bool
    keeps_dense = True

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        return _find(entries, "g_idx")

    def read(self, parts: Parts) -> Rows:
        (words, outputs), (_, zero_words) = parts.matrix_shape("qweight"), parts.matrix_shape("qzeros")
        bits = min(self.widths, key=lambda bits: abs(outputs * bits - zero_words * 32))
        scales, zeros, depth = _groups(parts, words * 32 // bits, outputs, bits, self.sizes)
        if self.zeros_are_less_one:  # The ones were taken from the whole word, so a zero borrowed from its neighbour.
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        if self.has_act_order and depth:
            parts.require("g_idx")
        codes = unpack(parts.read("qweight", dtypes=_WORDS).T, 8)
        rows = integer_rows(codes, bits, depth, scales, unpack(zeros, bits)[:, :outputs].T)
        return sorted_by_group(rows, parts, "g_idx") if "g_idx" in parts.keys else rows


class Awq:
    """A word holds neighbours along N, interleaved."""

    keeps_dense = True

    def __init__(self, sizes: Collection[int]) -> None:
        self._sizes = sizes

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        return _find(entries)

    def read(self, parts: Parts) -> Rows:
        inputs, words = parts.matrix_shape("qweight")
        if inputs % 2:
            raise unreadable(f"AWQ with an odd number of inputs ({parts.keys['qweight']})")
        scales, zeros, depth = _groups(parts, inputs, words * 8, 4, self._sizes)
        # Pairing the inputs first lets whole words be transposed. Byte b of each then holds nibble 2b, or 2b + 1.
        even, odd = parts.read("qweight", dtypes=_WORDS).unflatten(0, (-1, 2)).permute(1, 2, 0).contiguous()
        low = 0x0F0F0F0F
        halves = (even & low) | ((odd & low) << 4), ((even >> 4) & low) | (odd & ~low)
        pairs = [unpack(half, 8).view(words, -1, 4) for half in halves]
        codes = torch.stack([pairs[nibble % 2][..., nibble // 2] for nibble in _AWQ_NIBBLES], 1).flatten(0, 1)
        zero_points = unpack(zeros, 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
        return integer_rows(codes, 4, depth, scales, zero_points.T)


def _checked_groups(settings: Settings, name: str, widths: Collection[int]) -> list[Settings]:
    """The settings of the model, and those that `dynamic` gives some of its layers."""
    groups = [settings, *sections(settings, "dynamic")]
    for group in groups:
        if (bits := group.get("bits", settings.get("bits"))) not in widths:
            raise unreadable(f"{name} of {bits} bits")
    if (words := settings.get("pack_dtype", "int32")) != "int32":
        raise unreadable(f"{name} packed into {words}")
    for extra in ("rotation", "adapter"):
        if settings.get(extra) or section(settings, "meta").get(extra):
            raise unreadable(f"{name} with {extra} set")
    return groups


def gptq(settings: Settings) -> Reader:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if (layout := "marlin" if settings.get("is_marlin_format") else layout) not in ("gptq", "gptq_v2"):
        raise unreadable(f"GPTQ's {layout} layout")
    groups = _checked_groups(settings, "GPTQ", WIDTHS)
    widths = [bits for bits in WIDTHS if any(group.get("bits") == bits for group in groups)]
    return Gptq(
        widths, group_sizes(groups), zeros_are_less_one=layout == "gptq", has_act_order=bool(settings.get("desc_act"))
    )


def awq(settings: Settings) -> Reader:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if (layout := "llm-awq" if settings.get("backend") == "llm-awq" else layout) != "gemm":
        raise unreadable(f"AWQ's {layout} layout")
    return Awq(group_sizes(_checked_groups(settings, "AWQ", (4,))))
