"""From sums to results: scales and bias, then the gate or the chain. Gluon kernels can call all of this.

`rows` and `columns` are each `Masked`.
"""

import triton
import triton.language as tl

from ..common.chain import apply_to_tile
from ..common.convert import narrow, widen
from ..common.gate import gated, ungated
from .load import load_scales
from .schedule import source_rows


@triton.jit
def rescale(sums, t, s, group, rows, columns, C: tl.constexpr):
    """The product's value with its bias. `columns` are those of the weights."""
    r = sums if C.exact else sums.to(tl.float32)
    if C.src.scaled == "finish":
        r *= load_scales(t.src, s.src, 0, source_rows(t, rows.indices, rows.mask, C), 0, rows.mask, C.src)
    if C.weights.scaled == "finish":
        r *= load_scales(t.weights, s.weights, group, columns.indices, 0, columns.mask, C.weights)
    if t.bias is not None:
        pointers = t.bias + (tl.cast(group, tl.int64) * s.bias.outer + columns.indices.to(tl.int64) * s.bias.inner)
        r += widen(tl.load(pointers, columns.mask, 0.0))
    return r


@triton.jit
def finish(r, t, s, group, rows, columns, TYPE: tl.constexpr, C: tl.constexpr):
    """A rescaled strip as dst holds it."""
    if C.gate is not None:
        r = ungated(r, C.gate)
    if C.chained:
        r = apply_to_tile(
            r,
            rows.indices,
            columns.indices,
            rows.mask,
            columns.mask,
            group,
            t.operands,
            s.operands,
            s.numbers,
            C.steps,
            C.fast,
        )
    return r if C.exact else narrow(r, TYPE)


@triton.jit
def _gate_neighbours(r, GATE: tl.constexpr):
    gate, up = r.reshape((r.shape[0], r.shape[1] // 2, 2)).split()
    return gated(gate, up, GATE)


@triton.jit
def finish_pair(first, second, TYPE: tl.constexpr, GATE: tl.constexpr):
    """A pair of rescaled strips as the one strip of dst that their gate makes."""
    if GATE.interleaved:
        halves = tl.join(_gate_neighbours(first, GATE), _gate_neighbours(second, GATE))
        r = halves.permute((0, 2, 1)).reshape(first.shape)
    else:
        r = gated(first, second, GATE)
    return r.to(TYPE)
