"""A call for each way in which the Triton kernel tiles a loop nest, and its true value without the package."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import dnnl_torch as dt
from dnnl_torch import post
from tests.layouts import laid_out, nibbles

F32, BF16, S8 = torch.float32, torch.bfloat16, torch.int8


class Case(NamedTuple):
    make: Callable  # From a maker of tensors: the call, and a function that gives the memory of its result.
    kind: str
    runs: tuple  # The elements in each operand's vectors, dst's first.


def kind_of(tiling):
    if tiling.woven or tiling.ragged:
        return "woven" if tiling.woven else "ragged"
    return "stream" if not tiling.rows.loops else "gathered" if tiling.lanes.loops else "transpose"


def moved(shape, dtype, tag, source=None):
    def make(new):
        x = new(*shape, dtype=dtype, order=source)
        return lambda: dt.reorder(x, tag), lambda: laid_out(x.cpu(), tag)

    return make


def added(shape, other, dtype, order=None, start=0):
    def make(new):
        x, y = new(*shape, dtype=dtype)[start:], new(*other, dtype=dtype, order=order)
        chain = [post.eltwise("clip", -4, 50)]
        return lambda: dt.binary(x, y, "add", post_ops=chain), lambda: (x.cpu() + y.cpu()).clamp(-4, 50).flatten()

    return make


def quantized(shape, tag, source=None):
    def make(new):
        x, scales = new(*shape, dtype=F32, order=source), new(1, shape[1], 1, 1, dtype=F32).abs() + 1
        return (
            lambda: dt.reorder(x, tag, dst_scales=scales, out_dtype="s8"),
            lambda: laid_out((x.cpu() / scales.cpu()).round().to(S8), tag),
        )

    return make


def to_four_bits(tag):
    def make(new):
        x = new(70, 96, dtype=BF16)
        return lambda: dt.reorder(x, tag, out_dtype="s4"), lambda: nibbles(laid_out(x.cpu().clamp(-8, 7).to(S8), tag))

    return make


def from_four_bits(columns, tag):
    def make(new):
        buffer, scales = new(35 * columns, dtype=S8).view(torch.uint8), new(70, -(-columns // 32), dtype=F32)
        src = dt.Packed.from_buffer(buffer, (70, columns), "u4", "ab")
        codes = torch.stack((buffer & 15, buffer >> 4), 1).view(70, columns)
        return (
            lambda: dt.reorder(src, tag, src_scales=scales, block=(1, 32), out_dtype="f32"),
            lambda: laid_out((codes * scales.repeat_interleave(32, 1)[:, :columns]).cpu(), tag),
        )

    return make


def reblocked(new):
    """The padding of the source holds junk."""
    buffer = new(2, 400, 6, dtype=BF16)
    src = dt.Packed.from_buffer(buffer.flatten().view(torch.uint8), (2, 4, 400), "bf16", "aBc6b")
    return lambda: dt.reorder(src, "aBc6b"), lambda: laid_out(buffer.cpu()[..., :4].mT, "aBc6b")


def compensated(shape, tag, mask):
    def make(new):
        x = new(*shape, dtype=S8)
        sums = -128 * x.cpu().sum(2 - mask, dtype=torch.int32)
        return (
            lambda: dt.reorder(x, tag, compensation=dt.Compensation(s8s8=mask)),
            lambda: torch.cat((laid_out(x.cpu(), tag), sums.view(S8))),
        )

    return make


LAST = (0, 2, 3, 1)
CASES = {
    "dense": Case(added((33, 200), (33, 200), BF16), "stream", (8, 8, 8)),
    "by column": Case(added((33, 208), (208,), S8), "stream", (16, 16, 16)),
    "by row": Case(added((33, 100), (33, 1), F32), "stream", (4, 4, 1)),
    "half a vector": Case(added((33, 100), (100,), BF16), "stream", (4, 4, 4)),
    "odd size": Case(added((6001,), (6001,), BF16), "ragged", (8, 8, 8)),
    "odd rows": Case(added((3, 37, 7, 7), (37, 1, 1), BF16), "ragged", (8, 8, 1)),
    "odd address": Case(added((6001,), (6000,), BF16, start=1), "stream", (8, 8, 8)),
    "crossed operands": Case(added((72, 136), (72, 136), BF16, (1, 0)), "transpose", (8, 8, 8)),
    "f32 transpose": Case(moved((68, 132), F32, "ba"), "transpose", (4, 4)),
    "s8 transpose": Case(moved((144, 160), S8, "ba"), "transpose", (16, 16)),
    "odd transpose": Case(moved((2, 67, 65), BF16, "acb"), "transpose", (1, 1)),
    "blocked": Case(moved((2, 32, 12, 12), BF16, "aBcd16b"), "transpose", (8, 8)),
    "padded": Case(moved((2, 3, 12, 12), BF16, "aBcd16b"), "transpose", (8, 8)),
    "padded alike": Case(reblocked, "ragged", (8, 2)),
    "filters": Case(moved((32, 32, 3, 3), S8, "ABcd16b16a"), "transpose", (16, 16)),
    "short runs": Case(moved((2, 48, 5, 9), BF16, "aBcd16b", LAST), "gathered", (8, 8)),
    "to 3 channels": Case(moved((3, 3, 16, 50), S8, "acdb"), "woven", (16, 16)),
    "from 3 channels": Case(moved((3, 3, 20, 20), BF16, "abcd", LAST), "woven", (8, 8)),
    "to 7 channels": Case(moved((2, 7, 6, 6), F32, "acdb"), "woven", (4, 4)),
    "quantized channels": Case(quantized((2, 3, 20, 20), "acdb"), "woven", (4, 4, 1)),
    "quantized filters": Case(quantized((16, 32, 3, 3), "ABcd4b16a4b"), "woven", (4, 4, 4)),
    "to 4 bits": Case(to_four_bits("ab"), "stream", (8, 8)),
    "to 4 bits, transposed": Case(to_four_bits("ba"), "transpose", (2, 8)),
    "from 4 bits": Case(from_four_bits(96, "ab"), "stream", (4, 4, 1)),
    "from odd rows of 4 bits": Case(from_four_bits(31, "ba"), "transpose", (2, 1, 2)),
    "sums along rows": Case(compensated((20, 608), "ab", 1), "stream", (16, 16)),
    "sums along columns": Case(compensated((144, 48), "BA4a16b4a", 2), "transpose", (4, 16)),
}


def maker(device):
    def new(*shape, dtype, order=None):
        laid = torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype, device=device)
        return laid.copy_(torch.randint(-60, 60, shape))

    return new
