"""How a kernel waits for the one before it, gets a counter at zero, and tells the host of bad input."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The codes of core/faults.py.
BAD_OFFSET = tl.constexpr(1)
BAD_EXPERT_ID = tl.constexpr(2)


@triton.jit
def wait_for_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr, LAUNCH_DEPENDENTS: tl.constexpr = True):
    """Under programmatic dependent launch a kernel starts early, and must call this before it reads an earlier one's
    results. With LAUNCH_DEPENDENTS, the next kernel may then start too, and run as far as its own wait.
    """
    if DEPENDENT_LAUNCH:
        gdc_wait()
    if DEPENDENT_LAUNCH and LAUNCH_DEPENDENTS:
        gdc_launch_dependents()


@triton.jit
def report_first(mailbox, FAULT: tl.constexpr, bad, positions, values):
    """If any of `bad` holds, leave the host a note of the first, in one word."""
    NONE: tl.constexpr = 1 << 30
    position = tl.min(tl.where(bad, positions, NONE), 0)
    if position < NONE:
        value = tl.sum(tl.where(bad & (positions == position), values.to(tl.int64), 0), 0)
        value = tl.minimum(tl.maximum(value, -(2**31)), 2**31 - 1) & 0xFFFFFFFF
        tl.store(mailbox, (position.to(tl.int64) + (FAULT << 30)) << 32 | value)


@triton.jit
def clear(counter, DEPENDENT_LAUNCH: tl.constexpr):
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    tl.store(counter, 0)
