"""A transpose with one short side, such as 3 channels, within each thread's registers.

A thread holds a vector of pixels for each channel. An operand whose channels are interleaved has the same elements in
as many whole vectors, so it is loaded or stored as those, and only the names of the registers change.
"""

import triton
import triton.language as tl

from .access import log2


@triton.constexpr_function
def _source(position, channels, lanes, interleaves):
    if position >= channels * lanes:
        return position
    rows, columns = (channels, lanes) if interleaves else (lanes, channels)
    return position % rows * columns + position // rows


@triton.jit
def _columns(x):
    parts = (x,)
    for _ in tl.static_range(log2(x.shape[1])):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[i], (x.shape[0], parts[i].shape[1] // 2, 2)))
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def _matrix(parts):
    for _ in tl.static_range(log2(len(parts))):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            pairs = tl.join(parts[i], parts[i + len(parts) // 2])
            joined += (tl.reshape(pairs, (pairs.shape[0], 2 * pairs.shape[1])),)
        parts = joined
    return parts[0]


@triton.jit
def weave(x, CHANNELS: tl.constexpr, INTERLEAVES: tl.constexpr):
    """x is [vectors of pixels, CHANNELS rounded up to a power of two, lanes]. Interleave its channels, or undo that."""
    columns = _columns(tl.reshape(x, (x.shape[0], x.shape[1] * x.shape[2])))
    moved = ()
    for i in tl.static_range(len(columns)):
        moved += (columns[_source(i, CHANNELS, x.shape[2], INTERLEAVES)],)
    return tl.reshape(_matrix(moved), x.shape)
