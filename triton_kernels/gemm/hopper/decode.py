"""Quantized weights on Hopper. Only the left operand of a product can come from registers, so the roles are swapped:
each consumer decodes two strips of the weights there, and multiplies them by all of the tile's rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..decode import byte_apart, decode, prepare
from ..schedule import strip
from .gluon_internals import as_matrices, as_words
from .ring import EDGE, STRIP_LAYOUT, release, wait_until_full

RUN = gl.constexpr(32)  # Codes that share a scale and a zero point.
# The four threads that share a column each load one of its entries. Loading all four each would choke L1.
ENTRIES = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)
# [columns, words, bytes of a word] of a strip of 4-bit codes, as the instruction wants them.
BYTES_OF_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1, 0], [8, 0, 0], [0, 2, 0], [0, 4, 0]],
        [[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]],
        [[16, 0, 0], [32, 0, 0]],
        [],
        [64, 8, 4],
    )
)


@gluon.constexpr_function
def _operand_layout(paired, in_runs):
    """Where the instruction wants a strip's bytes: as [columns, bytes], or as [columns, runs, bytes of a run]."""
    pair = 1 if paired else 2  # The bytes of two codes.
    run = 16 * pair
    registers = [[0, 1]] * (not paired) + [[8, 0], [0, 4 * pair], [0, 8 * pair], [0, run]]
    bases = registers, [[0, pair], [0, 2 * pair], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], []
    if in_runs:
        bases = ([[column, byte // run, byte % run] for column, byte in some] for some in bases)
    return gl.DistributedLinearLayout(*bases, [64, 2, run] if in_runs else [64, 2 * run])


@gluon.constexpr_function
def _unsigned(dtype):
    return gl.dtype(f"uint{dtype.primitive_bitwidth}")


@gluon.jit
def _look_up(table, strides, group, columns, depths, BLOCK: gl.constexpr):
    """As whole words, since narrower values are repacked as they arrive, and so waited for. Offsets fit in 31 bits."""
    offsets = columns // BLOCK.outer * strides.outer + depths // BLOCK.inner * strides.inner
    bits = table.to(gl.pointer_type(_unsigned(table.dtype.element_ty)))
    return gl.load(bits + group.to(gl.int64) * strides.group + offsets).to(gl.uint32)


@gluon.jit
def _entries(t, s, place, k, STRIP: gl.constexpr, C: gl.constexpr):
    """A strip's scales and zero points for two steps, or 0 for a table that decoding does not use.

    Past the weights' edges any entry will do: those columns are not stored, and those depths meet zeros.
    """
    first, bound = strip(s, place.column, STRIP, EDGE, C)
    columns = gl.minimum(first + gl.arange(0, EDGE, gl.SliceLayout(1, ENTRIES))[:, None], bound - 1)
    depths = gl.minimum(k + RUN * gl.arange(0, 4, gl.SliceLayout(0, ENTRIES))[None, :], s.dense_size - 1)
    scales, zero_points = 0, 0
    if C.weights.scaled == "decode":
        scales = _look_up(t.weights.scales, s.weights.scales, place.group, columns, depths, C.weights.scale_block)
    if t.weights.zero_points is not None:
        zero_points = _look_up(
            t.weights.zero_points, s.weights.zero_points, place.group, columns, depths, C.weights.zero_block
        )
    return scales, zero_points


@gluon.jit
def _as_stored(bits, table):
    return bits.to(_unsigned(table.dtype.element_ty)).to(table.dtype.element_ty, bitcast=True)


@gluon.jit
def _of_step(t, looked_up, done, C: gl.constexpr):
    """One step's entries, shuffled among the threads that share a column."""
    LAYOUT: gl.constexpr = gl.SliceLayout(2, _operand_layout(C.weights.paired, True))
    runs = gl.full((EDGE, 2), done % 2 * 2, gl.int32, LAYOUT) + gl.arange(0, 2, gl.SliceLayout(0, LAYOUT))[None, :]
    prepared = prepare(
        _as_stored(looked_up[0], t.weights.scales) if C.weights.scaled == "decode" else None,
        None if t.weights.zero_points is None else _as_stored(looked_up[1], t.weights.zero_points),
        C.weights,
    )
    entries = ()
    for i in gl.static_range(len(prepared)):
        entries += (gl.gather(prepared[i], runs, 1),)
    return entries


@gluon.jit
def _fetch(t, ring, index, looked_up, done, C: gl.constexpr):
    """A strip's codes and entries. The threads that share a column all read its 4-bit codes, 16 bytes at once."""
    COUNT: gl.constexpr = C.width // EDGE * C.stages
    if C.weights.paired:
        codes = as_words(ring.weights, COUNT, EDGE, C.depth // 8).index(index).load(gl.SliceLayout(2, BYTES_OF_WORDS))
    else:
        codes = as_matrices(ring.weights, COUNT, EDGE, C.depth).index(index).load(_operand_layout(False, False))
    return codes, _of_step(t, looked_up, done, C)


@gluon.jit
def _decoded(fetched, SUMS: gl.constexpr, C: gl.constexpr):
    codes, entries = fetched
    if C.weights.paired:
        own = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(0, BYTES_OF_WORDS)))[None, :][None, :, :]
        codes = byte_apart(codes[:, :, None], own, C.weights).reshape((EDGE, C.depth // 2))
        codes = gl.convert_layout(codes, _operand_layout(True, False), assert_trivial=True)
    values = decode(codes, entries, C.weights, C.operand)
    return gl.convert_layout(values, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def multiply_decoded(t, s, ring, place, step, steps, ROWS: gl.constexpr, CONSUMER: gl.constexpr, C: gl.constexpr):
    """The sums of the consumer's two strips over the tile's first ROWS rows, each as [columns, rows]."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    first = gl.zeros((EDGE, ROWS), gl.float32, SUMS)
    second = first
    entries = (_entries(t, s, place, 0, 2 * CONSUMER, C), _entries(t, s, place, 0, 2 * CONSUMER + 1, C))
    for done in range(steps):  # While one consumer decodes, the other multiplies. Decoding a step ahead is slower.
        wait_until_full(ring, step + done, C)
        stage = (step + done) % C.stages
        index = stage * (C.width // EDGE) + 2 * CONSUMER
        fetched = (_fetch(t, ring, index, entries[0], done, C), _fetch(t, ring, index + 1, entries[1], done, C))
        left, right = _decoded(fetched[0], SUMS, C), _decoded(fetched[1], SUMS, C)
        x = as_matrices(ring.src, C.rows // ROWS * C.stages, ROWS, C.depth).index(C.rows // ROWS * stage)
        started = warpgroup_mma(left, x.permute((1, 0)), first, is_async=True)
        also_started = warpgroup_mma(right, x.permute((1, 0)), second, is_async=True)
        if done % 2 == 1:
            k = (done + 1) * C.depth
            entries = (_entries(t, s, place, k, 2 * CONSUMER, C), _entries(t, s, place, k, 2 * CONSUMER + 1, C))
        first, second, _, _ = warpgroup_mma_wait(0, deps=(started, also_started, left, right))
        release(ring, step + done, C)
    return first, second


@gluon.jit
def block_of(sums, BLOCK: gl.constexpr):
    """64 rows of one strip's sums, the way round that the epilogue takes them."""
    if sums.shape[1] > EDGE:
        sums = sums.reshape((EDGE, 2, EDGE)).permute((0, 2, 1)).split()[BLOCK]
    return gl.convert_layout(sums.permute((1, 0)), STRIP_LAYOUT)
