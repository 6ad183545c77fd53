"""The call and the descriptor of the rotary embedding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import data_type
from .checks import require_floats, require_rank, require_shape, require_tensors


class RotateCall(NamedTuple, Generic[T]):
    q: T
    k: T
    cos: T
    sin: T
    half_tables: bool = False
    transposed: bool = False  # Apply the transpose of the rotation, which takes gradients back through it.


class Rotation(NamedTuple):
    """Channel i < pairs turns with channel j = i + pairs, and those past both pass through:

    y[i] = x[i] * cos[i] - x[j] * sin[i]
    y[j] = x[j] * cos[i + second] + x[i] * sin[i + second]
    """

    cos: Spec  # Both have a row for each sequence, with stride 0 if all share one.
    sin: Spec
    pairs: int
    second: int  # `pairs`, or 0 if the tables have one entry for each pair.


@dataclass(frozen=True)
class Rotate:
    """q [B, H, T, D], k [B, KV, T, D], and tables [B, T, .]. A plan runs as run(q_dst, k_dst, call)."""

    q: Spec
    k: Spec
    rotation: Rotation
    transposed: bool
    q_dst: Spec
    k_dst: Spec

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def work(self) -> int:
        return self.q.numel + self.k.numel

    def info(self) -> verbose.Info:
        return verbose.Info(
            verbose.tensors(q=self.q, k=self.k, cos=self.rotation.cos, dst=self.q_dst),
            verbose.dims(self.q, self.k),
            auxiliary=f"pairs:{self.rotation.pairs}",
            propagation="backward_data" if self.transposed else "forward_inference",
        )


def describe_rotation(cos: Spec, sin: Spec, half_tables: bool, leading: tuple[int, ...], channels: int) -> Rotation:
    """For heads of that many channels. `leading` is the tables' shape but for their width, sequences first."""
    if not isinstance(half_tables, bool):
        raise InvalidArguments(f"half_tables is {half_tables!r:.60}; expected True or False")
    if cos.ndim != len(leading) + 1 or cos.shape[1:-1] != leading[1:] or cos.shape[0] not in (leading[0], 1):
        expected = ", ".join([f"{leading[0]} or 1", *map(str, leading[1:]), "R"])
        raise InvalidArguments(f"cos has shape {list(cos.shape)}; expected [{expected}]")
    require_shape(sin, cos.shape, "sin", "that of cos")
    require_floats(cos, "cos")
    require_floats(sin, "sin")
    width = cos.shape[-1]
    pairs = width if half_tables else width // 2
    if not 0 < 2 * pairs <= channels or not (half_tables or width % 2 == 0):
        expected = f"a width from 1 to {channels // 2}" if half_tables else f"an even width from 2 to {channels}"
        raise InvalidArguments(f"cos has shape {list(cos.shape)}; expected {expected}, for heads of {channels}")
    shape = (*leading, width)
    return Rotation(cos.broadcast_to(shape, "cos"), sin.broadcast_to(shape, "sin"), pairs, 0 if half_tables else pairs)


def describe_rotate(call: RotateCall[Spec], context: Context) -> Rotate:
    q, k, cos, sin = call.q, call.k, call.cos, call.sin
    require_tensors({"q": q, "k": k, "cos": cos, "sin": sin})
    for name, spec in ("q", q), ("k", k):
        require_rank(spec, (4,), name, "[B, heads, T, D]")
        require_floats(spec, name)
    sequences, _, tokens, channels = q.shape
    require_shape(k, (sequences, k.shape[1], tokens, channels), "k", "[B, KV, T, D]")
    rotation = describe_rotation(cos, sin, call.half_tables, (sequences, tokens), channels)
    tables = torch.promote_types(cos.type.storage, sin.type.storage)

    def result(src: Spec) -> Spec:
        promoted = data_type(torch.promote_types(src.type.storage, tables))
        outer = [dim for dim in src.order if dim != 3]
        return Spec.dense(src.shape, promoted, src.device, (*outer, 3))  # Attention kernels want dense channels.

    return Rotate(q, k, rotation, call.transposed, result(q), result(k))
