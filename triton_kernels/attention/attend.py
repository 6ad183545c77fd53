"""Attention of one new token over the cache, in two launches.

`split` deals the tiles of the history out to `splits` blocks in turn, and gives the new slot to one more. Each leaves
a part of the softmax for each query head: its top score, the sum of e^(score - top), and the sum of the values with
those weights. `join` adds the parts in order. Only the device knows the length, so a CUDA graph serves any.
"""

import triton
import triton.language as tl

from ..common.elementary import INF, LARGEST
from ..common.signals import wait_for_previous_kernel
from .heads import clipped, load_heads, rotated_heads
from .strides import offset


@triton.jit
def _in_sight(mask, slot, end):
    seen = slot < end
    if mask is not None:
        seen &= tl.load(mask + slot, seen, False)
    return seen


@triton.jit
def _history(q, keys, key_stride, values, value_stride, mask, start, end, step, scale, SHAPE: tl.constexpr):
    """The part for the tiles at start, start + step and so on. A slot that is out of sight is never read."""
    channel = tl.arange(0, SHAPE.padded_channels)[None, :]
    top = tl.full((SHAPE.block_heads,), -LARGEST, tl.float32)  # Finite, so that an empty part subtracts no infinities.
    weight = tl.zeros((SHAPE.block_heads,), tl.float32)
    sums = tl.zeros((SHAPE.block_heads, SHAPE.padded_channels), tl.float32)
    for first in range(start, end, step):
        slot = first + tl.arange(0, SHAPE.block_slots)
        seen = _in_sight(mask, slot, end)
        wanted = seen[:, None] & (channel < SHAPE.channels)
        k = tl.load(keys + offset(slot[:, None], key_stride, SHAPE.stretch) + channel, wanted, 0.0)
        v = tl.load(values + offset(slot[:, None], value_stride, SHAPE.stretch) + channel, wanted, 0.0)
        # A lone head is how f32 comes, which tensor cores would round.
        scores = tl.sum(q * k, 1)[None, :] if SHAPE.block_heads == 1 else tl.dot(q, tl.trans(k))
        scores = tl.where(seen[None, :], scores * scale, -INF)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, weight, sums = new_top, weight * fade + tl.sum(shares, 1), sums * fade[:, None]
        if SHAPE.block_heads == 1:
            sums += tl.sum(tl.trans(shares) * v, 0)[None, :]
        else:
            sums = tl.dot(shares.to(v.dtype), v, sums)
    return top, weight, sums


@triton.jit
def _new_slot(q, key, value, seen, scale):
    """The part for the new slot alone. Its weight is 1 unless the score is not finite."""
    score = tl.where(seen, tl.sum(q.to(tl.float32) * key.to(tl.float32), 1) * scale, -INF)
    top = tl.maximum(score, -LARGEST)
    weight = tl.exp(score - top)
    return top, weight, weight[:, None] * tl.where(seen, value.to(tl.float32), 0.0)


@triton.jit
def _store_part(parts, totals, at, is_real, top, weight, sums, SHAPE: tl.constexpr):
    channel = tl.arange(0, SHAPE.padded_channels)[None, :]
    tl.store(parts + at[:, None] * SHAPE.channels + channel, sums, is_real[:, None] & (channel < SHAPE.channels))
    tl.store(totals + 2 * at, top, is_real)
    tl.store(totals + 2 * at + 1, weight, is_real)


