"""A block for each row and a few columns, with plain multiply-adds: the most loads in flight when rows are very few.

In moe a row is a slot, and `t.offsets` holds the expert ids, so nothing is sorted.
"""

import triton
import triton.language as tl

from ..common.convert import widen
from ..common.signals import BAD_EXPERT_ID, report_first, wait_for_previous_kernel
from .finish import rescale
from .load import load_tile
from .low_rank import add_low_rank
from .schedule import Masked, check_offsets, span, strip
from .store import clear_tile, store_tile


@triton.jit
def _by_piece(x, w, PIECE: tl.constexpr):
    """The rows of w take those of x in turn. A piece is what one thread loads at once, so no other adds to its sum."""
    products = x[None, :, :] * widen(w).reshape((w.shape[0] // x.shape[0], x.shape[0], w.shape[1]))
    return tl.sum(products.reshape((w.shape[0], w.shape[1] // PIECE, PIECE)), 2)


@triton.jit
def _dot(t, s, group, rows, row_mask, strips, C: tl.constexpr):
    """The sums for one or two strips. Each is columns and their mask: a tuple that grew by += has lost its names."""
    PIECE: tl.constexpr = 32 if C.weights.paired else 128 // t.weights.data.dtype.element_ty.primitive_bitwidth
    first = tl.zeros((strips[0][0].shape[0], C.depth // PIECE), tl.float32)
    second = first
    for k in range(0, s.dense_size, C.depth):
        tiles = ()
        # The weights are asked for first. After src, they would wait for the barrier that shares src among threads.
        for i in tl.static_range(len(strips)):
            columns, in_width = strips[i]
            region = (group, columns, in_width, k, s.dense_size)
            tiles += (load_tile(t.weights, s.weights, region, C.depth, C.even_k, C.weights, C),)
        x = widen(load_tile(t.src, s.src, (0, rows, row_mask, k, s.dense_size), C.depth, C.even_k, C.src, C))
        first += _by_piece(x, tiles[0], PIECE)
        if C.gated:
            second += _by_piece(x, tiles[1], PIECE)
    return (tl.sum(first, 1)[None, :], tl.sum(second, 1)[None, :]) if C.gated else (tl.sum(first, 1)[None, :],)


@triton.jit
def _one_row(t, s, group, row, src_row, column, C: tl.constexpr):
    one = tl.zeros((1,), tl.int32)
    rows = Masked(row + one[:, None], one[:, None] == 0)
    if (group >= 0) & (group < s.groups):
        strips = ()
        for i in tl.static_range(C.strips):
            first, bound = strip(s, column, i, C.columns, C)
            strips += ((first + tl.arange(0, C.columns), first + tl.arange(0, C.columns) < bound),)
        store_tile(_dot(t, s, group, src_row + one, one == 0, strips, C), t, s, group, rows, column, C)
    else:
        clear_tile(t, s, rows, column, C)


@triton.jit
def _place(s, C: tl.constexpr):
    return tl.program_id(0) // s.column_tiles, tl.program_id(0) % s.column_tiles * C.columns


@triton.jit(do_not_specialize=["ragged_size"])
def by_offsets(t, s, ragged_size, C: tl.constexpr):
    wait_for_previous_kernel(C.dependent_launch)
    groups = tl.arange(0, C.group_lanes)
    check_offsets(t, s, ragged_size, groups, C)
    row, column = _place(s, C)
    _, ends = span(t, s, ragged_size, groups, C)
    _one_row(t, s, tl.sum((ends <= row).to(tl.int32), 0), row, row, column, C)


@triton.jit
def by_slot(t, s, id_strides, TOP_K: tl.constexpr, SLOTS_OF_A_ROW: tl.constexpr, C: tl.constexpr):
    """moe's first product, or an adapter's thin one. A row of src is a token's, or a slot's own."""
    wait_for_previous_kernel(C.dependent_launch)
    slot, column = _place(s, C)
    expert = tl.load(t.offsets + slot // TOP_K * id_strides[0] + slot % TOP_K * id_strides[1])
    _one_row(t, s, expert, slot, slot // SLOTS_OF_A_ROW, column, C)


@triton.jit
def by_token(t, s, id_strides, weight_strides, TOP_K: tl.constexpr, C: tl.constexpr):
    """moe's second product and the sum over a token's experts, of which the block takes C.rows side by side."""
    token, column = _place(s, C)
    lanes = tl.arange(0, C.rows * C.columns)
    choices, columns = lanes % C.rows, column + lanes // C.rows
    # The ids are older than the first product, so there is no need to wait for it yet.
    experts = tl.load(t.offsets + token * id_strides[0] + choices * id_strides[1], choices < TOP_K, -1)
    slots, live = token * TOP_K + choices, (experts >= 0) & (experts < s.groups) & (columns < s.columns)
    weights = widen(tl.load(t.routing_weights + token * weight_strides[0] + choices * weight_strides[1], live, 0.0))
    wait_for_previous_kernel(C.dependent_launch)
    rows = tl.arange(0, C.rows)
    sums = _dot(t, s, experts, token * TOP_K + rows, rows < TOP_K, ((columns, live),), C)[0].reshape(lanes.shape)
    outputs = rescale(sums, t, s, experts, Masked(slots, live), Masked(columns, live), C)
    if t.thin is not None:
        thin_rows, own_columns = Masked(slots[None, :], live[None, :]), Masked(columns[None, :], live[None, :])
        outputs = add_low_rank(outputs[None, :], t, s, experts[None, :], thin_rows, own_columns, C).reshape(lanes.shape)
    total = tl.sum(tl.where(live, outputs * weights, 0.0).reshape((C.columns, C.rows)), 1)
    stored = column + tl.arange(0, C.columns)
    tl.store(t.dst + token * s.dst.outer + stored, total, stored < s.columns)
    if column == 0:
        bad = ((experts < -1) | (experts > s.groups)) & (columns == 0)
        report_first(s.mailbox, BAD_EXPERT_ID, bad, slots, experts)
