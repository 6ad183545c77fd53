"""Scales and zero points of a reorder or a `Packed`: their shape says what a oneDNN mask would."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..core.types import E8M0, U8
from .blocks import Block, Blocks


def scale_type(scales: Spec) -> Spec:
    """uint8 scales are e8m0 codes, as in checkpoints and before torch had that dtype."""
    return scales._replace(type=E8M0) if scales.type is U8 else scales


def check_block(
    block: Sequence[int] | None, ndim: int, argument: str = "block", limit: int = 1 << 61
) -> tuple[int, int] | None:
    if block is None:
        return None
    sizes = block if isinstance(block, (tuple, list)) else ()
    if len(sizes) != 2 or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise InvalidArguments(f"{argument} is {block!r}; expected two positive sizes, for the last two dimensions")
    if max(sizes) > limit:
        raise InvalidArguments(f"{argument} is {tuple(block)}; the limit is {limit} in each dimension")
    if ndim < 2:
        raise InvalidArguments(f"{argument} is {tuple(block)}; it needs two dimensions, and the tensor has {ndim}")
    return int(block[0]), int(block[1])


def spread_scales(scales: Spec, data: Spec, block: tuple[int, int] | None, argument: str) -> tuple[Spec, Blocks]:
    """`scales` as an operand of `data`'s shape."""
    scales = scale_type(scales)
    if not scales.type.is_float:
        raise InvalidArguments(f"{argument} has type {scales.type}; expected a float type, or uint8 for e8m0 codes")
    return _spread(scales, data, block, argument)


def spread_zero_points(points: Spec, data: Spec, block: tuple[int, int] | None, argument: str) -> tuple[Spec, Blocks]:
    """`points` as an operand of `data`'s shape."""
    if points.type.kind != "int":
        raise InvalidArguments(f"{argument} has type {points.type}; expected an integer type")
    if data.type.kind != "int":
        raise InvalidArguments(f"{argument} is given for {data.type} data; only integers have zero points")
    return _spread(points, data, block, argument)


def _spread(values: Spec, data: Spec, block: tuple[int, int] | None, argument: str) -> tuple[Spec, Blocks]:
    values.require_device(data.device, argument)
    if values.ndim == 0:
        return values.broadcast_to(data.shape, argument), ()
    sizes = (1,) * (data.ndim - 2) + block if block else (1,) * data.ndim
    counts = [(full + size - 1) // size for full, size in zip(data.shape, sizes, strict=True)]
    if values.ndim != data.ndim or any(
        have != 1 and have != full and have != count
        for have, full, count in zip(values.shape, data.shape, counts, strict=True)
    ):
        blocked = f"its count of blocks, {counts}" if block else "a count of blocks whose sizes `block` gives"
        raise InvalidArguments(
            f"{argument} has shape {list(values.shape)}; expected a 0-D tensor, or {data.ndim} dimensions "
            f"that are each 1, as in {list(data.shape)}, or {blocked}"
        )
    strides = tuple(0 if have == 1 else stride for have, stride in zip(values.shape, values.strides, strict=True))
    blocks = tuple(
        Block(dim, sizes[dim], 0)
        for dim in range(-data.ndim, 0)
        if values.shape[dim] != 1 and values.shape[dim] != data.shape[dim]
    )
    return values._replace(shape=data.shape, strides=strides), blocks
