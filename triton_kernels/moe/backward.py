"""What moe's backward pass does between its products, with a block for each row."""

import triton
import triton.language as tl

from ..common.convert import widen
from ..common.gate import gated, gated_gradients, ungated, ungated_gradient
from ..common.signals import wait_for_previous_kernel


@triton.jit
def _through_gate(d_pre, pre, grad, first, width, WIDTH: tl.constexpr, GATE: tl.constexpr):
    """Store the gradient behind WIDTH columns of a row's activation, and return the activation."""
    columns = first + tl.arange(0, WIDTH)
    mask = columns < width
    if not GATE.gated:
        x = widen(tl.load(pre + columns, mask, 0.0))
        tl.store(d_pre + columns, ungated_gradient(grad, x, GATE), mask)
        active = ungated(x, GATE)
    elif GATE.interleaved:
        both = 2 * first + tl.arange(0, 2 * WIDTH)
        gate, up = widen(tl.load(pre + both, both < 2 * width, 0.0)).reshape((WIDTH, 2)).split()
        d_gate, d_up = gated_gradients(grad, gate, up, GATE)
        tl.store(d_pre + both, tl.join(d_gate, d_up).reshape((2 * WIDTH,)), both < 2 * width)
        active = gated(gate, up, GATE)
    else:
        gate, up = widen(tl.load(pre + columns, mask, 0.0)), widen(tl.load(pre + width + columns, mask, 0.0))
        d_gate, d_up = gated_gradients(grad, gate, up, GATE)
        tl.store(d_pre + columns, d_gate, mask)
        tl.store(d_pre + width + columns, d_up, mask)
        active = gated(gate, up, GATE)
    return widen(tl.where(mask, active, 0.0).to(pre.dtype.element_ty))


@triton.jit
def _dot_with_bias(d_output, bias, strides, ends, row, groups, width, WIDTH: tl.constexpr):
    lanes = tl.arange(0, WIDTH)
    expert = 0
    for first in range(0, groups - 1, WIDTH):
        expert += tl.sum((tl.load(ends + first + lanes, first + lanes < groups - 1, row + 1) <= row).to(tl.int32), 0)
    sums = tl.zeros((WIDTH,), tl.float32)
    for first in range(0, width, WIDTH):
        columns = first + lanes
        values = tl.load(
            bias + expert.to(tl.int64) * strides[0] + columns.to(tl.int64) * strides[1], columns < width, 0.0
        )
        sums += widen(values) * widen(tl.load(d_output + columns, columns < width, 0.0))
    return sums


@triton.jit(do_not_specialize=["count"])
def between_products(
    d_pre, weighted, d_weights, row_weights, d_active, pre, routing_weights, routing, d_outputs, bias,
    weight_strides, d_weight_strides, bias_strides, count, groups, intermediate, hidden,
    TOP_K: tl.constexpr, GATE: tl.constexpr, WIDTH: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """From `d_active`, the unweighted output gradient times the down weights, to the gradients of the pre-activation
    and of the routing weights. `weighted`, which may be `d_active` or None, gets the activation times that weight.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row, ends = tl.program_id(0), routing + count + count
    slot = tl.minimum(tl.maximum(tl.load(routing + row), 0), count - 1).to(tl.int64)
    token, choice = slot // TOP_K, slot % TOP_K
    sums = tl.zeros((WIDTH,), tl.float32)
    if row < tl.load(ends + groups - 1):
        routing_weight = widen(tl.load(routing_weights + token * weight_strides[0] + choice * weight_strides[1]))
        at = row.to(tl.int64) * intermediate
        wide_at = 2 * at if GATE.gated else at
        for first in range(0, intermediate, WIDTH):
            columns = first + tl.arange(0, WIDTH)
            grad = widen(tl.load(d_active + at + columns, columns < intermediate, 0.0))
            active = _through_gate(
                d_pre + wide_at, pre + wide_at, routing_weight * grad, first, intermediate, WIDTH, GATE
            )
            sums += grad * active
            if weighted is not None:
                tl.debug_barrier()  # Threads that hold copies of a gradient have all read it.
                tl.store(weighted + at + columns, routing_weight * active, columns < intermediate)
        if row_weights is not None:
            tl.store(row_weights + row, routing_weight)
        if bias is not None:
            sums += _dot_with_bias(
                d_outputs + row.to(tl.int64) * hidden, bias, bias_strides, ends, row, groups, hidden, WIDTH
            )
    if d_weights is not None:
        tl.store(d_weights + token * d_weight_strides[0] + choice * d_weight_strides[1], tl.sum(sums, 0))
