"""Every private Gluon call of the device code, and the names that differ between its releases."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma


def _renamed(owner, new, old):
    """From Triton 3.9 the old name still exists, and raises when it is called."""
    return getattr(owner, new if hasattr(owner, new) else old)


tma_load = _renamed(tma, "async_load", "async_copy_global_to_shared")
tma_store = _renamed(tma, "async_store", "async_copy_shared_to_global")
copy_to_shared = _renamed(async_copy, "async_load", "async_copy_global_to_shared")
_reinterpret = _renamed(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")


@gluon.jit
def as_matrices(buffers, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Swizzled buffers regrouped. A matrix over 128 bytes wide lies as buffers of that width, side by side."""
    BITS: gl.constexpr = buffers.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(COLUMNS * BITS // 8, 128), BITS, rank=2)
    return _reinterpret(buffers, buffers.dtype, [COUNT, ROWS, COLUMNS], LAYOUT)


@gluon.jit
def as_plain_words(buffers, ROWS: gl.constexpr, WORDS: gl.constexpr):
    return _reinterpret(buffers, gl.int32, [ROWS, WORDS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
