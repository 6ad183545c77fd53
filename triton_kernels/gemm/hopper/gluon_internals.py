"""Every private Gluon call of the device code."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def as_matrices(buffers, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Swizzled buffers regrouped. A matrix over 128 bytes wide lies as buffers of that width, side by side."""
    BITS: gl.constexpr = buffers.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(COLUMNS * BITS // 8, 128), BITS, rank=2)
    return buffers._reinterpret(buffers.dtype, [COUNT, ROWS, COLUMNS], LAYOUT)


@gluon.jit
def as_words(buffers, COUNT: gl.constexpr, ROWS: gl.constexpr, WORDS: gl.constexpr):
    return buffers._reinterpret(gl.int32, [COUNT, ROWS, WORDS], gl.NVMMASharedLayout(4 * WORDS, 32, rank=2))
