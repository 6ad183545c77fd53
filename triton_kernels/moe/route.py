"""Slots in stable order of expert, as problems/moe.py's Moe describes the routing."""

import triton
import triton.language as tl

from ..common.signals import BAD_EXPERT_ID, report_first, wait_for_previous_kernel


@triton.jit
def _ids(ids, strides, slots, count, TOP_K: tl.constexpr):
    offsets = (slots // TOP_K).to(tl.int64) * strides[0] + (slots % TOP_K).to(tl.int64) * strides[1]
    return tl.load(ids + offsets, slots < count, -1)


@triton.jit
def _experts(given, groups):
    """`groups` stands for no expert."""
    return tl.where((given >= 0) & (given < groups), given.to(tl.int32), groups)


@triton.jit
def _checked_experts(ids, strides, slots, count, groups, mailbox, TOP_K: tl.constexpr):
    given = _ids(ids, strides, slots, count, TOP_K)
    report_first(mailbox, BAD_EXPERT_ID, (given < -1) | (given > groups), slots, given)
    return _experts(given, groups)


@triton.jit(do_not_specialize=["count"])
def by_comparison(
    routing, ids, strides, count, groups, mailbox,
    TOP_K: tl.constexpr, PROBES: tl.constexpr, KEYS: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """For few slots. A slot's row and an expert's end are both the number of (expert, slot) keys below some probe."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    entries = tl.program_id(0) * PROBES + tl.arange(0, PROBES)
    own = _checked_experts(ids, strides, entries, count, groups, mailbox, TOP_K)
    probes = tl.where(entries < count, own * count + entries, (entries - count + 1) * count)
    below = tl.zeros((PROBES, KEYS), tl.int32)
    for first in range(0, count, KEYS):
        slots = first + tl.arange(0, KEYS)
        keys = _experts(_ids(ids, strides, slots, count, TOP_K), groups) * count + slots
        below += (keys[None, :] < probes[:, None]).to(tl.int32)
    rows = tl.sum(below, 1)
    tl.store(routing + count + entries, rows, entries < count + groups)
    tl.store(routing + rows, entries, entries < count)


@triton.jit(do_not_specialize=["count", "per_block"])
def count_and_rank(
    routing, table, ids, strides, count, per_block, groups, mailbox,
    TOP_K: tl.constexpr, CHUNK: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """Each block counts its part of the slots by expert, in its row of `table`, and ranks each among its equals."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    lanes = tl.arange(0, CHUNK)
    counters = table + tl.program_id(0) * (groups + 1)
    for first in range(0, groups + 1, CHUNK):
        tl.store(counters + first + lanes, 0, first + lanes <= groups)
    for first in range(tl.program_id(0) * per_block, tl.minimum((tl.program_id(0) + 1) * per_block, count), CHUNK):
        slots = first + lanes
        experts = _checked_experts(ids, strides, slots, count, groups, mailbox, TOP_K)
        equals_before = tl.sum(
            ((experts[:, None] == experts[None, :]) & (lanes[:, None] < lanes[None, :])).to(tl.int32), 0
        )
        tl.debug_barrier()
        ranks = tl.load(counters + experts, volatile=True) + equals_before
        tl.store(routing + count + slots, ranks, slots < count)
        tl.debug_barrier()
        tl.atomic_add(counters + experts, 1, slots < count, sem="relaxed")


@triton.jit(do_not_specialize=["count", "per_block"])
def place(
    routing, table, ids, strides, count, per_block, groups,
    TOP_K: tl.constexpr, CHUNK: tl.constexpr, BLOCKS: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr,
):  # fmt: skip
    """Each block finds where its slots of each expert start, in the second half of `table`, and adds their ranks."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    EXPERTS: tl.constexpr = 128
    block, blocks = tl.program_id(0), tl.arange(0, BLOCKS)[:, None]
    starts = table + (BLOCKS + block) * (groups + 1)
    placed = 0
    for first in range(0, groups + 1, EXPERTS):
        experts = first + tl.arange(0, EXPERTS)
        mask = (blocks < tl.num_programs(0)) & (experts <= groups)[None, :]
        counts = tl.load(table + blocks * (groups + 1) + experts[None, :], mask, 0)
        totals = tl.sum(counts, 0)
        ends = placed + tl.cumsum(totals, 0)
        tl.store(starts + experts, ends - tl.sum(tl.where(blocks < block, 0, counts), 0), experts <= groups)
        tl.store(routing + count + count + experts, ends, (experts < groups) & (block == 0))
        placed += tl.sum(totals, 0)
    tl.debug_barrier()
    for first in range(block * per_block, tl.minimum((block + 1) * per_block, count), CHUNK):
        slots = first + tl.arange(0, CHUNK)
        own = _experts(_ids(ids, strides, slots, count, TOP_K), groups)
        rows = tl.load(starts + own, volatile=True) + tl.load(routing + count + slots, slots < count, 0)
        tl.debug_barrier()  # Threads that hold copies of a rank have all read it.
        tl.store(routing + count + slots, rows, slots < count)
        tl.store(routing + rows, slots, slots < count)
