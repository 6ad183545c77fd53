"""An adapter's term in the epilogue, by the older instruction, which takes both factors from registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..low_rank import STEP, load_factor, load_thin
from ..schedule import Masked
from .ring import EDGE, STRIP_LAYOUT

SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))  # The same registers as STRIP_LAYOUT.
LEFT = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 2))
RIGHT = gl.constexpr(gl.DotOperandLayout(1, SUMS.value, 2))


@gluon.jit
def _down(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def _across(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def add_low_rank(values, t, s, group, first_row, row_end, first_column, column_end, C: gl.constexpr):
    """To a rescaled strip."""
    rows, columns = first_row + _down(EDGE, LEFT), first_column + _across(EDGE, RIGHT)
    sums = gl.convert_layout(values, SUMS, assert_trivial=True)
    for first in range(0, C.rank, STEP):
        thin = load_thin(t, Masked(rows, rows < row_end), first + _across(STEP, LEFT), C)
        factor = load_factor(t, s, group, first + _down(STEP, RIGHT), Masked(columns, columns < column_end), C)
        sums = mma_v2(thin, factor, sums)
    return gl.convert_layout(sums, STRIP_LAYOUT, assert_trivial=True)
