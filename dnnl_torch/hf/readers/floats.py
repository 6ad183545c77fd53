"""Formats whose codes are small floats: DeepSeek's fp8 in blocks, gpt-oss's MXFP4 and ModelOpt's NVFP4."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...core.errors import Unimplemented
from ...core.types import E4M3, F4
from ...layout.scales import check_block
from ..entries import Entry
from .reader import Parts, Reader, Settings, Weight, linear, unreadable
from .rows import CODES, Layout, Rows


def block_fp8_rows(codes: Tensor, scales: Tensor, depth: int, width: int, scheme: str | None) -> Rows:
    scales = scales.float().repeat_interleave(width, -2)[..., : codes.shape[-2], :]
    return Rows(Layout(E4M3, codes.shape[-1], depth, width, scheme), {CODES: codes.view(torch.uint8), "scales": scales})


def nvfp4_rows(parts: Parts, codes_name: str, second_scale: Tensor) -> Rows:
    """Each column gets the matrix's scale, since gate and up need not share theirs."""
    outputs, pairs = parts.matrix_shape(codes_name)
    tables = {
        CODES: parts.read(codes_name, dtypes=(torch.uint8,)),
        "scales": parts.read("weight_scale", (outputs, math.ceil(pairs / 8)), (torch.float8_e4m3fn,)),
        "second_scales": second_scale.expand(-1, outputs, 1),
    }
    return Rows(Layout(F4, pairs * 2, 16, scheme="nvfp4"), tables)


def mxfp4_rows(codes: Tensor, scales: Tensor) -> Rows:
    return Rows(Layout(F4, codes.shape[-1] * 2, 32, scheme="mxfp4"), {CODES: codes, "scales": scales.view(torch.uint8)})


class BlockFp8:
    """DeepSeek's format: beside each e4m3 weight, a scale for each block. It multiplies, despite its usual name."""

    keeps_dense = False

    def __init__(self, depth: int, width: int) -> None:
        self._depth, self._width = depth, width

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        weights = {}
        for key, entry in entries.items():
            if entry.dtype == torch.float8_e4m3fn and len(entry.shape) >= 2:
                module = key.removesuffix(".weight")
                names = f"{key}_scale_inv", f"{module}.scale", f"{module}.qscale_weight"
                scales = next((name for name in names if name in entries), names[0])
                weights[key] = Weight({CODES: key, "scales": scales}, entry.shape)
        return weights

    def read(self, parts: Parts) -> Rows:
        codes = parts.read(CODES)
        _, *stack, rows, columns = codes.shape
        height, width = (self._depth, self._width) if parts.k_first else (self._width, self._depth)
        scales = parts.read("scales", (*stack, math.ceil(rows / height), math.ceil(columns / width)))
        if scales.dtype == torch.uint8:  # The bytes of e8m0, which is an exponent alone.
            scales = torch.exp2(scales.float() - 127)
        if parts.k_first:
            codes, scales = codes.mT, scales.mT
        return block_fp8_rows(codes, scales, self._depth, self._width, "fp8_block")


class Mxfp4:
    """gpt-oss: `_blocks` [G, N, K / 32, 16] and `_scales` [G, N, K / 32], which are our bytes under other names."""

    keeps_dense = False

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        weights = {}
        for key, entry in entries.items():
            if key.endswith("_blocks") and entry.dtype == torch.uint8 and len(entry.shape) == 4:
                name, (groups, outputs, blocks, _) = key.removesuffix("_blocks"), entry.shape
                weights[name] = Weight({CODES: key, "scales": f"{name}_scales"}, (groups, outputs, blocks * 32))
        return weights

    def read(self, parts: Parts) -> Rows:
        scales = parts.read("scales", shape := parts.entry(CODES).shape[:3])
        if scales.element_size() != 1:
            raise parts.fault("scales", f"is {scales.dtype}; expected the bytes of e8m0")
        return mxfp4_rows(parts.read(CODES, (*shape, 16)).flatten(-2), scales)


class ModelOptNvfp4:
    keeps_dense = True

    def find(self, entries: Mapping[str, Entry]) -> dict[str, Weight]:
        names = "weight", "weight_scale", "weight_scale_2"
        return {
            key: linear(key.removesuffix(".weight"), entries, names, ("input_scale",))
            for key, entry in entries.items()
            if key.endswith(".weight") and entry.dtype == torch.uint8
        }

    def read(self, parts: Parts) -> Rows:
        return nvfp4_rows(parts, "weight", parts.scalar("weight_scale_2"))


def block_fp8(settings: Settings) -> Reader | None:
    block = check_block(settings.get("weight_block_size", (128, 128)), 2, "weight_block_size")  # type: ignore[arg-type]
    if settings.get("expert_dtype", "fp8") != "fp8":
        cause = f"has experts in {settings['expert_dtype']}"
    elif settings.get("activation_scheme", "dynamic") != "dynamic":
        cause = "has static activation scales"
    elif block is None:
        cause = "has no blocks"
    else:
        return BlockFp8(depth=block[1], width=block[0])
    if settings.get("dequantize"):
        return None
    raise Unimplemented(
        f"this fp8 checkpoint {cause}; load it with quantization_config=FineGrainedFP8Config(dequantize=True), "
        "and then use dnnl_torch.hf.quantize"
    )


def modelopt(settings: Settings) -> Reader:
    if (algorithm := str(settings.get("quant_algo")).upper()) != "NVFP4":
        raise unreadable(f"ModelOpt's {algorithm}")
    return ModelOptNvfp4()
