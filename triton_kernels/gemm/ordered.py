"""src in the order in which the quantized kernel's threads hold the weights. Gluon kernels can call all of this.

Only the left operand of a product can come from registers, so that kernel puts the weights there, and the rows on the
right, which may be as narrow as 8. A sum does not care in which order K goes by. So the weights stay as they are
stored, each thread reads a run of 32 neighbouring codes, and it is the much smaller src that is rearranged to match.

Ordered rows lie as [lines, rows, 128 bytes], with zeros from the end of K to the end of a round. After them comes room
for the last tile to read past their end, and that starts with the product's counters.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(32)  # Codes of a column that one thread decodes.
ROUND = tl.constexpr(128)  # The runs of the four threads that share a column.
LINE_BITS = tl.constexpr(1024)  # TMA asks L2 for each line by itself, and shorter ones would make L2 the limit.
COUNTERS = tl.constexpr(1024)


@triton.jit
def depth_at(position, BITS: tl.constexpr):
    """The index along K of a position in ordered rows of so many BITS."""
    if BITS == 16:  # A word of 4-bit codes gives codes i and i + 4 at once.
        thread, chunk, half, pair = position >> 1 & 3, position >> 5 & 3, position & 1, position >> 3 & 3
        depth = (position & -ROUND) + thread * RUN + chunk * 8 + half * 4 + pair
    else:  # By division, through which Triton sees that four neighbours stay together.
        depth = position // ROUND * ROUND + position // 4 % 4 * RUN + position // 16 % 8 * 4 + position % 4
    return depth


@triton.jit
def in_order(x):
    """`depth_at` for 16 bits, as a move between registers. x is [rows, a multiple of ROUND]."""
    return x.reshape((x.shape[0], x.shape[1] // ROUND, 4, 4, 2, 4)).permute((0, 1, 3, 5, 2, 4)).reshape(x.shape)


@triton.jit
def padded(depth):
    return (depth + ROUND - 1) // ROUND * ROUND


@triton.jit
def pointers_into(ordered, row_count, rows, positions):
    LINE: tl.constexpr = LINE_BITS // ordered.dtype.element_ty.primitive_bitwidth
    return ordered + ((positions // LINE).to(tl.int64) * row_count + rows) * LINE + positions % LINE


@triton.jit
def counters_after(ordered, row_count, depth):
    return (ordered + tl.cast(row_count, tl.int64) * padded(depth)).to(tl.pointer_type(tl.int32))


@triton.jit
def clear_counters(ordered, row_count, depth, lanes):
    """Whichever kernel writes ordered rows does this too. `lanes` counts to COUNTERS."""
    if tl.program_id(0) == 0:
        tl.store(counters_after(ordered, row_count, depth) + lanes, 0)
