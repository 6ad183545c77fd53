"""The call and the descriptor of attention for many tokens of each sequence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import BOOL
from .checks import MAX_SIZE, finite_number, given, require_floats, require_rank, require_shape, require_tensors


class AttendPromptCall(NamedTuple, Generic[T]):
    q: T
    keys: T
    values: T
    scale: float
    causal: bool = False
    mask: T | None = None
    sinks: T | None = None


class PromptSizes(NamedTuple):
    sequences: int
    heads: int
    key_heads: int
    tokens: int
    length: int  # The number of keys: a cached prefix, and then the tokens' own.
    channels: int
    value_channels: int


@dataclass(frozen=True)
class AttendPrompt:
    """q [B, H, T, D], keys [B, KV, S, D], values [B, KV, S, E] and dst [B, T, H, E], all of one type.

    A plan runs as run(dst, call). No key or value that is out of a token's sight bears on its result.
    """

    sizes: PromptSizes
    q: Spec
    keys: Spec
    values: Spec
    scale: float
    causal: bool
    mask: Spec | None  # [B, T, S], with stride 0 wherever it repeats.
    sinks: Spec | None
    dst: Spec

    @property
    def device(self) -> torch.device:
        return self.dst.device

    @property
    def work(self) -> int:
        return (self.q.numel + self.dst.numel) * self.sizes.length

    @property
    def floats(self) -> dict[str, Spec]:
        """The floating-point arguments, by name."""
        return given(q=self.q, keys=self.keys, values=self.values, sinks=self.sinks)

    def info(self) -> verbose.Info:
        return verbose.Info(
            verbose.tensors(**self.floats, mask=self.mask, dst=self.dst),
            verbose.dims(self.q, self.keys),
            auxiliary="causal" if self.causal else "",
            propagation="forward_inference",
        )


def describe_attend_prompt(call: AttendPromptCall[Spec], context: Context) -> AttendPrompt:
    q, keys, values, mask, sinks = call.q, call.keys, call.values, call.mask, call.sinks
    require_tensors({"q": q, "keys": keys, "values": values} | given(mask=mask, sinks=sinks))
    sizes = _describe_sizes(q, keys, values)
    require_floats(q, "q")
    for name, spec in ("keys", keys), ("values", values):
        if spec.type is not q.type:
            raise InvalidArguments(f"{name} has type {spec.type}; expected {q.type}, like q")
    if not isinstance(call.causal, bool):
        raise InvalidArguments(f"causal is {call.causal!r:.60}; expected True or False")
    if call.causal and sizes.length < sizes.tokens:
        raise InvalidArguments(f"keys has shape {list(keys.shape)}; expected a key for each of {sizes.tokens} tokens")
    if mask:
        if mask.type is not BOOL:
            raise InvalidArguments(f"mask has type {mask.type}; expected bool")
        mask = mask.broadcast_to((sizes.sequences, sizes.tokens, sizes.length), "mask")
    if sinks:
        require_floats(sinks, "sinks")
        require_shape(sinks, (sizes.heads,), "sinks", "[H]")
    dst = Spec.dense((sizes.sequences, sizes.tokens, sizes.heads, sizes.value_channels), q.type, q.device)
    return AttendPrompt(sizes, q, keys, values, finite_number(call.scale, "scale"), call.causal, mask, sinks, dst)


def _describe_sizes(q: Spec, keys: Spec, values: Spec) -> PromptSizes:
    require_rank(q, (4,), "q", "[B, H, T, D]")
    require_rank(keys, (4,), "keys", "[B, KV, S, D]")
    require_rank(values, (4,), "values", "[B, KV, S, E]")
    (sequences, heads, tokens, channels), (_, key_heads, length, _) = q.shape, keys.shape
    require_shape(keys, (sequences, key_heads, length, channels), "keys", "[B, KV, S, D]")
    require_shape(values, (sequences, key_heads, length, values.shape[3]), "values", "[B, KV, S, E]")
    if any(isinstance(size, int) and not 0 < size <= MAX_SIZE for size in keys.shape[1:]):
        raise InvalidArguments(f"keys has shape {list(keys.shape)}; expected KV, S and D from 1 to {MAX_SIZE}")
    if heads % key_heads:
        raise InvalidArguments(f"q has {heads} heads; expected a multiple of the {key_heads} key heads")
    return PromptSizes(sequences, heads, key_heads, tokens, length, channels, values.shape[3])
