"""A copy of 16-bit src as the ordered rows of ordered.py."""

import triton
import triton.language as tl

from ..common.signals import wait_for_previous_kernel
from .ordered import COUNTERS, clear_counters, in_order, padded, pointers_into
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
    tl.store(pointers_into(ordered, ragged_size, rows, depths), in_order(x), live & (depths < padded(s.dense_size)))
    clear_counters(ordered, ragged_size, s.dense_size, tl.arange(0, COUNTERS))
