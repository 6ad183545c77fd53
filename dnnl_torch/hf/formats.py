"""The quantized formats that others publish: a reader for those that we take, and the reason for those we refuse."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..core.errors import InvalidArguments, Unimplemented
from ..layout.scales import check_block
from .internals import Entry
from .quantizer import CODES, SCALES

Settings = Mapping[str, object]
"""`quantization_config`, as config.json has it."""

Rows = dict[str, Tensor]
"""Quantized matrices as the tables of our stored format, except that every table has a row for each output.

The codes are bytes, [..., N, bytes of a row], and the scales are [..., N, blocks along K]. So whatever stacks, joins or
reorders the rows of float weights can do the same to each table.
"""


class Weight(NamedTuple):
    """A quantized matrix of a checkpoint, or a stack of them."""

    keys: tuple[str, ...]  # Of the tensors that hold it, the codes first.
    shape: tuple[int, ...]


class Reader(Protocol):
    """How a format holds a weight. Stacking the experts, and decoding the other layers, is the same for all."""

    scheme: str  # The one of ours that holds its codes and scales unchanged.
    block: tuple[int, int]  # Along K and N.

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        """The quantized weights, by the keys that they would have in a float checkpoint."""

    def read(self, tensors: Mapping[str, Tensor], k_first: bool) -> Rows:
        """One weight, from the tensors of its `keys`. With `k_first`, a float checkpoint has it as [..., K, N]."""


class BlockFp8:
    """DeepSeek's format: beside each e4m3 weight, a scale for each block. It multiplies, despite its usual name."""

    scheme = "fp8_block"

    def __init__(self, block: tuple[int, int]) -> None:
        self.block = block

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        weights = {}
        for key, entry in entries.items():
            if entry.dtype == torch.float8_e4m3fn and len(entry.shape) >= 2:
                module = key.removesuffix(".weight")
                names = f"{key}_scale_inv", f"{module}.scale", f"{module}.qscale_weight"
                weights[key] = Weight((key, next((name for name in names if name in entries), names[0])), entry.shape)
        return weights

    def read(self, tensors: Mapping[str, Tensor], k_first: bool) -> Rows:
        (_, codes), (key, scales) = tensors.items()
        if scales.dtype == torch.uint8:  # The bytes of e8m0, which is an exponent alone.
            scales = torch.exp2(scales.float() - 127)
        along_k, along_n = self.block
        *stack, rows, columns = codes.shape
        height, width = (along_k, along_n) if k_first else (along_n, along_k)
        _require_shape(key, scales, (*stack, math.ceil(rows / height), math.ceil(columns / width)))
        if k_first:
            codes, scales = codes.mT, scales.mT
        scales = scales.float().repeat_interleave(along_n, -2)[..., : codes.shape[-2], :]
        return {CODES: codes.view(torch.uint8), SCALES: scales}


class Mxfp4:
    """gpt-oss: `_blocks` [G, N, K / 32, 16] and `_scales` [G, N, K / 32], which are our bytes under other names."""

    scheme = "mxfp4"
    block = (32, 1)

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        weights = {}
        for key, entry in entries.items():
            if key.endswith("_blocks") and entry.dtype == torch.uint8 and len(entry.shape) == 4:
                name, (groups, outputs, blocks, _) = key.removesuffix("_blocks"), entry.shape
                weights[name] = Weight((key, f"{name}_scales"), (groups, outputs, blocks * self.block[0]))
        return weights

    def read(self, tensors: Mapping[str, Tensor], k_first: bool) -> Rows:
        (blocks_key, blocks), (scales_key, scales) = tensors.items()
        if scales.element_size() != 1:
            raise InvalidArguments(f"the checkpoint's {scales_key} is {scales.dtype}; expected the bytes of e8m0")
        _require_shape(scales_key, scales, blocks.shape[:3])
        _require_shape(blocks_key, blocks, (*scales.shape, 16))
        return {CODES: blocks.flatten(2), SCALES: scales.view(torch.uint8)}


def _require_shape(key: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise InvalidArguments(f"the checkpoint's {key} has shape {list(tensor.shape)}; expected {list(shape)}")


def _fp8(settings: Settings) -> Reader | None:
    block = check_block(settings.get("weight_block_size", (128, 128)), 2, "weight_block_size")  # type: ignore[arg-type]
    if settings.get("expert_dtype", "fp8") != "fp8":
        cause = f"has experts in {settings['expert_dtype']}"
    elif settings.get("activation_scheme", "dynamic") != "dynamic":
        cause = "has static activation scales"
    elif block is None:
        cause = "has no blocks"
    else:
        return BlockFp8((block[1], block[0]))
    if settings.get("dequantize"):
        return None
    raise Unimplemented(
        f"this fp8 checkpoint {cause}; load it with quantization_config=FineGrainedFP8Config(dequantize=True), "
        "and then use dnnl_torch.hf.quantize"
    )


def _compressed_tensors(settings: Settings) -> None:
    """transformers decodes the experts from their codes and one table of scales, and drops any other table."""
    groups = _experts_groups(settings)
    for group in groups:
        weights, layout = _section(group, "weights"), group.get("format") or settings.get("format")
        is_fp8 = weights.get("type") == "float" and weights.get("num_bits") == 8
        faults = {
            "a global scale": weights.get("strategy") == "tensor_group",
            "zero points": weights.get("symmetric") is False,
            "a group index": weights.get("actorder") in ("group", "dynamic", True),
            "fp8 scales for blocks": is_fp8 and weights.get("strategy") not in ("channel", "tensor"),
            "unpacked integers": weights.get("type") == "int" and layout != "pack-quantized",
            "more than one scheme": weights != _section(groups[0], "weights"),
        }
        for fault, is_present in faults.items():
            if is_present and layout != "dense":
                raise _unreadable(f"compressed-tensors ({layout}) with {fault}")


def _experts_groups(settings: Settings) -> list[Settings]:
    """The groups that name the experts, or else the first that names a class such as Linear, or else the first."""
    section = _section(settings, "config_groups")
    groups = [group for name in section if _section(group := _section(section, name), "weights")]
    by_name = [group for group in groups if "experts" in str(group.get("targets"))]
    by_class = [group for group in groups if "re:" not in str(group.get("targets"))]
    return by_name or by_class[:1] or groups[:1]


def _section(settings: Settings, name: str) -> Settings:
    section = settings.get(name)
    return section if isinstance(section, Mapping) else {}


def _refuse(settings: Settings) -> None:
    raise _unreadable(str(settings["quant_method"]))


def _unreadable(name: str) -> Unimplemented:
    return Unimplemented(
        f"this checkpoint is in {name}, whose experts neither dnnl_torch nor transformers reads correctly; "
        "start from the float checkpoint, and use dnnl_torch.hf.quantize"
    )


# By `quant_method`. A row gives a reader, or raises, or gives None to leave the checkpoint to transformers, as it is
# left when there is no row. Its tensors are accounted for in every case.
FORMATS: dict[str, Callable[[Settings], Reader | None]] = {
    "fp8": _fp8,
    "mxfp4": lambda settings: Mxfp4(),
    "compressed-tensors": _compressed_tensors,
    "gptq": _refuse,
    "awq": _refuse,
    "auto-round": _refuse,
    "modelopt": _refuse,
}
