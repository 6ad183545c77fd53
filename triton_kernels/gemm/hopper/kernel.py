"""Hopper's warp-specialized kernel, in Gluon. On each multiprocessor, producer warps fill a ring of buffers in shared
memory, and two consumer warpgroups multiply from it.

A tile is 128 rows by 4 or 2 strips of 64 columns. Each consumer takes 64 of the rows. A block of 64 rows that are
all past the group's end costs no product. Consumers that took narrower tiles in turn (ping-pong) would hide their
epilogues, but lose more than that to traffic from L2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...common.signals import wait_for_previous_kernel
from ..schedule import check_offsets
from .load import load_tiles
from .multiply import drain, multiply
from .prefetch import prefetch_epilogue
from .ring import EDGE, PLACE_FIELDS, QUEUE, Ring, all_groups, barriers, measure, posted_place, retire, vectors
from .store import clear_tail, store_block


@gluon.jit
def _consumer(t, s, ragged_size, outputs, ring, CONSUMER: gl.constexpr, C: gl.constexpr):
    step, stored, count = 0, 0, 0
    place = posted_place(ring, count)
    while place.group < s.groups:
        height, steps = measure(s, place, C)
        prefetch_epilogue(t, s, place, C)
        if height > CONSUMER * EDGE:
            sums = multiply(ring, step, steps, count, CONSUMER, C)
            stored = store_block(sums, t, s, ragged_size, outputs, stored, place, CONSUMER, C)
        else:
            drain(ring, step, steps, C)
        step += steps
        count += 1
        place = posted_place(ring, count)
    if CONSUMER == 0:
        clear_tail(t, s, ragged_size, outputs, C)
        check_offsets(t, s, ragged_size, all_groups(C), C)
    tma.store_wait(0)


@gluon.jit
def _buffers(descriptor, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)  # noqa: RUF005


@gluon.jit(do_not_specialize=["ragged_size"])
def warp_specialized(t, dst, saved, src, weights, taken, s, ragged_size, C: gl.constexpr):
    STRIPS: gl.constexpr = C.width // EDGE
    PRODUCER_WARPS: gl.constexpr = 4 if C.gather else 1
    PRODUCER_REGISTERS: gl.constexpr = 56 if C.gather else 40
    ring = Ring(
        _buffers(src, 2 * C.stages),
        _buffers(weights, STRIPS * C.stages),
        vectors(gl.float32, 2 * C.stages, EDGE) if C.src.scaled == "step" else None,
        vectors(gl.float32, STRIPS * C.stages, 1) if C.weights.scaled == "step" else None,
        barriers(C.stages, 1 + 32 * PRODUCER_WARPS * C.copies),  # With copies of its own, each loading thread arrives.
        barriers(C.stages, 2),
        vectors(gl.int32, QUEUE * PLACE_FIELDS, 1),
        barriers(QUEUE, 1),
        barriers(QUEUE, 1),
    )
    STAGING: gl.constexpr = 1 if dst.dtype.primitive_bitwidth == 32 else 2
    first, second = (dst, saved, _buffers(dst, STAGING)), (dst, saved, _buffers(dst, STAGING))
    wait_for_previous_kernel(C.dependent_launch)
    gl.warp_specialize(
        [
            (_consumer, (t, s, ragged_size, first, ring, 0, C)),
            (_consumer, (t, s, ragged_size, second, ring, 1, C)),
            (load_tiles, (t, src, weights, taken, s, ragged_size, ring, C)),
        ],
        [4, PRODUCER_WARPS],
        [(504 - PRODUCER_REGISTERS) // 2, PRODUCER_REGISTERS],  # The first consumer has as many as the second.
    )
    retire(ring.full)
    retire(ring.empty)
    retire(ring.posted)
    retire(ring.multiplied)
