"""Reorders of 256 MiB and up, as a share of the GPU's copy bandwidth."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

import dnnl_torch as dt
from dnnl_torch.layout import tags

from ..case import Goal
from ._gpu_streams import Maker, Stream, Table, stream_cases

DEVICES = ("cuda",)
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "s8": torch.int8}
IMAGE, PHOTO, FILTERS, EXPERTS = (256, 112, 112), (3, 224, 224), (2048, 3, 3), (2048, 1536)


def in_pytorch(x: Tensor, tag: str) -> Tensor:
    """One copy, into what `reorder` returns or into its buffer. The tag's blocks divide the shape."""
    order, blocks = tags.parse(tag, x.ndim)
    if not blocks:
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
    inner = [[size for each, size in blocks if each == dim] for dim in range(x.ndim)]
    digits = [(dim, size) for dim, own in enumerate(inner) for size in (x.shape[dim] // math.prod(own), *own)]
    unused = [[i for i, (each, _) in enumerate(digits) if each == dim] for dim in range(x.ndim)]
    axes = [unused[dim].pop(0) for dim in (*order, *(dim for dim, _ in blocks))]
    return x.view([size for _, size in digits]).permute(axes).flatten().view(torch.uint8)


def move(inner: tuple[int, ...], source: str, tag: str, dtype: torch.dtype, new: Maker) -> Stream:
    x = in_pytorch(new.large(*inner, dtype=dtype), source)
    return Stream(lambda: dt.reorder(x, tag), lambda: in_pytorch(x, tag), (x,))


def quantize(inner: tuple[int, ...], tag: str, new: Maker) -> Stream:
    """With a scale for each index of dimension 1."""
    x = new.large(*inner, dtype=torch.float32)
    scales = new(1, x.shape[1], *[1] * (x.ndim - 2), dtype=x.dtype).abs() * 0.01 + 0.02
    ours = partial(dt.reorder, x, tag, dst_scales=scales, out_dtype="s8")
    return Stream(ours, lambda: in_pytorch((x / scales).round_().clamp_(-128, 127).to(torch.int8), tag), (x, scales))


def quantized(scheme: str, unpacks: bool, new: Maker) -> Stream:
    """Between bf16 weights and a scheme's codes. Eager PyTorch is our reference implementation."""
    weights = new.large(*EXPERTS, dtype=torch.bfloat16).mT
    packed = dt.quantize(weights, scheme)
    ours = partial(dt.reorder, packed, "acb", out_dtype="bf16") if unpacks else partial(dt.reorder, weights, out=packed)

    def eager() -> Tensor:
        with dt.using("ref"):
            return ours() if unpacks else ours().buffer

    tables = [table for table in (packed.scales, packed.zero_points) if table is not None]
    return Stream(ours, eager, (packed if unpacks else weights, *tables))


LAYOUTS = {
    "transpose": ((8192,), "ab", "ba"),
    "to channels last": (IMAGE, "nchw", "nhwc"),
    "from channels last": (IMAGE, "nhwc", "nchw"),
    "to 3 channels last": (PHOTO, "nchw", "nhwc"),
    "from 3 channels last": (PHOTO, "nhwc", "nchw"),
    "to nChw16c": (IMAGE, "nchw", "nChw16c"),
    "to OIhw16i16o": (FILTERS, "oihw", "OIhw16i16o"),
}

STREAMS: Table = {
    **{
        f"{type} {name}": partial(move, *each, dtype) for type, dtype in TYPES.items() for name, each in LAYOUTS.items()
    },
    "bf16 transpose, odd sides": partial(move, (1001, 999), "abc", "acb", torch.bfloat16),
    "bf16 channels last to nChw16c": partial(move, IMAGE, "nhwc", "nChw16c", torch.bfloat16),
    "bf16 experts to aCB16b32c2b": partial(move, EXPERTS, "acb", "aCB16b32c2b", torch.bfloat16),
    "s8 experts to aCB8b32c4b": partial(move, EXPERTS, "abc", "aCB8b32c4b", torch.int8),
    "f32 to s8": partial(quantize, IMAGE, "nchw"),
    "f32 to s8 channels last": partial(quantize, IMAGE, "nhwc"),
    "f32 to s8 OIhw4i16o4i": partial(quantize, FILTERS, "OIhw4i16o4i"),
}

SCHEMES: Table = {
    f"bf16 {way} {scheme}": partial(quantized, scheme, way == "from")
    for way in ("to", "from")
    for scheme in ("int8", "fp8_block", "int4", "mxfp4")
}
GOALS = [
    Goal("share of a copy's bandwidth", "^layouts", "x copy", 0.85, 0.93),
    Goal("its worst row", "^layouts", "x copy", 0.65, 0.85, reduce=min),
]

cases = partial(stream_cases, {"layouts": STREAMS, "quantized weights": SCHEMES})
