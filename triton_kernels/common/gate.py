"""What moe computes between its two products, and its derivative. GATE has the fields of problems/moe.py's Gate."""

import triton
import triton.language as tl

from . import elementary as fn
from .eltwise import derivative, eltwise


@triton.jit
def _held(gate, up, GATE: tl.constexpr):
    if GATE.limited:
        gate, up = fn.minimum(gate, GATE.limit), fn.clamp(up, -GATE.limit, GATE.limit)
    if GATE.up_offset != 0.0:
        up += GATE.up_offset
    return gate, up


@triton.jit
def ungated(x, GATE: tl.constexpr):
    y = eltwise(x, GATE.alpha, GATE.beta, GATE.alg, GATE.fast)
    return y * y if GATE.squared else y


@triton.jit
def gated(gate, up, GATE: tl.constexpr):
    gate, up = _held(gate, up, GATE)
    return ungated(gate, GATE) * up


@triton.jit
def ungated_gradient(grad, x, GATE: tl.constexpr):
    if GATE.squared:
        grad *= 2.0 * eltwise(x, GATE.alpha, GATE.beta, GATE.alg, GATE.fast)
    return grad * derivative(x, GATE.alpha, GATE.beta, GATE.alg, False, GATE.fast)


@triton.jit
def gated_gradients(grad, gate, up, GATE: tl.constexpr):
    """A value exactly at the limit still has a gradient."""
    held_gate, held_up = _held(gate, up, GATE)
    d_gate, d_up = ungated_gradient(grad * held_up, held_gate, GATE), grad * ungated(held_gate, GATE)
    if GATE.limited:
        d_gate, d_up = tl.where(gate > GATE.limit, 0.0, d_gate), tl.where(tl.abs(up) > GATE.limit, 0.0, d_up)
    return d_gate, d_up
