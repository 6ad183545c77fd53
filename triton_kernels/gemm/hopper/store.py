"""A consumer warpgroup's results to memory, a strip at a time, through staging buffers and TMA.

outputs   the descriptors of dst and of the saved pre-activation, and the consumer's staging buffers
stored    how many strips the consumer has stored, which picks the next buffer
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.tools.ragged_tma import to_ragged_indices

from ..dynamic import magnitudes, scale_for
from ..finish import finish, finish_pair, rescale
from ..gluon_internals import tma_store
from ..schedule import Masked, span, strip
from .low_rank import add_low_rank
from .ring import EDGE, STRIP_LAYOUT

NOWHERE = gl.constexpr(1 << 30)  # A column that TMA clips.
E4M3_LIMIT = gl.constexpr(448.0)
LEAST_SCALED = gl.constexpr(127 - 116 << 23)  # The bits of 2^-116, whose scale still has a finite inverse.


@gluon.jit
def _store_strip(values, descriptor, staging, stored, group, start, size, row, column, C: gl.constexpr):
    buffer = staging.index(stored % staging.shape[0])
    tma.store_wait(staging.shape[0] - 1)
    buffer.store(values.reshape(buffer.shape))
    fence_async_shared()
    if C.ragged_k:
        tma_store(descriptor, [group, row, column], buffer)
    else:
        a, b, c = to_ragged_indices(start, size, row)
        tma_store(descriptor, [a, b, c, column], buffer)
    return stored + 1


@gluon.jit
def _quantized(values, t, s, ragged_size, rows, column, TYPE: gl.constexpr, C: gl.constexpr):
    """The two strips that the gate makes, as e4m3. It stores the scale that they share in each row."""
    first = gl.convert_layout(finish_pair(values[0], values[1], gl.float32, C.gate), STRIP_LAYOUT)
    second = gl.convert_layout(finish_pair(values[2], values[3], gl.float32, C.gate), STRIP_LAYOUT)
    largest = gl.where(column + EDGE < s.columns, gl.max(magnitudes(second), 1), 0)
    largest = gl.maximum(largest, gl.max(magnitudes(first), 1))[:, None]
    scales = scale_for(gl.maximum(largest, LEAST_SCALED), E4M3_LIMIT)
    gl.store(t.dst_scales + (column // C.columns).to(gl.int64) * ragged_size + rows.indices, scales, rows.mask)
    inverses = 1.0 / scales
    return (first * inverses).to(TYPE), (second * inverses).to(TYPE)


@gluon.jit
def store_block(sums, t, s, ragged_size, outputs, stored, place, BLOCK: gl.constexpr, C: gl.constexpr):
    """`sums` are the strips of a block of rows."""
    dst, saved, staging = outputs
    group, start, size, row, column = place
    row += BLOCK * EDGE
    column = column // C.columns * C.columns  # So Triton knows it for a multiple.
    indices = (row if C.ragged_k else start + row) + gl.arange(0, EDGE, gl.SliceLayout(1, STRIP_LAYOUT))[:, None]
    rows = Masked(indices, indices < (s.dense_size if C.ragged_k else start + size))
    lanes = gl.arange(0, EDGE, gl.SliceLayout(0, STRIP_LAYOUT))[None, :]
    # All loads come before the first store, whose barriers would make each wait on its own.
    values, results = (), ()
    for i in gl.static_range(len(sums)):
        first, bound = strip(s, column, i, EDGE, C)
        columns = Masked(first + lanes, first + lanes < bound)
        value = rescale(sums[i], t, s, group, rows, columns, C)
        if t.thin is not None:
            value = add_low_rank(value, t, s, group, start + row, start + size, first, bound, C)
        values += (value,)
        if not C.gated:
            results += (finish(values[i], t, s, group, rows, columns, dst.dtype, C),)
    if t.dst_scales is not None:
        results = _quantized(values, t, s, ragged_size, rows, column, dst.dtype, C)
    for i in gl.static_range(len(sums)):
        if saved is not None:
            first, bound = strip(s, column, i, EDGE, C)
            at = gl.where(first < bound, first, NOWHERE)
            stored = _store_strip(values[i].to(dst.dtype), saved, staging, stored, group, start, size, row, at, C)
        if not C.gated:
            stored = _store_strip(results[i], dst, staging, stored, group, start, size, row, column + i * EDGE, C)
        elif i % 2 == 1:
            if t.dst_scales is None:
                result = finish_pair(values[i - 1], values[i], dst.dtype, C.gate)
            else:
                result = results[i // 2]
            stored = _store_strip(result, dst, staging, stored, group, start, size, row, column + i // 2 * EDGE, C)
    return stored


@gluon.jit
def _clear(descriptor, staging, start, size, width, C: gl.constexpr):
    strips = (width + EDGE - 1) // EDGE
    zeros = gl.zeros((EDGE, EDGE), gl.float32, STRIP_LAYOUT).to(descriptor.dtype)
    for i in range(gl.program_id(0), gl.cdiv(size, EDGE) * strips, gl.num_programs(0)):
        tma.store_wait(0)
        _store_strip(zeros, descriptor, staging, i, 0, start, size, i // strips * EDGE, i % strips * EDGE, C)


@gluon.jit
def clear_tail(t, s, ragged_size, outputs, C: gl.constexpr):
    """Zeros for the rows of no group."""
    dst, saved, staging = outputs
    tail, _ = span(t, s, ragged_size, s.groups + gl.program_id(0) * 0, C)
    if C.clears_tail:
        _clear(dst, staging, tail, ragged_size - tail, s.columns, C)
    if saved is not None:
        _clear(saved, staging, tail, ragged_size - tail, s.columns * C.strips, C)
