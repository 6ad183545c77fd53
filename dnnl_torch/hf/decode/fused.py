"""The fused step: one token for each sequence, through all the layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...ops.attend import attend
from ...ops.binary import binary
from ...ops.matmul import matmul
from ...ops.project import project
from ...ops.rms_norm import rms_norm
from ...ops.route import route
from .families import Routing
from .slots import Buffers
from .tape import launched, repeated

_attend, _binary, _project, _route = launched(attend), launched(binary), launched(project), launched(route)


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Projection(NamedTuple):
    """Linear layers that read the same input. Their weights are [K, N]."""

    weights: list[Tensor]
    biases: list[Tensor | None]

    def __call__(self, src: Tensor) -> Tensor:
        return _project(src, self.weights, self.biases).result


class Stream(NamedTuple):
    """The residual stream, as `residual + scale * addend`. The next projection takes the sum."""

    addend: Tensor
    residual: Tensor | None = None
    scale: float = 1.0

    def project(self, norm: Norm, projection: Projection) -> tuple[Tensor, Tensor, Tensor]:
        """The projection of the normalized sum, the sum, and the normalized sum."""
        return _project(  # type: ignore[return-value]
            self.addend,
            projection.weights,
            projection.biases,
            norm=norm.weight,
            eps=norm.eps,
            residual=self.residual,
            residual_scale=self.scale,
        )


class Attention(NamedTuple):
    norm: Norm
    qkv: Projection
    output: Projection
    heads: int
    scale: float
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    window: int | None
    sinks: Tensor | None
    has_half_tables: bool
    clip: float | None

    def __call__(self, stream: Stream, cached: Buffers, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Like each half of a layer, it gives what it adds to the stream, and the stream as it found it."""
        qkv, total, _ = stream.project(self.norm, self.qkv)
        mixed = _attend(
            qkv,
            cached.keys,
            cached.values,
            cached.span.position,
            cos,
            sin,
            heads=self.heads,
            scale=self.scale,
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            eps=self.eps,
            window=self.window,
            sinks=self.sinks,
            mask=cached.span.mask,
            half_tables=self.has_half_tables,
            clip=self.clip,
        )
        return self.output(mixed), total


class Mlp(NamedTuple):
    gate_up: Projection
    activation: Callable[[Tensor], Tensor]
    down: Projection

    def finish(self, gate_up: Tensor) -> Tensor:
        return self.down(self.activate(gate_up))

    @repeated
    def activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return self.activation(gate) * up


class Dense(NamedTuple):
    norm: Norm
    mlp: Mlp

    def __call__(self, stream: Stream) -> tuple[Tensor, Tensor]:
        gate_up, total, _ = stream.project(self.norm, self.mlp.gate_up)
        return self.mlp.finish(gate_up), total


@repeated
def _add_gated(routed: Tensor, gate: Tensor, shared: Tensor) -> Tensor:
    return routed.addcmul(gate.sigmoid(), shared)


class Sparse(NamedTuple):
    norm: Norm
    router: Projection
    has_f32_router: bool
    routing: Routing
    experts: Callable[[Tensor, Tensor, Tensor], Tensor]
    shared: Mlp | None
    shared_gate: Projection | None

    def __call__(self, stream: Stream) -> tuple[Tensor, Tensor]:
        if self.has_f32_router:
            logits, total, normed = self._score_in_f32(stream)
        else:
            logits, total, normed = stream.project(self.norm, self.router)
        top_k, scoring, normalize, bias, groups, top_groups, scale = self.routing
        ids, weights = _route(
            logits,
            top_k,
            scoring=scoring,
            normalize=normalize,
            bias=bias,
            groups=groups,
            top_groups=top_groups,
            scale=scale,
        )
        routed = launched(self.experts)(normed, ids, weights)
        if self.shared is None:
            return routed, total
        shared = self.shared.finish(self.shared.gate_up(normed))
        if self.shared_gate is None:
            return _binary(routed, shared, "add"), total
        return _add_gated(routed, self.shared_gate(normed), shared), total

    @repeated
    def _score_in_f32(self, stream: Stream) -> tuple[Tensor, Tensor, Tensor]:
        """`project` would round the logits to the stream's type, which changes the choice of experts."""
        addend = stream.addend if stream.scale == 1 else stream.addend * stream.scale
        normed, total = rms_norm(addend, self.norm.weight, self.norm.eps, residual=stream.residual)
        [weights], [bias] = self.router
        return matmul(normed.to(weights.dtype), weights, bias, out_dtype=torch.float32), total, normed


class Layer(NamedTuple):
    attention: Attention
    feed_forward: Dense | Sparse
    residual_scale: float


class FusedStep(NamedTuple):
    """It holds views of the model's weights, and no copies."""

    embedding: nn.Module
    embedding_scale: float
    rotary: nn.Module
    layers: list[Layer]
    norm: Norm
    head: Projection
    logits_divisor: float

    def logits(self, tokens: Tensor, positions: Tensor, cache: Sequence[Buffers]) -> Tensor:
        """As [B, 1, V], for tokens and positions that are [B, 1]."""
        hidden, cos, sin = self.embed(tokens, positions)
        stream = Stream(hidden)
        for (attention, feed_forward, scale), cached in zip(self.layers, cache, strict=True):
            stream = Stream(*attention(stream, cached, cos, sin), scale)
            stream = Stream(*feed_forward(stream), scale)
        logits, _, _ = stream.project(self.norm, self.head)
        return (logits if self.logits_divisor == 1 else _binary(logits, self.logits_divisor, "div"))[:, None]

    @repeated
    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first layer's input, and the rotary embedding's tables."""
        hidden = self.embedding(tokens[:, 0])
        if self.embedding_scale != 1:
            hidden = hidden * self.embedding_scale
        cos, sin = (table[:, 0].contiguous() for table in self.rotary(hidden, positions))
        return hidden, cos, sin
