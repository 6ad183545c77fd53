"""The new token's queries, keys and values, from the projection to what attention takes."""

import triton
import triton.language as tl

from ..common import elementary as fn


@triton.jit
def load_heads(projection, head, channel, SHAPE: tl.constexpr):
    return tl.load(projection + head * SHAPE.channels + channel, channel < SHAPE.channels, 0.0).to(tl.float32)


@triton.jit
def clipped(x, clip):
    if clip is not None:
        x = fn.clamp(x, -clip, clip)
    return x


@triton.jit
def _sum_of_squares(projection, WIDTH: tl.constexpr):
    STEP: tl.constexpr = 2048
    squares = tl.zeros((STEP,), tl.float32)
    for start in tl.static_range(0, WIDTH, STEP):
        at = start + tl.arange(0, STEP)
        x = tl.load(projection + at, at < WIDTH, 0.0).to(tl.float32)
        squares += x * x
    return tl.sum(squares, 0)


@triton.jit
def rotated_heads(projection, head, norm, NORM_WIDTH: tl.constexpr, eps, clip, cos, sin, SHAPE: tl.constexpr):
    """The heads that the column `head` names: normalized, clipped, rotated and rounded, with zeros for padding."""
    # Each head loads the tables for itself, so that no values pass between threads.
    channel, _ = tl.broadcast(tl.arange(0, SHAPE.padded_channels)[None, :], head)
    is_first, turns = channel < SHAPE.pairs, channel < 2 * SHAPE.pairs
    across = tl.where(is_first, channel + SHAPE.pairs, tl.where(turns, channel - SHAPE.pairs, channel))
    entry = tl.where(is_first, channel, channel - SHAPE.pairs + SHAPE.second)
    # Every load comes before the norm's sum, so that they all wait for memory together.
    x, partner = load_heads(projection, head, channel, SHAPE), load_heads(projection, head, across, SHAPE)
    cos, sin = tl.load(cos + entry, turns, 0.0).to(tl.float32), tl.load(sin + entry, turns, 0.0).to(tl.float32)
    if norm is not None:
        IS_SHARED: tl.constexpr = NORM_WIDTH == SHAPE.channels  # noqa: SIM300
        owner = 0 if IS_SHARED else head
        weight, partner_weight = load_heads(norm, owner, channel, SHAPE), load_heads(norm, owner, across, SHAPE)
        squares = tl.sum(x * x, 1)[:, None] if IS_SHARED else _sum_of_squares(projection, NORM_WIDTH)
        inverse = tl.rsqrt(squares / NORM_WIDTH + eps)
        x, partner = x * inverse * weight, partner * inverse * partner_weight
    x, partner = clipped(x, clip), clipped(partner, clip)
    return tl.where(turns, x * cos + tl.where(is_first, -partner, partner) * sin, x).to(projection.dtype.element_ty)
