"""A copy of 16-bit src as the ordered rows of ordered.py."""

import triton
import triton.language as tl

from ..common.signals import wait_for_previous_kernel
from .ordered import COUNTERS, ROUND, clear_counters, padded, pointers_into
from .schedule import source_rows


@triton.jit(do_not_specialize=["ragged_size"])
def order_rows(t, ordered, s, ragged_size, C: tl.constexpr):
    """It gathers moe's tokens too."""
    wait_for_previous_kernel(C.dependent_launch)
    pieces = (s.dense_size + C.depth - 1) // C.depth
    rows = tl.program_id(0) // pieces * C.rows + tl.arange(0, C.rows)[:, None]
    depths = tl.program_id(0) % pieces * C.depth + tl.arange(0, C.depth)[None, :]
    live = rows < ragged_size
    starts = t.src.data + source_rows(t, rows, live, C).to(tl.int64) * s.src.data.outer
    x = tl.load(starts + depths.to(tl.int64) * s.src.data.inner, live & (depths < s.dense_size), 0.0)
    # This is `depth_at`, as a move between registers.
    x = x.reshape((C.rows, C.depth // ROUND, 4, 4, 2, 4)).permute((0, 1, 3, 5, 2, 4)).reshape((C.rows, C.depth))
    tl.store(pointers_into(ordered, ragged_size, rows, depths), x, live & (depths < padded(s.dense_size)))
    clear_counters(ordered, ragged_size, s.dense_size, tl.arange(0, COUNTERS))
