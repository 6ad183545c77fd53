"""Every private Gluon call of the device code."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def as_matrices(buffers, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Swizzled buffers whose rows are 128 bytes long, regrouped. A wider matrix lies as such buffers side by side."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, buffers.dtype.primitive_bitwidth, rank=2)
    return buffers._reinterpret(buffers.dtype, [COUNT, ROWS, COLUMNS], LAYOUT)
