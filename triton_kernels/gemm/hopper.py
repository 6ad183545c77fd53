"""Hopper's kernel, in Gluon: on each processor a loader fills a ring of buffers, and two teams multiply from it.

A tile is 128 rows, as two blocks of 64, by a few strips of 64 columns. A block with no rows costs no product.
Either each team takes one block of every tile, or (C.ping_pong) the teams take whole tiles in turn, so that one
multiplies while the other stores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..signals import take_turn
from .hopper_load import load_tiles
from .hopper_multiply import drain, multiply
from .hopper_ring import EDGE, all_groups, measure
from .hopper_store import clear_tail, store_block
from .schedule import check_offsets, count_tiles, locate


@gluon.jit
def _work(t, s, cut, outputs, ring, progress, place, following, FIRST: gl.constexpr, BLOCKS: gl.constexpr, TEAM: gl.constexpr, C: gl.constexpr):
    step, stored = progress
    blocks, following = multiply(t, s, cut, ring, step, place, following, FIRST, BLOCKS, TEAM, C)
    for i in gl.static_range(BLOCKS):
        stored = store_block(blocks[i], t, s, outputs, stored, place, FIRST + i, C)
    return following, stored


@gluon.jit
def _team(t, s, cut, outputs, ring, TEAM: gl.constexpr, C: gl.constexpr):
    tile_ends = count_tiles(t, s, cut, all_groups(C), C)
    place = locate(t, s, cut, tile_ends, gl.program_id(0), C)
    step, stored, count = 0, 0, 0
    for tile in range(gl.program_id(0), gl.max(tile_ends, 0), gl.num_programs(0)):
        height, steps = measure(s, place, C)
        following = (tile_ends, tile + gl.num_programs(0))
        if (count & 1) != TEAM if C.ping_pong else height <= TEAM * EDGE:
            if not C.ping_pong:
                drain(ring, step, steps, C)
            place = locate(t, s, cut, tile_ends, following[1], C)
        elif C.ping_pong:
            mbarrier.wait(ring[4].index(TEAM), (count >> 1 & 1) ^ (1 - TEAM))
            if height > EDGE:
                place, stored = _work(t, s, cut, outputs, ring, (step, stored), place, following, 0, 2, TEAM, C)
            else:
                place, stored = _work(t, s, cut, outputs, ring, (step, stored), place, following, 0, 1, TEAM, C)
        else:
            place, stored = _work(t, s, cut, outputs, ring, (step, stored), place, following, TEAM, 1, TEAM, C)
        step += steps
        count += 1
    if TEAM == 0:
        clear_tail(t, s, cut, outputs, C)
        check_offsets(t, s, cut, all_groups(C), C)
    tma.store_wait(0)


@gluon.jit
def _buffers(descriptor, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)  # noqa: RUF005


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["cut"])
def specialized(t, dst, saved, src, weights, s, cut, C: gl.constexpr):
    ring = (
        _buffers(src, C.stages * 2),
        _buffers(weights, C.stages * C.width // EDGE),
        _barriers(C.stages, 129 if C.gather else 1),  # Each gathering thread arrives too.
        _barriers(C.stages, 1 if C.ping_pong else 2),
        _barriers(2, 1),
    )
    STAGING: gl.constexpr = 1 if dst.dtype.primitive_bitwidth == 32 else 2
    first, second = (dst, saved, _buffers(dst, STAGING)), (dst, saved, _buffers(dst, STAGING))
    take_turn(C.overlap)
    gl.warp_specialize(
        [
            (_team, (t, s, cut, first, ring, 0, C)),
            (_team, (t, s, cut, second, ring, 1, C)),
            (load_tiles, (t, src, weights, s, cut, ring, C)),
        ],
        [4, 4 if C.gather else 1],
        [224 if C.gather else 232, 56 if C.gather else 40],
    )
