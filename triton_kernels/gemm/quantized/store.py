"""From sums [columns, rows] to dst. They are finished where they lie, and transposed once they are narrow."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...common.gate import gated
from ..finish import finish, rescale
from ..low_rank import STEP, load_factor, load_thin
from ..ordered import depth_at, padded, pointers_into
from ..schedule import Masked
from ..store import store_block
from .layouts import across, along_rows, down, sums_layout, weight_columns
from .tables import look_up, values_of


@gluon.jit
def _rows(place, indices):
    return Masked(place.start + place.row + indices, place.row + indices < place.size)


@gluon.jit
def _columns(s, place, LAYOUT: gl.constexpr, W: gl.constexpr, C: gl.constexpr):
    columns = weight_columns(s, place.column, LAYOUT, W, C)
    return Masked(columns, gl.full(columns.shape, True, gl.int1, LAYOUT))


@gluon.jit
def _add_low_rank(values, t, s, place, W: gl.constexpr, C: gl.constexpr):
    SUMS: gl.constexpr = sums_layout(values.shape[1], C.warps, False, 16)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 2)
    sums = gl.convert_layout(values, SUMS, assert_trivial=True)
    for first in range(0, C.rank, STEP):
        factor = load_factor(t, s, place.group, first + across(STEP, LEFT), _columns(s, place, LEFT, W, C), C)
        thin = load_thin(t, _rows(place, across(values.shape[1], RIGHT)), first + down(STEP, RIGHT), C)
        sums = mma_v2(factor, thin, sums)
    return gl.convert_layout(sums, values.type.layout, assert_trivial=True)


@gluon.jit
def _gate_halves(values):
    WIDTH: gl.constexpr = values.shape[0]
    ROWS: gl.constexpr = values.shape[1]
    return values.reshape((WIDTH // 16, 2, 8, ROWS)).permute((0, 2, 3, 1)).reshape((WIDTH // 2, ROWS, 2)).split()


@gluon.jit
def _transposed(values, place, C: gl.constexpr):
    """With its rows, and its columns counted from 0."""
    LAYOUT: gl.constexpr = along_rows(values.shape[0], 128 // values.dtype.primitive_bitwidth, C.warps)
    rows = _rows(place, down(values.shape[1], LAYOUT))
    return gl.convert_layout(values.permute((1, 0)), LAYOUT), rows, across(values.shape[0], LAYOUT)


@gluon.jit
def _store(pointer, strides, values, place, first, bound, C: gl.constexpr):
    values, rows, lanes = _transposed(values, place, C)
    store_block(pointer, strides, 0, rows, Masked(first + lanes, first + lanes < bound), values)


@gluon.jit
def _store_ordered(t, s, ragged_size, values, place, C: gl.constexpr):
    """As the next product's src."""
    LAYOUT: gl.constexpr = values.type.layout
    values = gl.where(depth_at(place.column + down(C.columns, LAYOUT), 16) < s.columns, values, 0.0)
    values, rows, lanes = _transposed(values.to(t.dst.dtype.element_ty), place, C)
    gl.store(
        pointers_into(t.dst, ragged_size, rows.indices, place.column + lanes),
        values,
        rows.mask & (place.column < padded(s.columns)),
    )


@gluon.jit
def _save(t, s, values, place, C: gl.constexpr):
    values = values.to(t.saved.dtype.element_ty)
    if not C.gated:
        _store(t.saved, s.saved, values, place, place.column, s.columns, C)
    elif C.gate.interleaved:
        gate, up = _gate_halves(values)
        neighbours = gl.join(gate, up).permute((0, 2, 1)).reshape(values.shape)
        _store(t.saved, s.saved, neighbours, place, 2 * place.column, 2 * s.columns, C)
    else:
        gate, up = _gate_halves(values)
        _store(t.saved, s.saved, gate, place, place.column, s.columns, C)
        _store(t.saved, s.saved, up, place, s.columns + place.column, 2 * s.columns, C)


@gluon.jit
def store_tile(sums, t, s, ragged_size, place, W: gl.constexpr, C: gl.constexpr):
    R: gl.constexpr = W.reader
    TYPE: gl.constexpr = t.dst.dtype.element_ty
    SUMS: gl.constexpr = sums.type.layout
    rows, columns = _rows(place, across(sums.shape[1], SUMS)), _columns(s, place, SUMS, W, C)
    if R.final_gain != 1.0:
        sums *= R.final_gain
    if R.final_scales != "":
        bits = look_up(
            t.weights.second_scales, s.weights.further[0], place.group, columns.indices, 0 * columns.indices,
            C.weights.second_block, 1,
        )  # fmt: skip
        sums *= values_of(bits, R.final_scales)
    values = rescale(sums, t, s, place.group, rows, columns, C)
    if t.thin is not None:
        values = _add_low_rank(values, t, s, place, W, C)
    if t.saved is not None:
        _save(t, s, values, place, C)
    if C.gated:
        gate, up = _gate_halves(values)
        result = gated(gate, up, C.gate).to(TYPE)
    else:
        result = finish(values, t, s, place.group, rows, columns, TYPE, C)
    if W.is_transposed:
        result = result.reshape((2, 4, 2, 8, result.shape[1])).permute((1, 3, 0, 2, 4)).reshape(result.shape)
    if W.orders_dst:
        _store_ordered(t, s, ragged_size, result, place, C)
    else:
        _store(t.dst, s.dst, result, place, place.column, s.columns, C)


@gluon.jit
def clear_tile(t, s, place, C: gl.constexpr):
    """For rows of no group."""
    LAYOUT: gl.constexpr = along_rows(C.columns, 8, C.warps)
    rows, lanes = _rows(place, down(C.rows, LAYOUT)), place.column + across(C.columns, LAYOUT)
    if C.clears_tail:
        store_block(t.dst, s.dst, 0, rows, Masked(lanes, lanes < s.columns), 0.0)
    if t.saved is not None:
        for i in gl.static_range(C.strips):
            store_block(t.saved, s.saved, 0, rows, Masked(i * s.columns + lanes, lanes < s.columns), 0.0)
