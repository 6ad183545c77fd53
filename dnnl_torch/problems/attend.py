"""The call and the descriptor of attention for one new token of each sequence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Generic

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import BOOL, S64
from .checks import (
    MAX_SIZE,
    finite_number,
    given,
    require_floats,
    require_rank,
    require_shape,
    require_tensors,
    whole_number,
)
from .rotate import Rotation, describe_rotation


class AttendCall(NamedTuple, Generic[T]):
    qkv: T
    keys: Annotated[T, "Tensor(a!)"]
    values: Annotated[T, "Tensor(b!)"]
    position: T
    cos: T
    sin: T
    heads: int
    scale: float
    q_norm: T | None = None
    k_norm: T | None = None
    eps: float = 1e-6
    window: int | None = None
    sinks: T | None = None
    mask: T | None = None
    half_tables: bool = False
    clip: float | None = None


class AttendSizes(NamedTuple):
    sequences: int
    heads: int
    key_heads: int
    capacity: int
    channels: int

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.key_heads


@dataclass(frozen=True)
class Attend:
    """qkv [B, (heads + 2 * KV) * D], keys and values [B, KV, capacity, D], all of one type, and dst [B, heads * D].

    The new query and key are normalized, clipped, rotated and then rounded to that type, and the new value is clipped.
    A norm sums over as many channels as its weight has: one head, or all.
    A plan runs as run(dst, call). It writes the slot at `position`, and no slot that is out of sight bears on dst.
    """

    sizes: AttendSizes
    qkv: Spec
    keys: Spec
    values: Spec
    rotation: Rotation
    scale: float
    q_norm: Spec | None
    k_norm: Spec | None
    eps: float
    window: int  # MAX_SIZE if there is none.
    sinks: Spec | None
    mask: Spec | None
    clip: float | None
    dst: Spec

    @property
    def device(self) -> torch.device:
        return self.dst.device

    @property
    def work(self) -> int:
        return 2 * self.dst.numel * min(self.sizes.capacity, self.window)

    @property
    def floats(self) -> dict[str, Spec]:
        """The floating-point arguments, by name."""
        cache = {"qkv": self.qkv, "keys": self.keys, "values": self.values}
        tables = {"cos": self.rotation.cos, "sin": self.rotation.sin}
        return cache | tables | given(q_norm=self.q_norm, k_norm=self.k_norm, sinks=self.sinks)

    @property
    def strided(self) -> list[str]:
        """The arguments whose last dimension is not dense."""
        specs = self.floats | given(mask=self.mask)
        return [name for name, spec in specs.items() if spec.numel and spec.shape[-1] > 1 and spec.strides[-1] != 1]

    def info(self) -> verbose.Info:
        return verbose.Info(
            verbose.tensors(**self.floats, mask=self.mask, dst=self.dst),
            verbose.dims(self.qkv, self.keys),
            auxiliary=f"heads:{self.sizes.heads}" + (f" window:{self.window}" if self.window < MAX_SIZE else ""),
            propagation="forward_inference",
        )


def bad_position(position: int, capacity: int) -> InvalidArguments:
    return InvalidArguments(f"attend: position is {position}; expected a slot of the cache, from 0 to {capacity - 1}")


def describe_attend(call: AttendCall[Spec], context: Context) -> Attend:
    qkv, keys, values, position = call.qkv, call.keys, call.values, call.position
    weights = given(q_norm=call.q_norm, k_norm=call.k_norm, sinks=call.sinks)
    required = {"qkv": qkv, "keys": keys, "values": values, "position": position, "cos": call.cos, "sin": call.sin}
    require_tensors(required | weights | given(mask=call.mask))
    sizes = _describe_sizes(call)
    sequences, heads, key_heads, capacity, channels = sizes

    for name, spec in {"qkv": qkv, **weights}.items():
        require_floats(spec, name)
    for name, spec in ("keys", keys), ("values", values):
        if spec.type is not qkv.type:
            raise InvalidArguments(f"{name} has type {spec.type}; expected {qkv.type}, like qkv")
    if position.type is not S64 or position.shape != (1,):
        raise InvalidArguments(f"position is {position.type} of shape {list(position.shape)}; expected int64 [1]")
    for name, norm, count in ("q_norm", call.q_norm, heads), ("k_norm", call.k_norm, key_heads):
        if norm and norm.shape not in ((channels,), (count * channels,)):
            expected = f"[{channels}] for each head, or [{count * channels}] for all together"
            raise InvalidArguments(f"{name} has shape {list(norm.shape)}; expected {expected}")
    if call.sinks:
        require_shape(call.sinks, (heads,), "sinks", "[heads]")
    if call.mask:
        require_shape(call.mask, (sequences, capacity), "mask", "[B, capacity]")
        if call.mask.type is not BOOL:
            raise InvalidArguments(f"mask has type {call.mask.type}; expected bool")

    return Attend(
        sizes=sizes,
        qkv=qkv,
        keys=keys,
        values=values,
        rotation=describe_rotation(call.cos, call.sin, call.half_tables, (sequences,), channels),
        scale=_size(call.scale, "scale"),
        q_norm=call.q_norm,
        k_norm=call.k_norm,
        eps=_size(call.eps, "eps"),
        window=MAX_SIZE if call.window is None else min(whole_number(call.window, "window", 1), MAX_SIZE),
        sinks=call.sinks,
        mask=call.mask,
        clip=None if call.clip is None else _size(call.clip, "clip"),
        dst=Spec.dense((sequences, heads * channels), qkv.type, qkv.device),
    )


def _describe_sizes(call: AttendCall[Spec]) -> AttendSizes:
    require_rank(call.keys, (4,), "keys", "[B, KV, capacity, D]")
    sequences, key_heads, capacity, channels = shape = call.keys.shape
    if any(isinstance(size, int) and not 0 < size <= MAX_SIZE for size in shape[1:]):
        raise InvalidArguments(f"keys has shape {list(shape)}; expected KV, capacity and D from 1 to {MAX_SIZE}")
    require_shape(call.values, shape, "values", "that of keys")
    if (heads := whole_number(call.heads, "heads", 1)) % key_heads:
        raise InvalidArguments(f"heads is {heads}; expected a multiple of the cache's {key_heads} key heads")
    require_shape(call.qkv, (sequences, (heads + 2 * key_heads) * channels), "qkv", "[B, (heads + 2 * KV) * D]")
    return AttendSizes(sequences, heads, key_heads, capacity, channels)


def _size(value: float, argument: str) -> float:
    if (number := finite_number(value, argument)) < 0:
        raise InvalidArguments(f"{argument} is {number}; expected 0 or more")
    return number
