"""From a router's logits to each token's experts and their weights.

Merits are compared as integers, since a warp finds the largest of those in one instruction.
"""

import triton
import triton.language as tl

from ..common import elementary as fn
from ..common.rows import row_offsets
from ..common.signals import wait_for_previous_kernel

_OUT = tl.constexpr(-(2**31))  # The key of what cannot be chosen. It is below that of minus infinity.
_LEAST_TOTAL = tl.constexpr(2.0**-126)  # As in problems/route.py.


@triton.jit
def _flipped(bits):
    """A float's bits as an integer that orders as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _keys(merits, live):
    """A NaN ranks as infinity."""
    return tl.where(live, _flipped(tl.where(merits == merits, merits, fn.INF).to(tl.int32, bitcast=True)), _OUT)


@triton.jit
def _ranks(keys, COUNT: tl.constexpr):
    """The place of each of the COUNT best keys, with ties to the lower index, and COUNT for the others."""
    SLOTS: tl.constexpr = keys.shape[0]
    slots, ranks = tl.arange(0, SLOTS), tl.full((SLOTS,), COUNT, tl.int32)
    for rank in range(COUNT):
        is_best = slots == tl.min(tl.where(keys == tl.max(keys, 0), slots, SLOTS), 0)
        keys, ranks = tl.where(is_best, _OUT, keys), tl.where(is_best, rank, ranks)
    return ranks


@triton.jit
def _within_best_groups(keys, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Each group has SIZE experts, in PADDED slots."""
    SLOTS: tl.constexpr = keys.shape[0]
    table, members = tl.reshape(keys, (SLOTS // PADDED, PADDED)), tl.arange(0, PADDED)[None, :]
    best = tl.max(table, 1)
    merits = _flipped(best).to(tl.float32, bitcast=True)
    if SIZE > 1:
        leader = tl.min(tl.where(table == best[:, None], members, PADDED), 1)
        second = tl.max(tl.where(members == leader[:, None], _OUT, table), 1)
        merits += _flipped(second).to(tl.float32, bitcast=True)
    # All pairs of groups are compared at once, which is quicker than a reduction for each that is chosen.
    groups = tl.arange(0, SLOTS // PADDED)
    sums = _keys(merits, groups < GROUPS)
    ours, theirs = sums[:, None], sums[None, :]
    ahead = (theirs > ours) | ((theirs == ours) & (groups[None, :] < groups[:, None]))
    takes_part = tl.sum(ahead.to(tl.int32), 1) < TOP_GROUPS
    return tl.reshape(tl.where(takes_part[:, None], table, _OUT), (SLOTS,))


@triton.jit(do_not_specialize=["middle", "inner", "slow", "between", "fast"])
def choose_experts(
    ids, weights, logits, bias, slow, between, fast, middle, inner, scale,
    TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, SLOTS: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """A block takes one token. `slow`, `between` and `fast` are the strides of the logits' rows."""
    token, slots = tl.program_id(0), tl.arange(0, SLOTS)
    experts, live = slots // PADDED * SIZE + slots % PADDED, (slots // PADDED < GROUPS) & (slots % PADDED < SIZE)
    row = logits + row_offsets(token, middle, inner, (slow, between, fast))
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    x = tl.where(live, tl.load(row + experts, live).to(tl.float32), -fn.INF)
    offsets = tl.load(bias + experts, live).to(tl.float32) if bias is not None else 0.0
    if SOFTMAX:
        largest = _flipped(tl.max(_keys(x, live), 0)).to(tl.float32, bitcast=True)
        powers = fn.exp(x - largest, False)
        scores = powers * tl.div_rn(1.0, tl.sum(powers, 0))
    else:
        scores = tl.div_rn(1.0, 1.0 + fn.exp(-x, False))
    keys = _keys(scores + offsets, live)
    if TOP_GROUPS < GROUPS:
        keys = _within_best_groups(keys, GROUPS, TOP_GROUPS, SIZE, PADDED)
    ranks = _ranks(keys, TOP_K)
    chosen, places = ranks < TOP_K, token.to(tl.int64) * TOP_K + ranks
    tl.store(ids + places, experts, chosen)
    if NORMALIZE:
        total = tl.sum(tl.where(chosen, scores, 0.0), 0)
        scores = fn.quotient_by_few(scores, tl.where(total < _LEAST_TOTAL, _LEAST_TOTAL, total))
    tl.store(weights + places, scores * scale, chosen)
