"""The buffers and barriers through which the producer warps feed the two consumer warpgroups.

step    how many stages this multiprocessor has gone through
count   how many tiles it has gone through
"""

from typing import NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..schedule import Place

EDGE = gl.constexpr(64)  # Rows in a block, and columns in a strip.
STRIP_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
QUEUE = gl.constexpr(8)  # The producer is never this many tiles ahead of a consumer: there are at most 6 stages.
PLACE_FIELDS = gl.constexpr(len(Place._fields))  # A queued tile takes a word for each.

Shared: TypeAlias = gl.shared_memory_descriptor


class Ring(NamedTuple):
    src: Shared  # Buffers, two for each stage.
    weights: Shared  # Buffers, one for each strip of each stage.
    row_scales: Shared | None  # One for each row of each stage, where they change from step to step.
    strip_scales: Shared | None
    full: Shared  # Barriers, one for each stage.
    empty: Shared
    places: Shared  # The queue of tiles.
    posted: Shared  # A barrier for each entry of the queue: the producer has written it.
    multiplied: Shared  # Another for each entry: the first consumer has multiplied that tile.


@gluon.jit
def vectors(TYPE: gl.constexpr, COUNT: gl.constexpr, LENGTH: gl.constexpr):
    return gl.allocate_shared_memory(TYPE, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), count=ARRIVALS)
    return made


@gluon.jit
def retire(made):
    """Without this, Triton lends an unused barrier's memory to a buffer. The hardware caches barriers, and writes them
    back over that buffer when another process takes its turn on the GPU.
    """
    for i in gl.static_range(gl.constexpr(made.shape[0])):
        mbarrier.invalidate(made.index(i))


@gluon.jit
def lanes(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def all_groups(C: gl.constexpr):
    """Every warp holds the whole range, so that finding a tile needs no barrier."""
    return gl.arange(0, C.group_lanes, gl.BlockedLayout([max(C.group_lanes // 32, 1)], [32], [gl.num_warps()], [0]))


@gluon.jit
def measure(s, place, C: gl.constexpr):
    """The rows from the tile's first to its group's last, and the tile's steps. An empty sum takes one, of zeros."""
    _, _, size, row, _ = place
    if C.ragged_k:
        height, steps = s.dense_size - row, gl.maximum((size + C.depth - 1) // C.depth, 1)
    else:
        height, steps = size - row, (s.dense_size + C.depth - 1) // C.depth
    return height, steps


@gluon.jit
def post(ring, count, place):
    for i in gl.static_range(PLACE_FIELDS):
        ring.places.index(count % QUEUE * PLACE_FIELDS + i).store(lanes(1) + place[i])
    mbarrier.arrive(ring.posted.index(count % QUEUE))


@gluon.jit
def posted_place(ring, count):
    mbarrier.wait(ring.posted.index(count % QUEUE), count // QUEUE & 1)
    fields = ()
    for i in gl.static_range(PLACE_FIELDS):
        fields += (gl.sum(ring.places.index(count % QUEUE * PLACE_FIELDS + i).load(lanes(1).type.layout), 0),)
    group, start, size, row, column = fields
    return Place(group, start, size, row, column)


@gluon.jit
def hand_over(ring, count):
    mbarrier.arrive(ring.multiplied.index(count % QUEUE))


@gluon.jit
def wait_for_hand_over(ring, count, wanted):
    mbarrier.wait(ring.multiplied.index(count % QUEUE), count // QUEUE & 1, wanted)


@gluon.jit
def wait_until_full(ring, step, C: gl.constexpr):
    mbarrier.wait(ring.full.index(step % C.stages), step // C.stages & 1)


@gluon.jit
def wait_until_empty(ring, step, C: gl.constexpr):
    """Until the consumers have released the step that last used this one's stage."""
    mbarrier.wait(ring.empty.index(step % C.stages), (step // C.stages & 1) ^ 1)


@gluon.jit
def release(ring, step, C: gl.constexpr):
    mbarrier.arrive(ring.empty.index(step % C.stages))
