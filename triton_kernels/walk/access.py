"""Loads and stores of a tile, given where its vectors start: see `place` in tile.py.

Each is made on a matrix with a row for each vector. That shows Triton their width, and lays neighbouring threads on
neighbouring vectors. For a tile of three dimensions it would guess their order, and differently in each version.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def log2(count):
    return count.bit_length() - 1


@triton.jit
def _vectors(pointer, starts, mask, RUN: tl.constexpr):
    """Every start is a multiple of RUN already, but Triton has to see that."""
    offsets = (tl.reshape(starts, (starts.numel, 1)) >> log2(RUN)) * RUN
    return pointer + (offsets + tl.arange(0, RUN)[None, :]), tl.reshape(mask, (mask.numel, 1))


@triton.constexpr_function
def _widened(shape, along, run):
    return tuple(size * run if dim == along else size for dim, size in enumerate(shape))


@triton.jit
def load(pointer, starts, mask, ALONG: tl.constexpr, RUN: tl.constexpr, HALVES: tl.constexpr = False):
    """With HALVES, the elements have 4 bits, and each comes in a uint8 of its own."""
    if not HALVES:
        x = tl.load(*_vectors(pointer, starts, mask, RUN))
    elif RUN == 1:
        both = tl.reshape(tl.load(*_vectors(pointer, starts >> 1, mask, 1)), starts.shape)
        x = (both >> ((starts & 1) * 4).to(tl.uint8)) & 15
    else:
        both = tl.load(*_vectors(pointer, starts >> 1, mask, RUN // 2))
        x = tl.join(both & 15, both >> 4)
    return tl.reshape(x, _widened(starts.shape, ALONG, RUN))


@triton.jit
def store(pointer, starts, mask, x, ALONG: tl.constexpr, RUN: tl.constexpr, HALVES: tl.constexpr):
    """x need only broadcast to the tile. With HALVES, RUN is at least 2."""
    x = tl.broadcast_to(x, _widened(starts.shape, ALONG, RUN))
    if HALVES:
        low, high = tl.split(tl.reshape(x, (starts.numel, RUN // 2, 2)))
        pointers, live = _vectors(pointer, starts >> 1, mask, RUN // 2)
        tl.store(pointers, low | (high << 4), live)
    else:
        pointers, live = _vectors(pointer, starts, mask, RUN)
        tl.store(pointers, tl.reshape(x, pointers.shape), live)
