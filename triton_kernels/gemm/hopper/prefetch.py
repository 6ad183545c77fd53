"""What a tile will read, asked for early. Memory is slow to answer under load."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..load import entry_pointers
from ..low_rank import factor_pointers
from ..schedule import strip
from .ring import EDGE, lanes


@gluon.jit
def _prefetch(pointers):
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def prefetch_epilogue(t, s, place, C: gl.constexpr):
    """Its vectors, while the tile is multiplied."""
    group, start, size, row, column = place
    rows = (start + gl.minimum(row + lanes(C.rows), size - 1)).to(gl.int64)
    first, bound = strip(s, column, lanes(C.width) // EDGE, EDGE, C)
    columns = gl.minimum(first + lanes(C.width) % EDGE, bound - 1).to(gl.int64)
    if t.bias is not None:
        _prefetch(t.bias + group.to(gl.int64) * s.bias.outer + columns * s.bias.inner)
    if C.weights.scaled == "finish":
        _prefetch(entry_pointers(t.weights.scales, s.weights.scales, group, columns, C.weights.scale_block))
    if C.src.scaled == "finish" and not C.gather:
        _prefetch(entry_pointers(t.src.scales, s.src.scales, 0, rows, C.src.scale_block))
    if t.thin is not None:
        _prefetch(t.thin + rows * C.rank)
        # A line for each column if the rank is fastest. If the columns are, this reaches each rank's part of a strip.
        _prefetch(factor_pointers(t, s, group, lanes(C.width) % C.rank, columns))
    for i in gl.static_range(len(t.operands)):
        pointer = t.operands[i] if s.operands[3 * i] is None else t.operands[i] + group.to(gl.int64) * s.operands[3 * i]
        if s.operands[3 * i + 1] is not None:
            _prefetch(pointer + rows * s.operands[3 * i + 1])
        elif s.operands[3 * i + 2] is not None:
            _prefetch(pointer + columns * s.operands[3 * i + 2])


@gluon.jit
def prefetch_weights(t, s, place, k, C: gl.constexpr):
    """At every other step, two steps of each column. Memory gives runs of 256 bytes faster than a step's 128."""
    if k // C.depth % 2 == 0:
        group, _, _, _, column = place
        lines = lanes(2 * C.width)
        first, bound = strip(s, column, lines // (2 * EDGE), EDGE, C)
        columns = gl.minimum(first + lines // 2 % EDGE, bound - 1).to(gl.int64)
        depths = gl.minimum(k + lines % 2 * C.depth, s.dense_size - 1)
        pointers = t.weights.data + group.to(gl.int64) * s.weights.data.group + columns * s.weights.data.outer + depths
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], gl.int32, False, 1)
