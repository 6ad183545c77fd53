"""A consumer warpgroup's products. Sums come out as a tuple of strips, each [64, 64]."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from ..gluon_internals import as_matrices
from .ring import EDGE, STRIP_LAYOUT, hand_over, release, wait_for_hand_over, wait_until_full

PARTIAL_WIDTH = gl.constexpr(128)  # A partial product this wide fits in the registers that a tile's sums leave.


@gluon.jit
def _zeros(WIDTH: gl.constexpr, C: gl.constexpr):
    return gl.zeros((EDGE, WIDTH), C.accumulator, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, C.depth // 4]))


@gluon.jit
def _halves(sums):
    return sums.reshape((EDGE, 2, sums.shape[1] // 2)).permute((0, 2, 1)).split()


@gluon.jit
def _strips(sums):
    """This only renames registers."""
    parts = _halves(sums)
    if sums.shape[1] > 2 * EDGE:
        parts = _halves(parts[0]) + _halves(parts[1])
    strips = ()
    for i in gl.static_range(len(parts)):
        strips += (gl.convert_layout(parts[i], STRIP_LAYOUT, assert_trivial=True),)
    return strips


@gluon.jit
def _start(
    ring, step, sums, BLOCK: gl.constexpr, PART: gl.constexpr, WIDTH: gl.constexpr, ADD: gl.constexpr, C: gl.constexpr
):
    """Start multiplying a block of src by the PART-th WIDTH columns of the weights."""
    PARTS: gl.constexpr = C.width // WIDTH
    stage = step % C.stages
    x = as_matrices(ring.src, 2 * C.stages, EDGE, C.depth).index(2 * stage + BLOCK)
    if C.weights.k_major:
        w = as_matrices(ring.weights, PARTS * C.stages, WIDTH, C.depth).index(PARTS * stage + PART).permute((1, 0))
    else:
        w = as_matrices(ring.weights, PARTS * C.stages, C.depth, WIDTH).index(PARTS * stage + PART)
    return warpgroup_mma(x.permute((1, 0)) if C.ragged_k else x, w, sums, use_acc=ADD, is_async=True)


@gluon.jit
def _in_one_sum(ring, step, steps, count, CONSUMER: gl.constexpr, C: gl.constexpr):
    """The first consumer ends as far ahead as the ring allows, so that each epilogue overlaps the other's product."""
    wait_until_full(ring, step, C)
    sums = _start(ring, step, _zeros(C.width, C), CONSUMER, 0, C.width, False, C)
    for done in range(1, steps):
        if CONSUMER == 1:
            wait_for_hand_over(ring, count, done == gl.maximum(steps - (C.stages - 1), 1))
        wait_until_full(ring, step + done, C)
        sums = _start(ring, step + done, sums, CONSUMER, 0, C.width, True, C)
        sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(sums,)))
        release(ring, step + done - 1, C)
    if CONSUMER == 0:
        hand_over(ring, count)
    result = warpgroup_mma_wait(0, deps=(sums,))
    release(ring, step + steps - 1, C)
    return _strips(result)


@gluon.jit
def _scale(ring, step, BLOCK: gl.constexpr, STRIP: gl.constexpr, C: gl.constexpr):
    LAYOUT: gl.constexpr = gl.SliceLayout(1, STRIP_LAYOUT)
    stage, scale = step % C.stages, 1.0
    if C.src.scaled == "step":
        scale *= ring.row_scales.index(stage * 2 + BLOCK).load(LAYOUT)[:, None]
    if C.weights.scaled == "step":
        scale *= ring.strip_scales.index(stage * (C.width // EDGE) + STRIP).load(LAYOUT)[:, None]
    return scale


@gluon.jit
def _step_by_step(ring, step, steps, BLOCK: gl.constexpr, C: gl.constexpr):
    """Each step's product is scaled and added outside the tensor cores, while the other consumer multiplies."""
    SCALED: gl.constexpr = ring.row_scales is not None or ring.strip_scales is not None
    sums = _strips(_zeros(C.width, C).to(gl.float32 if SCALED else C.accumulator))
    for done in range(steps):  # Not from `step`: Triton 3.6 drops a carried value that only bounds an inner loop.
        later = step + done
        wait_until_full(ring, later, C)
        added = ()
        for part in gl.static_range(C.width // PARTIAL_WIDTH):
            product = _start(ring, later, _zeros(PARTIAL_WIDTH, C), BLOCK, part, PARTIAL_WIDTH, False, C)
            if SCALED:
                tl.debug_barrier()  # Or the assembler moves these loads, and the wait for them, into the product.
            scales = (_scale(ring, later, BLOCK, 2 * part, C), _scale(ring, later, BLOCK, 2 * part + 1, C))
            strips = _strips(warpgroup_mma_wait(0, deps=(product,)))
            if (part + 1) * PARTIAL_WIDTH == C.width:
                release(ring, later, C)
            for i in gl.static_range(2):
                added += (sums[2 * part + i] + (strips[i].to(gl.float32) * scales[i] if SCALED else strips[i]),)
        sums = added
    return sums


@gluon.jit
def multiply(ring, step, steps, count, CONSUMER: gl.constexpr, C: gl.constexpr):
    return (
        _step_by_step(ring, step, steps, CONSUMER, C)
        if C.stepwise
        else _in_one_sum(ring, step, steps, count, CONSUMER, C)
    )


@gluon.jit
def drain(ring, step, steps, C: gl.constexpr):
    """Let a tile go by in which this consumer has no rows."""
    for done in range(steps):
        wait_until_full(ring, step + done, C)
        release(ring, step + done, C)
