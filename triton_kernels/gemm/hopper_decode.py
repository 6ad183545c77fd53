"""Quantized weights on Hopper: each team decodes half of every step's, between its products.

A thread takes pieces of 16 bytes, each of which lies within one block of scales. `entries` are the pieces' scales
and zero points, with 0 for a table that decoding does not use.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from .decode import decode
from .gluon_internals import as_matrices
from .hopper_ring import DECODED_STAGES, EDGE, wait_until_empty, wait_until_full
from .schedule import strip

PIECES = gl.constexpr(gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0]))
HALF = gl.constexpr(128)  # Columns.


@gluon.jit
def _look_up(table, strides, group, columns, depths, BLOCK: gl.constexpr):
    """A table has under 2^31 entries."""
    offsets = columns // BLOCK.outer * strides[1] + depths // BLOCK.inner * strides[2]
    return gl.load(table + group.to(gl.int64) * strides[0] + offsets)


@gluon.jit
def _load_entries(t, s, place, k, TEAM: gl.constexpr, C: gl.constexpr):
    """Past the weights' edges any entry will do: those columns are not stored, and those depths meet zeros."""
    ACROSS: gl.constexpr = 2 if C.weights.paired else 4
    pieces = TEAM * HALF * ACROSS + gl.arange(0, HALF * ACROSS, gl.SliceLayout(1, PIECES))[:, None]
    first, bound = strip(s, place[4], pieces // (ACROSS * EDGE), EDGE, C)
    columns = gl.minimum(first + pieces // ACROSS % EDGE, bound - 1)
    depths = gl.minimum(k + pieces % ACROSS * (C.depth // ACROSS), s.whole - 1)
    scales, zero_points = 0, 0
    if C.weights.scaled == "decode":
        scales = _look_up(t.weights[1], s.weights[1], place[0], columns, depths, C.weights.scale_block)
    if t.weights[2] is not None:
        zero_points = _look_up(t.weights[2], s.weights[2], place[0], columns, depths, C.weights.zero_block)
    return scales, zero_points


@gluon.jit
def _decode_half(t, ring, step, entries, TEAM: gl.constexpr, C: gl.constexpr):
    ACROSS: gl.constexpr = 2 if C.weights.paired else 4
    stored = as_matrices(ring.weights, 2 * C.stages, HALF, 16 * ACROSS).index(step % C.stages * 2 + TEAM)
    codes = stored.load(gl.BlockedLayout([1, 16], [32 // ACROSS, ACROSS], [4, 1], [1, 0]))
    pieces = gl.convert_layout(codes.reshape((HALF * ACROSS, 16)), PIECES, assert_trivial=True)
    scales = entries[0] if C.weights.scaled == "decode" else None
    return decode(pieces, scales, None if t.weights[2] is None else entries[1], C.weights, C.operand)


@gluon.jit
def _hand_over(ring, step, values, TEAM: gl.constexpr, C: gl.constexpr):
    wait_until_empty(ring, step - DECODED_STAGES + C.stages, C)  # Both teams are done with the buffer.
    buffer = as_matrices(ring.decoded, 2 * DECODED_STAGES, HALF, C.depth).index(step % DECODED_STAGES * 2 + TEAM)
    buffer.store(values.reshape((HALF, C.depth)))
    fence_async_shared()
    mbarrier.arrive(ring.ready.index(step % DECODED_STAGES))


@gluon.jit
def look_ahead(t, s, ring, place, step, TEAM: gl.constexpr, C: gl.constexpr):
    """What `make_ready` takes for a tile's first step: its decoded values, and the entries of the second."""
    ahead = ()
    if ring.decoded is not None:
        entries, following = _load_entries(t, s, place, 0, TEAM, C), _load_entries(t, s, place, C.depth, TEAM, C)
        wait_until_full(ring, step, C)
        ahead = (_decode_half(t, ring, step, entries, TEAM, C), following)
    return ahead


@gluon.jit
def make_ready(t, s, ring, place, step, done, steps, ahead, TEAM: gl.constexpr, C: gl.constexpr):
    """Return once the tile's step `done` can be multiplied, with what to take for the next.

    The other team waits for this one's half, so that is decoded a step early and only stored now.
    """
    step += done
    if ring.decoded is None:
        wait_until_full(ring, step, C)
    else:
        _hand_over(ring, step, ahead[0], TEAM, C)
        following = _load_entries(t, s, place, (done + 2) * C.depth, TEAM, C)
        wait_until_full(ring, step + 1, C, done + 1 < steps)
        ahead = (_decode_half(t, ring, step + 1, ahead[1], TEAM, C), following)
        mbarrier.wait(ring.ready.index(step % DECODED_STAGES), step // DECODED_STAGES & 1)
    return ahead
