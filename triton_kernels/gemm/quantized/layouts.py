"""Which thread holds what. The weights' columns run down every block, as they take the product's left side."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..ordered import depth_at


@gluon.constexpr_function
def _powers(first, end):
    return [first << i for i in range((end // first).bit_length() - 1)]


@gluon.constexpr_function
def by_thread(columns, count, rounds, warps):
    """[columns, rounds * 4 * count]: in a round, each of the four threads of a column holds `count` neighbours."""
    registers = [[0, i] for i in (*_powers(1, count), *_powers(4 * count, 4 * count * rounds))]
    registers += [[i, 0] for i in (8, *_powers(16 * warps, columns))]
    lanes = [[0, count], [0, 2 * count], [1, 0], [2, 0], [4, 0]]
    by_warp = [[i, 0] for i in _powers(16, 16 * warps)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [columns, rounds * 4 * count])


@gluon.constexpr_function
def along_rows(width, piece, warps):
    """Neighbouring threads hold neighbouring pieces of a row."""
    threads = min(max(width // piece, 1), 32)
    return gl.BlockedLayout([1, min(piece, width)], [32 // threads, threads], [warps, 1], [1, 0])


@gluon.constexpr_function
def sums_layout(rows, warps, by_warpgroup, operand_bits):
    if by_warpgroup:  # Triton has no s8 instruction for 256 rows.
        return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, min(rows, 128), 256 // operand_bits])
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.jit
def down(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def across(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def weight_columns(s, column, LAYOUT: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    """Those of a tile, as [C.width, 1]. Past the edge the last one repeats.

    A thread holds columns i and i + 8 of the tile, so with a gate those are the two halves of one result.
    """
    lanes = down(C.width, LAYOUT)
    if W.is_transposed:  # A thread holds four neighbours.
        own = (lanes >> 4 & 3) * 32 + (lanes & 7) * 4 + (lanes >> 6) * 2 + (lanes >> 3 & 1)
    else:
        own = (lanes >> 4) * 8 + (lanes & 7) if C.gated else lanes
    # A tile starts at a multiple of its width, and the order only moves an index's bits about.
    own = gl.minimum(depth_at(column, 16) + depth_at(own, 16) if W.orders_dst else column + own, s.columns - 1)
    if C.gated:
        half = lanes >> 3 & 1
        own = 2 * own + half if C.gate.interleaved else own + half * s.columns
    return own


@gluon.jit
def _apart(block, LAYOUT: gl.constexpr):
    COLUMNS: gl.constexpr = block.shape[0]
    COUNT: gl.constexpr = block.shape[1] // 4
    if COUNT == 1:
        found = (gl.convert_layout(block, LAYOUT, assert_trivial=True),)
    else:
        low, high = block.reshape((COLUMNS, 4, 2, COUNT // 2)).permute((0, 1, 3, 2)).split()
        found = _apart(low.reshape((COLUMNS, 2 * COUNT)), LAYOUT) + _apart(high.reshape((COLUMNS, 2 * COUNT)), LAYOUT)
    return found


@gluon.jit
def _by_round(block, ROUNDS: gl.constexpr, LAYOUT: gl.constexpr):
    if ROUNDS == 1:
        found = _apart(block, LAYOUT)
    else:
        low, high = block.reshape((block.shape[0], 2, block.shape[1] // 2)).permute((0, 2, 1)).split()
        found = _by_round(low, ROUNDS // 2, LAYOUT) + _by_round(high, ROUNDS // 2, LAYOUT)
    return found


@gluon.jit
def own_words(buffer, ROUNDS: gl.constexpr, C: gl.constexpr):
    """A step's words as blocks [columns, 4], each with one word of each thread's run, in the order of K."""
    block = buffer.load(by_thread(C.width, buffer.shape[1] // (4 * ROUNDS), ROUNDS, C.warps))
    return _by_round(block, ROUNDS, by_thread(C.width, 1, 1, C.warps))
