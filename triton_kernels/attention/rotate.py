"""The rotary embedding of queries and keys, in one launch."""

import triton
import triton.language as tl

from ..common.signals import wait_for_previous_kernel
from .strides import offset


@triton.jit
def _heads_at(tensor, strides, sequence, head, token, STRETCH: tl.constexpr):
    rows = offset(sequence, strides[0], STRETCH) + offset(token, strides[2], STRETCH)
    return tensor + rows + offset(head, strides[1], STRETCH)


@triton.jit
def _halves(first, step, inside, PAIRS: tl.constexpr, SECOND: tl.constexpr, TILE: tl.constexpr):
    """A value for each pair's first channel, and the one SECOND further on."""
    pair = tl.arange(0, TILE.pairs)[None, None, :].to(tl.int64)
    inside &= pair < PAIRS
    low = tl.load(first + pair * step, inside).to(tl.float32)
    return low, low if SECOND == 0 else tl.load(first + (pair + SECOND) * step, inside).to(tl.float32)


@triton.jit
def _rotate_block(
    dst, dst_strides, src, src_strides, heads, block, tables, table_strides, rows, tokens, TILE: tl.constexpr
):
    row = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)[:, None, None]
    head = block * TILE.heads + tl.arange(0, TILE.heads)[None, :, None]
    sequence, token, inside = row // tokens, row % tokens, (row < rows) & (head < heads)
    dst = _heads_at(dst, dst_strides, sequence, head, token, TILE.stretch)
    src = _heads_at(src, src_strides, sequence, head, token, TILE.stretch)
    # Each head reads the tables for itself, from the first-level cache, so that no values pass between threads.
    cos = _heads_at(tables[0], table_strides[0], sequence, head, token, TILE.stretch)
    sin = _heads_at(tables[1], table_strides[1], sequence, head, token, TILE.stretch)

    PAIRS: tl.constexpr = TILE.turning // 2
    x_i, x_j = _halves(src, src_strides[3], inside, PAIRS, PAIRS, TILE)
    cos_i, cos_j = _halves(cos, table_strides[0][3], inside, PAIRS, TILE.second, TILE)
    sin_i, sin_j = _halves(sin, table_strides[1][3], inside, PAIRS, TILE.second, TILE)
    if TILE.transposed:
        sin_i, sin_j = -sin_j, -sin_i
    pair = tl.arange(0, TILE.pairs)[None, None, :]
    tl.store(dst + pair, x_i * cos_i - x_j * sin_i, inside & (pair < PAIRS))
    tl.store(dst + PAIRS + pair, x_j * cos_j + x_i * sin_j, inside & (pair < PAIRS))
    if TILE.turning < TILE.channels:
        channel = TILE.turning + tl.arange(0, TILE.rest)[None, None, :]
        inside &= channel < TILE.channels
        tl.store(dst + channel, tl.load(src + channel.to(tl.int64) * src_strides[3], inside).to(tl.float32), inside)


@triton.jit(do_not_specialize=["rows", "tokens", "q_heads", "k_heads"])
def rotate(
    q_dst,
    k_dst,
    q,
    k,
    cos,
    sin,
    q_dst_strides,
    k_dst_strides,
    q_strides,
    k_strides,
    table_strides,
    rows,
    tokens,
    q_heads,
    k_heads,
    TILE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """A block takes some rows, which are the tokens of all sequences, and some heads of q or of k."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    block, q_blocks, tables = tl.program_id(1), tl.cdiv(q_heads, TILE.heads), (cos, sin)
    if block < q_blocks:
        _rotate_block(q_dst, q_dst_strides, q, q_strides, q_heads, block, tables, table_strides, rows, tokens, TILE)
    else:
        block -= q_blocks
        _rotate_block(k_dst, k_dst_strides, k, k_strides, k_heads, block, tables, table_strides, rows, tokens, TILE)
