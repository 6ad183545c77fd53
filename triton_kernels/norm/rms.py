"""rms_norm and its gradients. A tile is ROWS whole rows, each padded from WIDTH to BLOCK columns."""

import triton
import triton.language as tl

from ..common.norm import add_residual, inverse_rms, rms_normalize
from ..common.rows import row_offsets
from ..common.signals import wait_for_previous_kernel


@triton.jit(do_not_specialize=["count", "middle", "inner"])
def normalize_rows(
    dst, total, src, weight, residual, src_strides, residual_strides, count, middle, inner, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """`weight` may be None, and so may `total` together with `residual`."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    live, dense = (rows < count) & (columns < WIDTH), rows.to(tl.int64) * WIDTH + columns
    in_src = row_offsets(rows, middle, inner, src_strides) + columns
    in_residual = row_offsets(rows, middle, inner, residual_strides) + columns
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    x = tl.load(src + in_src, live, 0.0)
    # Loaded for each row, it lies in registers as x does, and need not pass through shared memory.
    gain = tl.load(weight + columns, live, 0.0) if weight is not None else None
    if residual is not None:
        x = add_residual(x, tl.load(residual + in_residual, live, 0.0), total.dtype.element_ty)
        tl.store(total + dense, x, live)
    tl.store(dst + dense, rms_normalize(x, gain, eps, WIDTH), live)


@triton.jit(do_not_specialize=["count", "middle", "inner"])
def differentiate_rows(
    grad_src, parts, grad, src, weight, grad_total, grad_strides, src_strides, total_strides, count, middle, inner, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """The blocks take tiles in turn. Each leaves its share of the weight's gradient in its row of `parts`.

    `parts`, `weight` and `grad_total` may be None.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    columns = tl.arange(0, BLOCK)[None, :]
    share = tl.zeros((ROWS, BLOCK), tl.float32)
    first = tl.program_id(0) * ROWS
    while first < count:
        rows = first + tl.arange(0, ROWS)[:, None]
        live = (rows < count) & (columns < WIDTH)
        x = tl.load(src + row_offsets(rows, middle, inner, src_strides) + columns, live, 0.0).to(tl.float32)
        dy = tl.load(grad + row_offsets(rows, middle, inner, grad_strides) + columns, live, 0.0).to(tl.float32)
        if weight is not None:
            gain = tl.load(weight + columns, live, 0.0)
        if grad_total is not None:
            passed = tl.load(grad_total + row_offsets(rows, middle, inner, total_strides) + columns, live, 0.0)
        inverse = tl.where(rows < count, inverse_rms(x, eps, WIDTH), 0.0)  # With no eps, padding would give NaN.
        x *= inverse
        share += dy * x
        if weight is not None:
            dy *= gain.to(tl.float32)
        dx = inverse * (dy - x * (tl.sum(dy * x, 1, keep_dims=True) * (1.0 / WIDTH)))
        if grad_total is not None:
            dx += passed.to(tl.float32)
        tl.store(grad_src + rows.to(tl.int64) * WIDTH + columns, dx, live)
        first += tl.num_programs(0) * ROWS
    if parts is not None:
        tl.store(parts + tl.program_id(0) * WIDTH + columns, tl.sum(share, 0, keep_dims=True), columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def sum_parts(
    dst, parts, count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr
):
    """The sum of `count` rows, in a fixed order. A block takes COLUMNS columns."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    first = 0
    while first < count:
        rows = first + tl.arange(0, ROWS)[:, None]
        sums += tl.load(parts + rows * WIDTH + columns[None, :], (rows < count) & (columns < WIDTH)[None, :], 0.0)
        first += ROWS
    tl.store(dst + columns, tl.sum(sums, 0), columns < WIDTH)
