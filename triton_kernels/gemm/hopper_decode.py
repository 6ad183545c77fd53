"""How Hopper's loader turns a stage's codes into the weights that the teams multiply by.

A thread takes pieces of 16 bytes, each of which lies within one block of scales. `entries` are the pieces' scales
and zero points, with 0 for a table that decoding does not use.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from .decode import decode
from .gluon_internals import as_matrices
from .hopper_ring import DECODED_STAGES, EDGE, wait_until_full
from .schedule import strip

PIECES = gl.constexpr(gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0]))


@gluon.jit
def _look_up(table, strides, group, columns, depths, BLOCK: gl.constexpr):
    """A table has under 2^31 entries."""
    offsets = columns // BLOCK.outer * strides[1] + depths // BLOCK.inner * strides[2]
    return gl.load(table + group.to(gl.int64) * strides[0] + offsets)


@gluon.jit
def load_entries(t, s, group, column, k, C: gl.constexpr):
    """Past the weights' edges any entry will do: those columns are not stored, and those depths meet zeros."""
    ACROSS: gl.constexpr = 2 if C.weights.paired else 4
    pieces = gl.arange(0, C.width * ACROSS, gl.SliceLayout(1, PIECES))[:, None]
    first, bound = strip(s, column, pieces // (ACROSS * EDGE), EDGE, C)
    columns = gl.minimum(first + pieces // ACROSS % EDGE, bound - 1)
    depths = gl.minimum(k + pieces % ACROSS * (C.depth // ACROSS), s.whole - 1)
    scales, zero_points = 0, 0
    if C.weights.scaled == "decode":
        scales = _look_up(t.weights[1], s.weights[1], group, columns, depths, C.weights.scale_block)
    if t.weights[2] is not None:
        zero_points = _look_up(t.weights[2], s.weights[2], group, columns, depths, C.weights.zero_block)
    return scales, zero_points


@gluon.jit
def decode_stage(t, ring, step, entries, C: gl.constexpr):
    """The teams must have released the step that last used this one's decoded buffer."""
    ACROSS: gl.constexpr = 2 if C.weights.paired else 4
    wait_until_full(ring, step, C)
    stored = as_matrices(ring.weights, C.stages, C.width, 16 * ACROSS).index(step % C.stages)
    codes = stored.load(gl.BlockedLayout([1, 16], [32 // ACROSS, ACROSS], [4, 1], [1, 0]))
    pieces = gl.convert_layout(codes.reshape((C.width * ACROSS, 16)), PIECES, assert_trivial=True)
    scales = entries[0] if C.weights.scaled == "decode" else None
    values = decode(pieces, scales, None if t.weights[2] is None else entries[1], C.weights, C.operand)
    ring.decoded.index(step % DECODED_STAGES).store(values.reshape((C.width, C.depth)))
    fence_async_shared()
    mbarrier.arrive(ring.ready.index(step % DECODED_STAGES))
