"""The rotary embedding, in any strides."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ....core.dispatch import Implementation, Program
from ....core.errors import Reason
from ....core.request import Kernel
from ....core.spec import Spec
from ....core.types import FLOATS
from ....problems.checks import MAX_SIZE
from ....problems.rotate import Rotate, RotateCall
from .. import device
from ..rounding import power_of_two
from .strides import stretch_for, stretched

MOST_CHANNELS = 1024
MOST_HEADS = 2**15
_BLOCK_HEADS = 4
_BLOCK_ELEMENTS = 2048


@dataclass(frozen=True)
class Tile:
    """The kernel's constants. A block is `rows` by `heads` by `pairs`, and by `rest` for the channels that pass."""

    rows: int
    heads: int
    pairs: int
    rest: int
    channels: int
    turning: int  # The channels that are rotated.
    second: int
    transposed: bool
    stretch: int


def objections(p: Rotate) -> Iterator[str]:
    types = {spec.type for spec in (p.q, p.k, p.rotation.cos, p.rotation.sin)}
    yield from device.objections(p.device, types)
    if not types.issubset(FLOATS):
        yield f"{Reason.DATATYPE}: an operand is f64"
    sequences, heads, tokens, channels = p.q.shape
    if channels > MOST_CHANNELS or max(heads, p.k.shape[1]) > MOST_HEADS or sequences * tokens > MAX_SIZE:
        yield f"{Reason.SHAPE}: the limits are {MOST_CHANNELS} channels, {MOST_HEADS} heads and {MAX_SIZE} tokens"


def plan(p: Rotate) -> Program:
    from ....triton_kernels.attention.rotate import rotate
    from ..launch import Launch, constants

    (sequences, q_heads, tokens, channels), k_heads, rotation = p.q.shape, p.k.shape[1], p.rotation
    stretch = stretch_for((p.q, p.k, rotation.cos, rotation.sin))
    pairs, rest = (power_of_two(n, 1, MOST_CHANNELS) for n in (rotation.pairs, channels - 2 * rotation.pairs))
    tile = Tile(
        rows=max(_BLOCK_ELEMENTS // (_BLOCK_HEADS * max(2 * pairs, rest)), 1),
        heads=_BLOCK_HEADS,
        pairs=pairs,
        rest=rest,
        channels=channels,
        turning=2 * rotation.pairs,
        second=rotation.second,
        transposed=p.transposed,
        stretch=stretch,
    )

    def strides(spec: Spec) -> tuple[int, ...]:
        """Of a table too, which is the same for all heads."""
        outer = stretched(spec, stretch)
        return *(outer if spec.ndim == 4 else (outer[0], 0, outer[1])), spec.strides[-1]

    launch = Launch(
        rotate,
        (math.ceil(sequences * tokens / tile.rows), math.ceil(q_heads / tile.heads) + math.ceil(k_heads / tile.heads)),
        p.device,
        q_dst_strides=strides(p.q_dst),
        k_dst_strides=strides(p.k_dst),
        q_strides=strides(p.q),
        k_strides=strides(p.k),
        table_strides=(strides(rotation.cos), strides(rotation.sin)),
        rows=sequences * tokens,
        tokens=tokens,
        q_heads=q_heads,
        k_heads=k_heads,
        TILE=constants(tile),
        **device.gpu_for(p.device).launch_arguments,
    )

    def run(q_dst: Tensor, k_dst: Tensor, call: RotateCall[Tensor]) -> None:
        launch(q_dst, k_dst, call.q, call.k, call.cos, call.sin)

    return Program(run, (Kernel("q and k", "rotate", f"{tile.rows} tokens x {tile.heads} heads"),))


IMPLEMENTATIONS = (Implementation("triton:rotate", objections, plan),)