@triton.jit(
    do_not_specialize=["mask_stride", "capacity", "window", "splits"],
    do_not_specialize_on_alignment=["position", "mask"],
)
def split(
    parts,
    totals,
    qkv,
    keys,
    values,
    position,
    cos,
    sin,
    q_norm,
    k_norm,
    mask,
    row_strides,
    key_strides,
    value_strides,
    mask_stride,
    capacity,
    window,
    splits,
    scale,
    eps,
    clip,
    SHAPE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """A block takes one part, for some of the query heads that share a key head. `row_strides` are of qkv, cos, sin."""
    block, part = tl.program_id(0) % SHAPE.group_blocks, tl.program_id(1)
    key_head = tl.program_id(0) // SHAPE.group_blocks % SHAPE.key_heads
    sequence = tl.program_id(0) // (SHAPE.group_blocks * SHAPE.key_heads)
    member = block * SHAPE.block_heads + tl.arange(0, SHAPE.block_heads)
    head, is_real = key_head * SHAPE.group + tl.minimum(member, SHAPE.group - 1), member < SHAPE.group
    at = (sequence.to(tl.int64) * SHAPE.heads + head) * (splits + 1) + part
    qkv += offset(sequence, row_strides[0], SHAPE.stretch)
    cos += offset(sequence, row_strides[1], SHAPE.stretch)
    sin += offset(sequence, row_strides[2], SHAPE.stretch)
    keys += offset(sequence, key_strides[0], SHAPE.stretch) + offset(key_head, key_strides[1], SHAPE.stretch)
    values += offset(sequence, value_strides[0], SHAPE.stretch) + offset(key_head, value_strides[1], SHAPE.stretch)
    if mask is not None:
        mask += offset(sequence, mask_stride, 1)

    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    last = tl.minimum(tl.maximum(tl.load(position), 0), capacity - 1).to(tl.int32)
    q = rotated_heads(qkv, head[:, None], q_norm, SHAPE.q_norm_width, eps, clip, cos, sin, SHAPE)
    if part < splits:
        start, step = tl.maximum(last + 1 - window, 0) + part * SHAPE.block_slots, splits * SHAPE.block_slots
        top, weight, sums = _history(
            q, keys, key_strides[2], values, value_strides[2], mask, start, last, step, scale, SHAPE
        )
        _store_part(parts, totals, at, is_real, top, weight, sums, SHAPE)
    else:
        channel = tl.arange(0, SHAPE.padded_channels)[None, :]
        seen, k = _in_sight(mask, last, capacity), qkv + SHAPE.heads * SHAPE.channels
        value = clipped(load_heads(k, SHAPE.key_heads + key_head, channel, SHAPE), clip).to(q.dtype)
        key = rotated_heads(k, key_head, k_norm, SHAPE.k_norm_width, eps, clip, cos, sin, SHAPE)
        writes = (block == 0) & (channel < SHAPE.channels)
        tl.store(keys + offset(last, key_strides[2], SHAPE.stretch) + channel, key, writes)
        tl.store(values + offset(last, value_strides[2], SHAPE.stretch) + channel, value, writes)
        top, weight, sums = _new_slot(q, key, value, seen, scale)
        _store_part(parts, totals, at, is_real, top, weight, sums, SHAPE)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["sinks"])
def join(dst, parts, totals, sinks, splits, SHAPE: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr):
    """A block takes one query head of one sequence."""
    row, part = tl.program_id(0).to(tl.int64), tl.arange(0, SHAPE.most_parts)
    at, exists, channel = row * (splits + 1) + part, part <= splits, tl.arange(0, SHAPE.padded_channels)
    wanted = exists[:, None] & (channel < SHAPE.channels)[None, :]

    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    tops, weights = tl.load(totals + 2 * at, exists, -LARGEST), tl.load(totals + 2 * at + 1, exists, 0.0)
    sums = tl.load(parts + at[:, None] * SHAPE.channels + channel[None, :], wanted, 0.0)
    sink = -INF if sinks is None else tl.load(sinks + tl.program_id(0) % SHAPE.heads).to(tl.float32)
    top = tl.maximum(tl.max(tops, 0), sink)
    fades = tl.exp(tops - top)
    weight = tl.sum(weights * fades, 0) + tl.exp(sink - top)
    mix = tl.sum(sums * fades[:, None], 0) / tl.where(weight == 0.0, 1.0, weight)
    tl.store(dst + row * SHAPE.channels + channel, mix, channel < SHAPE.channels)
