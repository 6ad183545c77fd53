"""GPTQ and AWQ. Both have `qweight`, `qzeros` and `scales`, with K before N and the codes packed into int32."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import InvalidArguments
from ..entries import Entry
from .integers import WIDTHS, integer_rows, sorted_by_group
from .reader import SCALE_TYPES, Parts, Reader, Settings, Weight, group_sizes, linear, section, sections, unreadable
from .rows import Rows, transposed, unpack

_WORDS = (torch.int32,)


class _Groups(NamedTuple):
    scales: Tensor  # [batch, N, groups]
    zero_words: Tensor  # [batch, groups, words along N]
    depth: int | None


def _find(entries: Mapping[str, Entry], *optional: str) -> dict[str, Weight]:
    modules = [key.removesuffix(".qweight") for key in entries if key.endswith(".qweight")]
    return {f"{each}.weight": linear(each, entries, ("qweight", "qzeros", "scales"), optional) for each in modules}


def _groups(parts: Parts, inputs: int, outputs: int, bits: int, sizes: Collection[int]) -> _Groups:
    count, _ = parts.matrix_shape("scales")
    depth = parts.depth("scales", inputs, count, sizes)
    scales = parts.read("scales", (count, outputs), SCALE_TYPES)
    return _Groups(scales.mT, parts.read("qzeros", (count, -(-outputs * bits // 32)), _WORDS), depth)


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
        codes = unpack(transposed(parts.read("qweight", dtypes=_WORDS)), 8)
        rows = integer_rows(codes, bits, depth, scales, unpack(zeros, bits)[..., :outputs].mT)
        return sorted_by_group(rows, parts, "g_idx") if "g_idx" in parts.keys else rows


class Awq:
    """A word holds neighbours along N: its nibbles are the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""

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
        even, odd = parts.read("qweight", dtypes=_WORDS).view(torch.uint8).unflatten(1, (-1, 2)).unbind(2)
        # Two inputs share a byte first, so that whole bytes can be transposed: the low nibbles, and then the high.
        paired = even.new_empty(*even.shape[:2], 2, words * 4)
        torch.add(even & 15, odd, alpha=16, out=paired[:, :, 0])
        torch.add(even >> 4, odd & 240, out=paired[:, :, 1])
        by_nibble = transposed(paired.flatten(2)).unflatten(1, (2, words, 4))
        # A word's output 4a + 2h + b is in nibble h of its byte 2b + a.
        codes = by_nibble.unflatten(3, (2, 2)).permute(0, 2, 4, 1, 3, 5).flatten(1, 4)
        zero_points = unpack(zeros, 4).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
        return integer_rows(codes, 4, depth, scales, zero_points.mT)


def _checked_groups(settings: Settings, name: str, widths: Collection[int]) -> list[Settings]:
    """The settings of the model, and those that `dynamic` gives some of its layers."""
    groups = [settings, *sections(settings, "dynamic")]
    if settings.get("bits") is None:
        raise InvalidArguments(f"the checkpoint's settings for {name} lack bits")
    for group in groups:
        if (bits := group.get("bits", settings.get("bits"))) not in widths:
            raise unreadable(f"{name} of {bits} bits")
    if (words := str(settings.get("pack_dtype") or "int32").removeprefix("torch.")) != "int32":
        raise unreadable(f"{name} packed into {words}")
    for extra in ("rotation", "adapter"):
        if settings.get(extra) or section(settings, "meta").get(extra):
            raise unreadable(f"{name} with {extra} set")
    return groups


def gptq(settings: Settings) -> Reader:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq")
    if (layout := "marlin" if settings.get("is_marlin_format") else layout) not in ("gptq", "gptq_v2"):
        raise unreadable(f"GPTQ's {layout} layout")
    groups = _checked_groups(settings, "GPTQ", WIDTHS)
    widths = [bits for bits in WIDTHS if any(group.get("bits") == bits for group in groups)]
    return Gptq(
        widths, group_sizes(groups), zeros_are_less_one=layout == "gptq", has_act_order=bool(settings.get("desc_act"))
    )


def awq(settings: Settings) -> Reader:
    layout = str(settings.get("version") or settings.get("format") or "gemm")
    if (layout := "llm-awq" if settings.get("backend") == "llm-awq" else layout) != "gemm":
        raise unreadable(f"AWQ's {layout} layout")
    return Awq(group_sizes(_checked_groups(settings, "AWQ", (4,))))
