"""Attention for a decode step. Nothing that is compiled or allocated here depends on the cache's capacity."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ....core.dispatch import Implementation, Program
from ....core.errors import Reason
from ....core.request import Kernel
from ....core.spec import Spec
from ....core.types import F32, FLOATS
from ....problems.attend import Attend, AttendCall
from .. import device
from ..rounding import power_of_two
from .strides import stretch_for, stretched

MOST_CHANNELS = 256
MOST_PARTS = 32
BLOCKS_PER_PROCESSOR = 2
TILE_ELEMENTS = 8192  # Of keys, and as many of values.
STAGES = 3
_DOT_ROWS = 16  # The fewest that tensor cores take.


@dataclass(frozen=True)
class Shape:
    """The kernels' constants. A norm's width is 0 if there is no norm."""

    heads: int
    key_heads: int
    group: int
    channels: int
    pairs: int
    second: int
    q_norm_width: int
    k_norm_width: int
    padded_channels: int
    block_heads: int
    group_blocks: int
    block_slots: int
    most_parts: int
    stretch: int


def objections(p: Attend) -> Iterator[str]:
    types = {spec.type for spec in p.floats.values()}
    yield from device.objections(p.device, types)
    if not types.issubset(FLOATS):
        yield f"{Reason.DATATYPE}: an operand is f64"
    if p.sizes.channels > MOST_CHANNELS:
        yield f"{Reason.SHAPE}: a head has over {MOST_CHANNELS} channels"
    if p.strided:
        yield f"{Reason.STRIDES}: the last dimension of {p.strided[0]} is not dense"


def _shape(p: Attend) -> Shape:
    padded_channels = power_of_two(p.sizes.channels, _DOT_ROWS, MOST_CHANNELS)
    # f32 does without tensor cores, so its tiles lie in registers.
    block_heads, tile = (1, TILE_ELEMENTS // 4) if p.qkv.type is F32 else (_DOT_ROWS, TILE_ELEMENTS)
    return Shape(
        heads=p.sizes.heads,
        key_heads=p.sizes.key_heads,
        group=p.sizes.group,
        channels=p.sizes.channels,
        pairs=p.rotation.pairs,
        second=p.rotation.second,
        q_norm_width=p.q_norm.numel if p.q_norm else 0,
        k_norm_width=p.k_norm.numel if p.k_norm else 0,
        padded_channels=padded_channels,
        block_heads=block_heads,
        group_blocks=math.ceil(p.sizes.group / block_heads),
        block_slots=power_of_two(tile // padded_channels, 1, 64),
        most_parts=MOST_PARTS,
        stretch=stretch_for((p.qkv, p.keys, p.values, p.rotation.cos, p.rotation.sin)),
    )


def plan(p: Attend) -> Program:
    from ....triton_kernels.attention import attend as kernels
    from ..launch import Launch, constants

    gpu, shape = device.gpu_for(p.device), _shape(p)
    rows, blocks = p.sizes.sequences * shape.heads, p.sizes.sequences * shape.key_heads * shape.group_blocks
    wanted = BLOCKS_PER_PROCESSOR * gpu.processors // max(blocks, 1)
    splits = max(min(wanted, MOST_PARTS - 1, math.ceil((p.window - 1) / shape.block_slots)), 1)
    shared = {"splits": splits, "SHAPE": constants(shape), **gpu.launch_arguments}
    split = Launch(
        kernels.split,
        (blocks, splits + 1),
        p.device,
        row_strides=tuple(stretched(spec, shape.stretch)[0] for spec in (p.qkv, p.rotation.cos, p.rotation.sin)),
        key_strides=stretched(p.keys, shape.stretch),
        value_strides=stretched(p.values, shape.stretch),
        mask_stride=p.mask.strides[0] if p.mask else 0,
        capacity=p.sizes.capacity,
        window=p.window,
        scale=p.scale,
        eps=p.eps,
        clip=p.clip,
        num_stages=STAGES if gpu.backend == "cuda" else 1,
        **shared,
    )
    join = Launch(kernels.join, (rows,), p.device, **shared)
    new_parts = Spec.dense((rows, splits + 1, shape.channels), F32, p.device).allocator()
    new_totals = Spec.dense((rows, splits + 1, 2), F32, p.device).allocator()

    def run(dst: Tensor, call: AttendCall[Tensor]) -> None:
        parts, totals, cache = new_parts(), new_totals(), (call.keys, call.values, call.position)
        split(parts, totals, call.qkv, *cache, call.cos, call.sin, call.q_norm, call.k_norm, call.mask)
        join(dst, parts, totals, call.sinks)

    variant = f"{shape.block_heads} heads x {shape.block_slots} slots, {splits} splits"
    return Program(run, (Kernel("parts of the softmax", "split", variant), Kernel("sum of the parts", "join")))


IMPLEMENTATIONS = (Implementation("triton:attend", objections, plan),)
