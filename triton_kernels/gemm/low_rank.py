"""An adapter's term as a stage of the product: a few more steps of K, from `t.thin` and `t.factor`."""

import triton
import triton.language as tl

STEP = tl.constexpr(16)  # The depth of one 16-bit instruction.


@triton.jit
def load_thin(t, rows, ranks, C: tl.constexpr):
    """`rows` is `Masked`. Gluon kernels can call this and the next."""
    return tl.load(t.thin + rows.indices.to(tl.int64) * C.rank + ranks, rows.mask & (ranks < C.rank), 0.0)


@triton.jit
def factor_pointers(t, s, group, ranks, columns):
    offsets = columns.to(tl.int64) * s.factor.outer + ranks.to(tl.int64) * s.factor.inner
    return t.factor + tl.cast(group, tl.int64) * s.factor.group + offsets


@triton.jit
def load_factor(t, s, group, ranks, columns, C: tl.constexpr):
    return tl.load(factor_pointers(t, s, group, ranks, columns.indices), columns.mask & (ranks < C.rank), 0.0)


@triton.jit
def add_low_rank(values, t, s, group, rows, columns, C: tl.constexpr):
    """To a rescaled strip."""
    for first in range(0, C.rank, STEP):
        ranks = first + tl.arange(0, STEP)
        thin, factor = load_thin(t, rows, ranks[None, :], C), load_factor(t, s, group, ranks[:, None], columns, C)
        values = tl.dot(thin, factor, values, C.precision)
    return values
