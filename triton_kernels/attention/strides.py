"""Strides that change with a length or a batch size, and must not change the kernel.

Triton compiles a variant for each pattern of arguments that are 1 or multiples of 16. So the host multiplies such
strides by a STRETCH that makes all of them multiples of 16, and dividing it out tells the compiler what is left.
"""

import triton
import triton.language as tl


@triton.jit
def offset(index, stride, STRETCH: tl.constexpr):
    return index.to(tl.int64) * (stride // STRETCH)
