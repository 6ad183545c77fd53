"""Where rows lie, as backends/rows.py describes them."""

import triton
import triton.language as tl


@triton.jit
def row_offsets(rows, middle, inner, strides):
    """The elements from an operand's start to that of each of `rows`."""
    above = rows // inner
    slow, between, fast = (above // middle).to(tl.int64), (above % middle).to(tl.int64), (rows % inner).to(tl.int64)
    return slow * strides[0] + between * strides[1] + fast * strides[2]
