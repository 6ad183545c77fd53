"""Random shapes, views, tags and chains. The same seed gives the same ones on every device."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.core.algorithms import BINARY
from dnnl_torch.core.chain import PostOp

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
COMMON = [*FLOATS, *FLOATS, torch.int32, torch.int8, torch.uint8]
RARE = [*FP8, torch.bool, torch.int16, torch.int64, torch.float64]
SIZES = [1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 16, 17, 24, 32, 33, 48, 64, 64, 100, 128, 129, 256, 320, 515, 1024]
SPECIAL = [math.nan, math.inf, -math.inf, -0.0, 0.0, 1e30, -1e30, 1e-30, 65520.0, 127.5, -128.5, 255.5, 464.0, 2.0**31]
POWERS = [0.25, 0.5, 2.0, -1.0, -0.5]
"""A product with one of these is exact, so it does not matter whether a kernel fuses it with a sum."""


class Draw(random.Random):
    """`memory` gains the whole allocation behind each tensor, so that a stray write shows."""

    def __init__(self, seed: str, device: torch.device, elements: int) -> None:
        super().__init__(seed)
        self.device, self.elements = device, elements
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))
        self.memory: list[Tensor] = []
        self.tame = False  # Only small multiples of a half, whose sums of products are exact in any order.

    def __new__(cls, seed: str, device: torch.device, elements: int) -> Draw:
        return super().__new__(cls)

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def dtype(self) -> torch.dtype:
        return self.choice(RARE if self.chance(0.1) else COMMON)

    def shape(self, ranks: Sequence[int] = (0, 1, 2, 2, 2, 3, 3, 4, 4, 5, 7), most: int = 0) -> list[int]:
        shape = self.choices(SIZES, k=self.choice(ranks))
        most = most or self.elements // self.choice([1, 1, 10, 100])
        while math.prod(shape) > max(most, 1):
            dim = self.randrange(len(shape))
            shape[dim] = self.choice([size for size in SIZES if size <= shape[dim]])
        if shape and self.chance(0.5):
            shape[self.randrange(len(shape))] *= max(most // max(math.prod(shape), most // 64, 1), 1)
        return [0 if self.chance(0.005) else size for size in shape]  # Last, or the others would have no bound.

    def values(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """On the CPU."""
        whole = torch.randint(-6 if dtype.is_signed else 0, 7, shape, generator=self.generator)
        if dtype is torch.bool:
            return whole > 3
        values = whole / 2 if dtype.is_floating_point else whole
        if self.tame or self.chance(0.3):
            return values.to(dtype)
        if dtype.is_floating_point:
            values, special = torch.randn(shape, generator=self.generator) * self.choice([1, 4, 100]), SPECIAL
        else:
            limits = torch.iinfo(dtype)
            values = torch.randint(limits.min, limits.max, shape, generator=self.generator) >> self.choice([0, 4])
            special = [limits.min, limits.max, limits.max - 1, 0]
        return self.sprinkled(values, special).to(dtype)

    def sprinkled(self, values: Tensor, special: Sequence[float], most: int = 30) -> Tensor:
        for _ in range(min(values.numel() // 2, most)):
            values.view(-1)[self.randrange(values.numel())] = self.choice(special)
        return values

    def view(self, values: Tensor, order: Sequence[int] | None = None, gaps: float = 0.25) -> Tensor:
        """`values` on the device, with its dimensions in `order` (fastest first), and perhaps gaps and an offset."""
        dims = range(values.ndim)
        order = order or (self.sample(dims, len(dims)) if self.chance(0.4) else dims[::-1])
        step, start, slack = 1, 16, [0]
        if self.chance(gaps):
            step, start, slack = self.choice([1, 1, 1, 2]), self.choice([16, 16, 17, 20]), [0, 0, 1, 8, 16]
        strides = [0] * values.ndim
        for dim in order:
            strides[dim], step = step, step * max(values.shape[dim], 1)
            step += self.choice(slack)
        memory = torch.full((start + step + 16,), 5).to(values.dtype)
        memory.as_strided(values.shape, strides, start).copy_(values)
        self.memory.append(memory.to(self.device))
        return self.memory[-1].as_strided(values.shape, strides, start)

    def tensor(
        self,
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        order: Sequence[int] | None = None,
        gaps: float = 0.25,
    ) -> Tensor:
        return self.view(self.values(shape, dtype or self.dtype()), order, gaps)

    def operand(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """One that broadcasts to `shape`."""
        if self.chance(0.6):
            shape = [self.choice([1, size]) for size in shape[self.choice([0, self.randint(0, len(shape))]) :]]
        return self.tensor(shape, dtype or self.choice(COMMON))

    def powers(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return self.view((2.0 ** torch.randint(-2, 2, shape, generator=self.generator)).to(dtype), gaps=0.1)

    def tag(self, ndim: int) -> str:
        letters = "abcdefghijkl"[:ndim]
        sizes = self.choice([[2, 4, 8, 16, 16, 32], [2, 3, 4, 6, 16]])
        blocks = [(self.choice(sizes), self.choice(letters)) for _ in range(self.choice([0, 0, 1, 1, 2, 3]))]
        outer = self.sample(letters, ndim) if self.chance(0.6) else letters
        blocked = {letter for _, letter in blocks}
        return "".join(each.upper() if each in blocked else each for each in outer) + "".join(
            f"{size}{letter}" for size, letter in blocks
        )

    def packed(self, like: Tensor, junk: bool = False) -> Tensor:
        """`like`, which is on the CPU, moved to the device."""
        if not isinstance(like, dt.Packed):
            return self.view(like, sorted(range(like.ndim), key=like.stride))
        buffer = torch.full_like(like.buffer, 0x25) if junk else like.buffer
        arguments = (self.view(buffer, gaps=0), like.shape, like.data_type, like.tag)
        return dt.Packed.from_buffer(*arguments, compensation=like.compensation)

    def exact_eltwise(self) -> tuple[str] | tuple[str, float] | tuple[str, float, float]:
        """An algorithm that every implementation rounds alike, and its parameters."""
        alpha = self.choice(POWERS)
        return self.choice(
            [("relu",), ("relu", alpha), ("linear", alpha, 1.5), ("clip", -2, 2.5), ("abs",), ("round",)]
        )

    def binary(self) -> str:
        return self.choice([alg for alg in (*BINARY, "add", "add", "mul", "mul") if alg != "div" or not self.tame])

    def chain(self, shape: Sequence[int], groups: int = 0) -> list[PostOp]:
        """Post-ops that every implementation rounds alike, so that a comparison among them has one right answer."""
        length = self.choice([0, 0, 0, 1, 1, 2, 3] + [9] * (not self.tame))
        return [self._post_op(shape, groups) for _ in range(length)]

    def _post_op(self, shape: Sequence[int], groups: int) -> PostOp:
        kind = self.choice(["eltwise", "eltwise", "binary", "binary", "binary", "sum", "prelu"])
        if kind == "eltwise":
            return post.eltwise(*self.exact_eltwise())
        if kind == "sum":
            return post.sum(self.tensor(shape, self.choice(COMMON)), self.choice(POWERS), self.choice([0, 2]))
        if kind == "prelu":
            return post.prelu(self.operand(shape))
        alg = self.binary()
        cond = self.operand(shape, torch.bool) if alg == "select" else None
        if groups and self.chance(0.3):
            return post.binary(alg, self.tensor([groups, shape[-1]], self.choice(FLOATS)), cond=cond, per_group=True)
        return post.binary(alg, self.choice(POWERS) if self.chance(0.25) else self.operand(shape), cond=cond)
