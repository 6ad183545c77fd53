"""Eltwise, binary and reorder calls on an image of N x C x H x W, shared by the x86 and riscv64 suites."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.layout import tags
from tools import onednn_oracle as onednn

from ..case import Case, Contest


class Ways(NamedTuple):
    """Each writes into memory of its own that exists already, as a fresh output costs more than the work."""

    ours: Callable[[], Tensor]
    torch: Callable[[], Tensor]
    onednn: Callable[[], onednn.Primitive]
    elements: int
    bytes: int

    def contest(self, threads: int, repeats: int = 6) -> Contest:
        """oneDNN takes part if it is installed and runs the case. It plans for the threads that it is made under."""
        torch.set_num_threads(threads)
        candidates: dict[str, Callable[[], Any]] = {"ours": self.ours, "torch": self.torch}
        try:
            onednn.library().omp_set_num_threads(threads)  # It may have an OpenMP runtime of its own.
            primitive, like = self.onednn(), self.ours()
        except (FileNotFoundError, onednn.OneDNNError):
            pass
        else:
            result = primitive.run()
            result = result if result.dtype is like.dtype else result.view(like.dtype).view(like.shape)
            candidates["oneDNN"] = lambda: (primitive.run(), result)[1]
        if threads > 1:  # The other runtime's threads still spin during the first samples of a turn.
            repeats = max(repeats, 6)
        return Contest(candidates, bytes=self.bytes, threads=threads, repeats=repeats)


def image(elements: int, channels: int = 64) -> tuple[int, ...]:
    side = min(128, 1 << int(math.log2(elements // channels) / 2))
    return max(1, elements // (channels * side * side)), channels, side, side


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A prime number of values in turn, since drawing them all would take longer than the benchmark."""
    period, count = 4099, math.prod(shape)
    values = torch.randn(period) if dtype.is_floating_point else torch.randint(0, 60, (period,))
    return torch.cat([values.to(dtype)] * (count // period + 1))[:count].view(shape)


_aten = torch.ops.aten
_ACTIVATIONS: dict[str, tuple[float, Callable[..., Tensor]]] = {
    "relu": (0.0, lambda x, out: torch.clamp_min(x, 0, out=out)),
    "exp": (0.0, torch.exp),
    "log": (0.0, torch.log),
    "tanh": (0.0, torch.tanh),
    "logistic": (0.0, torch.sigmoid),
    "swish": (1.0, _aten.silu.out),
    "gelu_erf": (0.0, functional.gelu),
    "gelu_tanh": (0.0, lambda x, out: functional.gelu(x, approximate="tanh", out=out)),
}


def activation(alg: str, dtype: torch.dtype, elements: int) -> Ways:
    x, (alpha, eager) = _random(image(elements), dtype), _ACTIVATIONS[alg]
    x = x.abs() + 0.1 if alg == "log" else x
    ours, theirs = x.clone(), x.clone()
    return Ways(
        lambda: dt.eltwise(x, alg, out=ours),
        lambda: eager(x, out=theirs),
        lambda: onednn.eltwise(alg, x, alpha),
        x.numel(),
        2 * x.nbytes,
    )


def addition(dtype: torch.dtype, elements: int, *, by_channel: bool = False, then: str = "") -> Ways:
    x = _random(image(elements), dtype)
    y, z = _random((1, x.shape[1], 1, 1) if by_channel else x.shape, dtype), _random(x.shape, dtype)
    ours, theirs = x.clone(), x.clone()
    post_ops, eager, chain = {
        "": ([], lambda r: r, []),
        "relu": ([post.eltwise("relu")], Tensor.relu_, [("relu", 0, 0)]),
        "gelu, mul": (
            [post.eltwise("gelu"), post.binary("mul", z)],
            lambda r: _aten.gelu_(r).mul_(z),
            [("gelu_erf", 0, 0), ("mul", z)],
        ),
    }[then]
    return Ways(
        lambda: dt.binary(x, y, "add", post_ops=post_ops, out=ours),
        lambda: eager(torch.add(x, y, out=theirs)),
        lambda: onednn.binary("add", x, y, attr=onednn.Attr(post_ops=chain)),
        x.numel(),
        x.nbytes * (2 + ("mul" in then)) + y.nbytes,
    )


def _blocked_view(x: Tensor, tag: str) -> Tensor:
    """x's elements in the order of a tag whose blocks divide it."""
    parsed = tags.parse(tag, x.ndim)
    sizes = [[size for each, size in parsed.blocks if each == dim] for dim in range(x.ndim)]
    digits = [[whole // math.prod(inner), *inner] for whole, inner in zip(x.shape, sizes, strict=True)]
    positions = [list(range(sum(map(len, digits[:dim])), sum(map(len, digits[: dim + 1])))) for dim in range(x.ndim)]
    order = [positions[dim].pop(0) for dim in (*parsed.order, *(dim for dim, _ in parsed.blocks))]
    return x.view([size for each in digits for size in each]).permute(order)


def reorder(
    shape: tuple[int, ...], tag: str, dtype: torch.dtype, *, channels_last: bool = False, quantizes: bool = False
) -> Ways:
    """With `quantizes`, to s8 with a scale for each index of dimension 1."""
    x = _random(shape, dtype)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    result = torch.int8 if quantizes else dtype
    scales = (torch.rand(shape[1]) * 20 + 1).view(-1, *[1] * (x.ndim - 2))[None] if quantizes else None
    out = dt.reorder(x, tag, out_dtype=result).clone()  # Not in the huge pages that our own results may get.
    scaled = torch.empty_like(x) if quantizes else x
    view = _blocked_view(scaled, tag)
    theirs = torch.empty(view.shape, dtype=result)
    ours = out.buffer.view(result).view(view.shape) if isinstance(out, dt.Packed) else _blocked_view(out, tag)

    def eager() -> Tensor:
        if quantizes:
            torch.mul(x, scales, out=scaled).round_().clamp_(-128, 127)
        return theirs.copy_(view)

    def peer() -> onednn.Primitive:
        attr = onednn.Attr(scales={"src": onednn.Quant(scales, 2)} if quantizes else None)
        return onednn.reorder(x, onednn.tagged(shape, onednn.NAMES[result], tag), attr=attr)

    call = lambda: (dt.reorder(x, src_scales=scales, out=out), ours)[1]  # noqa: E731
    return Ways(call, eager, peer, x.numel(), x.nbytes + theirs.nbytes)


def _matrix(elements: int) -> tuple[int, int]:
    rows = 1 << int(math.log2(elements) / 2)
    return rows, elements // rows


def _filters(elements: int) -> tuple[int, ...]:
    channels = max(16, math.isqrt(elements // 9) // 16 * 16)
    return channels, channels, 3, 3


Make = Callable[[int], Ways]
F32, BF16, S8 = torch.float32, torch.bfloat16, torch.int8

ELEMENTWISE: dict[str, tuple[torch.dtype, Make]] = {
    "add": (F32, lambda n: addition(F32, n)),
    "add by channel": (F32, lambda n: addition(F32, n, by_channel=True)),
    "add, relu": (F32, lambda n: addition(F32, n, then="relu")),
    "add by channel, gelu, mul": (F32, lambda n: addition(F32, n, by_channel=True, then="gelu, mul")),
    **{alg: (F32, lambda n, alg=alg: activation(alg, F32, n)) for alg in _ACTIVATIONS},
    "s8 add": (S8, lambda n: addition(S8, n)),
    "s8 relu": (S8, lambda n: activation("relu", S8, n)),
    "bf16 add": (BF16, lambda n: addition(BF16, n)),
    "bf16 swish": (BF16, lambda n: activation("swish", BF16, n)),
}
"""The source's type, and the calls on so many elements."""

_LAYOUTS: dict[str, Callable[[torch.dtype, int], Ways]] = {
    "transpose": lambda dtype, n: reorder(_matrix(n), "ba", dtype),
    "to channels last": lambda dtype, n: reorder(image(n), "acdb", dtype),
    "from channels last": lambda dtype, n: reorder(image(n), "abcd", dtype, channels_last=True),
    "to 3 channels last": lambda dtype, n: reorder(image(n, 3), "acdb", dtype),
    "from 3 channels last": lambda dtype, n: reorder(image(n, 3), "abcd", dtype, channels_last=True),
    "to nChw16c": lambda dtype, n: reorder(image(n), "aBcd16b", dtype),
    "to OIhw16i16o": lambda dtype, n: reorder(_filters(n), "ABcd16b16a", dtype),
}

REORDERS: dict[str, tuple[torch.dtype, Make]] = {
    **{
        f"{name} {layout}": (dtype, lambda n, dtype=dtype, make=make: make(dtype, n))
        for name, dtype in (("f32", F32), ("bf16", BF16), ("s8", S8))
        for layout, make in _LAYOUTS.items()
    },
    "s8 to BA16a64b4a": (S8, lambda n: reorder(_matrix(max(n, 4096)), "BA16a64b4a", S8)),
    "f32 to s8": (F32, lambda n: reorder(image(n), "abcd", F32, quantizes=True)),
    "f32 to s8 channels last": (F32, lambda n: reorder(image(n), "acdb", F32, quantizes=True)),
    "f32 to s8 OIhw4i16o4i": (F32, lambda n: reorder(_filters(n), "ABcd4b16a4b", F32, quantizes=True)),
}

SIZES = {"256 KiB": 256 << 10, "2 MiB": 2 << 20, "64 MiB": 64 << 20}
"""Of the source: within L2, within L3, and beyond both."""


def timed_cases(table: dict[str, tuple[torch.dtype, Make]], tiny: bool, repeats: int = 6) -> Iterator[Case]:
    """Each size on one thread, and the largest on all."""
    most = torch.get_num_threads()
    for label, threads in dict.fromkeys([*((label, 1) for label in SIZES), ("64 MiB", most)]):
        for name, (dtype, make) in table.items():
            elements = 1024 if tiny else SIZES[label] // dtype.itemsize
            group = f"{label}, {threads} thread{'s' * (threads > 1)}"
            yield Case(name, lambda make=make, n=elements, threads=threads: make(n).contest(threads, repeats), group)
