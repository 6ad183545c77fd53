"""compressed-tensors. Its groups of layers may differ in format, so a weight is read by the tensors that it has."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from ...core.types import E4M3, S8, DataType
from ...layout.scales import check_block
from ..entries import Entry
from .floats import block_fp8_rows, mxfp4_rows, nvfp4_rows
from .integers import WIDTHS, integer_rows, sorted_by_group
from .reader import SCALE_TYPES, Parts, Reader, Settings, Weight, group_sizes, linear, section, sections, unreadable
from .rows import CODES, Layout, Rows, in_place, unpack

_PACKED_LAYOUTS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_LAYOUTS = (*_PACKED_LAYOUTS, "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")
_BYTES: dict[torch.dtype | None, DataType] = {torch.int8: S8, torch.float8_e4m3fn: E4M3}
_OF_INPUTS = ("input_scale", "input_zero_point", "input_global_scale")  # These go unused.
_OF_INTEGERS = ("weight_zero_point", "weight_g_idx")


class CompressedTensors:
    keeps_dense = True

    def __init__(self, groups: Sequence[Settings]) -> None:
        weights = [section(group, "weights") for group in groups]
        self._groups, self._sizes = groups, group_sizes(weights)
        blocks = (check_block(each.get("block_structure"), 2, "block_structure") for each in weights)  # type: ignore[arg-type]
        self._blocks = list(filter(None, blocks))

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        weights = {}
        for key, entry in entries.items():
            module, _, name = key.rpartition(".")
            required, optional = [name, "weight_scale"], [*_OF_INPUTS]
            if name == "weight_packed" and entry.dtype == torch.uint8:
                scales = entries.get(f"{module}.weight_scale")
                required += ["weight_global_scale"] if scales and scales.dtype == torch.float8_e4m3fn else []
            elif name == "weight_packed":
                required, optional = [*required, "weight_shape"], [*optional, *_OF_INTEGERS]
            elif name == "weight" and entry.dtype in _BYTES:
                optional += _OF_INTEGERS if entry.dtype == torch.int8 else ()
            else:
                continue
            weights[f"{module}.weight"] = linear(module, entries, required, optional)
        return weights

    def read(self, parts: Parts) -> Rows:
        if "weight_global_scale" in parts.keys:
            return nvfp4_rows(parts, "weight_packed", 1 / parts.scalar("weight_global_scale"))
        if "weight" in parts.keys:
            rows = self._bytes(parts)
        elif "weight_shape" in parts.keys:
            rows = self._words(parts)
        else:
            outputs, pairs = parts.matrix_shape("weight_packed")
            scales = parts.read("weight_scale", (outputs, math.ceil(pairs / 16)), (torch.uint8,))
            return mxfp4_rows(parts.read("weight_packed"), scales)
        if "weight_g_idx" in parts.keys:  # The library fills it with -1 until it has an order.
            return sorted_by_group(rows, parts, "weight_g_idx", unset=-1)
        return rows

    def _words(self, parts: Parts) -> Rows:
        """Signed codes and zero points are both stored with half of their range added."""
        outputs, words = parts.matrix_shape("weight_packed")
        shape, *others = parts.read("weight_shape", [2], (torch.int64, torch.int32)).tolist()
        bits = next((bits for bits in WIDTHS if (shape[0], math.ceil(shape[1] * bits / 32)) == (outputs, words)), None)
        if bits is None:
            raise parts.fault("weight_shape", f"says {shape}, which is not {[outputs, words]} words of 4 or 8 bits")
        for at, other in enumerate(others, 1):
            if other != shape:
                raise parts.fault("weight_shape", f"says {other}, and {parts.keys['weight_shape']} says {shape}", at)
        if shape[1] * bits % 8:
            raise unreadable(f"compressed-tensors with an odd number of inputs ({parts.keys['weight_packed']})")
        self._require_tables(parts, bits)
        scales = self._scales(parts, outputs)
        depth = parts.depth("weight_scale", shape[1], scales.shape[-1], self._sizes)
        zero_points = self._zero_points(parts, scales, bits) + (1 << bits - 1)
        codes = unpack(parts.read("weight_packed", dtypes=(torch.int32,)), 8)[..., : shape[1] * bits // 8]
        return integer_rows(codes, bits, depth, scales, zero_points.to(torch.uint8))

    def _bytes(self, parts: Parts) -> Rows:
        (outputs, inputs), kind = parts.matrix_shape("weight"), _BYTES[parts.entry("weight").dtype]
        codes, quantizes_inputs = parts.read("weight"), self._quantizes_inputs(kind)
        for width, depth in self._blocks if kind is E4M3 else ():
            if parts.entry("weight_scale").shape == (math.ceil(outputs / width), math.ceil(inputs / depth)):
                scales = parts.read("weight_scale", dtypes=SCALE_TYPES)
                return block_fp8_rows(codes, scales, depth, width, "fp8_block" if quantizes_inputs else None)
        scales = self._scales(parts, outputs)
        layout = Layout(kind, inputs, parts.depth("weight_scale", inputs, scales.shape[-1], self._sizes))
        tables = {CODES: codes.view(torch.uint8), "scales": scales if layout.depth else scales.float()}
        if kind is S8:
            self._require_tables(parts, 8)
            tables["zero_points"] = self._zero_points(parts, scales, 8).to(torch.int8)
            tables["permutation"] = in_place((len(codes), 1, inputs))
        if quantizes_inputs and not layout.depth and "weight_zero_point" not in parts.keys:
            layout = layout._replace(scheme="w8a8" if kind is S8 else "fp8")
        return Rows(layout, tables)

    def _require_tables(self, parts: Parts, bits: int) -> None:
        """Those that every group of such integers has."""
        own = [section(group, "weights") for group in self._of_type("int", bits)]
        if own and all(each.get("symmetric") is False for each in own):
            parts.require("weight_zero_point")
        if own and all(each.get("actorder") in ("group", "dynamic", True) for each in own):
            parts.require("weight_g_idx")

    def _scales(self, parts: Parts, outputs: int) -> torch.Tensor:
        """[batch, N, groups], from those of the tensor, of each channel or of each group."""
        if math.prod(parts.entry("weight_scale").shape) == 1:
            return parts.scalar("weight_scale").expand(-1, outputs, 1)
        return parts.read("weight_scale", (outputs, parts.matrix_shape("weight_scale")[1]), SCALE_TYPES)

    def _zero_points(self, parts: Parts, scales: torch.Tensor, bits: int) -> torch.Tensor:
        """Signed, in int16 and in the shape of `scales`. The library packs them along N, and once left them bytes."""
        name, (_, outputs, groups) = "weight_zero_point", scales.shape
        if name not in parts.keys:
            return torch.zeros_like(scales, dtype=torch.int16)
        if parts.entry(name).dtype == torch.int8:
            stored = parts.read(name, parts.entry("weight_scale").shape)
            return stored.reshape(len(stored), -1, groups).short().expand_as(scales)
        words = parts.read(name, (math.ceil(outputs * bits / 32), groups), (torch.int32,))
        return unpack(words.mT, bits)[..., :outputs].mT.short() - (1 << bits - 1)

    def _quantizes_inputs(self, codes: DataType) -> bool:
        """Whether every group of such weights quantizes its activations to the same type."""
        kind = "float" if codes.is_float else "int"
        inputs = [section(group, "input_activations") for group in self._of_type(kind, 8)]
        return bool(inputs) and all((each.get("type"), each.get("num_bits")) == (kind, 8) for each in inputs)

    def _of_type(self, kind: str, bits: int) -> list[Settings]:
        return [group for group in self._groups if _type_of(group) == (kind, bits)]


def _type_of(group: Settings) -> tuple[object, object]:
    weights = section(group, "weights")
    return weights.get("type", "int"), weights.get("num_bits", 8)


def compressed_tensors(settings: Settings) -> Reader | None:
    """None if the weights are stored as floats."""
    groups = [group for group in sections(settings, "config_groups") if section(group, "weights")]
    layouts = {str(each.get("format") or settings.get("format")) for each in (settings, *groups)}
    sparsities = (section(settings, name) for name in ("sparsity_config", "moe_sparsity_config"))
    layouts |= {str(each.get("format") or "dense") for each in sparsities}
    if unknown := layouts.difference(_LAYOUTS):
        raise unreadable(f"compressed-tensors' {min(unknown)} layout")
    if layouts == {"dense"}:
        return None
    if any(section(settings, "transform_config").values()):
        raise unreadable("compressed-tensors with rotations (transform_config)")
    for _, bits in map(_type_of, groups):
        if bits not in WIDTHS:
            raise unreadable(f"compressed-tensors of {bits} bits")
    return CompressedTensors(groups)
