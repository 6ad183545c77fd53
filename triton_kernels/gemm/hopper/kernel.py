"""Hopper's warp-specialized kernel, in Gluon. On each multiprocessor, producer warps fill a ring of buffers in shared
memory, and two consumer warpgroups multiply from it.

A tile is 128 rows by 4 or 2 strips of 64 columns. Each consumer takes 64 of the rows, or two strips of quantized
weights. A block of 64 rows that are all past the group's end costs no product. Consumers that took narrower tiles in
turn (ping-pong) would hide their epilogues, but lose more than that to traffic from L2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...common.signals import wait_for_previous_kernel
from ..schedule import check_offsets
from .decode import block_of, multiply_decoded
from .load import load_tiles
from .multiply import drain, multiply
from .prefetch import prefetch_epilogue
from .ring import EDGE, PLACE_FIELDS, QUEUE, Ring, all_groups, measure, posted_place
from .store import clear_tail, store_block


@gluon.jit
def _two_strips(
    t, s, outputs, stored, ring, place, step, steps, BLOCKS: gl.constexpr, CONSUMER: gl.constexpr, C: gl.constexpr
):
    first, second = multiply_decoded(t, s, ring, place, step, steps, BLOCKS * EDGE, CONSUMER, C)
    for i in gl.static_range(BLOCKS):
        stored = store_block(
            (block_of(first, i), block_of(second, i)), t, s, outputs, stored, place, i, 2 * CONSUMER, C
        )
    return stored


@gluon.jit
def _consumer(t, s, ragged_size, outputs, ring, CONSUMER: gl.constexpr, C: gl.constexpr):
    step, stored, count = 0, 0, 0
    place = posted_place(ring, count)
    while place.group < s.groups:
        height, steps = measure(s, place, C)
        prefetch_epilogue(t, s, place, C)
        if C.weights.decoder != "none":
            if height > EDGE:
                stored = _two_strips(t, s, outputs, stored, ring, place, step, steps, 2, CONSUMER, C)
            else:
                stored = _two_strips(t, s, outputs, stored, ring, place, step, steps, 1, CONSUMER, C)
        elif height > CONSUMER * EDGE:
            sums = multiply(ring, step, steps, count, CONSUMER, C)
            stored = store_block(sums, t, s, outputs, stored, place, CONSUMER, 0, C)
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


@gluon.jit
def _vectors(TYPE: gl.constexpr, COUNT: gl.constexpr, LENGTH: gl.constexpr):
    return gl.allocate_shared_memory(TYPE, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def _retire(barriers):
    """Without this, Triton lends an unused barrier's memory to a buffer. The hardware caches barriers, and writes them
    back over that buffer when another process takes its turn on the GPU.
    """
    for i in gl.static_range(gl.constexpr(barriers.shape[0])):
        mbarrier.invalidate(barriers.index(i))


@gluon.jit(do_not_specialize=["ragged_size"])
def warp_specialized(t, dst, saved, src, weights, taken, s, ragged_size, C: gl.constexpr):
    STRIPS: gl.constexpr = C.width // EDGE
    PRODUCER_WARPS: gl.constexpr = 4 if C.gather else 1
    PRODUCER_REGISTERS: gl.constexpr = 56 if C.gather else 40
    ring = Ring(
        _buffers(src, 2 * C.stages),
        _buffers(weights, STRIPS * C.stages),
        _vectors(gl.float32, 2 * C.stages, EDGE) if C.src.scaled == "step" else None,
        _vectors(gl.float32, STRIPS * C.stages, 1) if C.weights.scaled == "step" else None,
        _barriers(C.stages, 1 + 32 * PRODUCER_WARPS * C.copies),  # With copies of its own, each loading thread arrives.
        _barriers(C.stages, 2),
        _vectors(gl.int32, QUEUE * PLACE_FIELDS, 1),
        _barriers(QUEUE, 1),
        _barriers(QUEUE, 1),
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
    _retire(ring.full)
    _retire(ring.empty)
    _retire(ring.posted)
    _retire(ring.multiplied)
