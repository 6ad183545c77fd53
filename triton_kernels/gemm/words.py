"""Words of codes to f32, for kernels that multiply without tensor cores.

Those are bound by instructions. So a code is read where it lies in its word, and never goes through a conversion,
which takes as long as eight multiply-adds.
"""

import triton
import triton.language as tl

from .decode import scale_values, spread


@triton.jit
def _f4(words, INDEX: tl.constexpr):
    """Each word's code at INDEX.

    The product has two copies of it. The mask keeps the sign of one and the magnitude of the other, at the foot of the
    exponent, where a subnormal code is subnormal too:
        0000 0000 0000 seem  ->  seem 00se em00 0000  ->  s000 000e em00 0000
    """
    PLACE: tl.constexpr = INDEX % 2 * 4
    one_of_each_half = words >> (INDEX % 4 // 2 * 8) & 0x000F000F << PLACE
    placed = one_of_each_half * ((0x1040 if INDEX >= 4 else 0x10400000) >> PLACE) & -0x7E400000
    return placed.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _centered(words, zero_points, zero, INDEX: tl.constexpr, BITS: tl.constexpr, SIGNED: tl.constexpr):
    """Each word's integer at INDEX less its zero point, exactly. It is first made the units of a power of two."""
    PLACE: tl.constexpr = INDEX * BITS % 16
    POWER: tl.constexpr = 23 - PLACE
    SIGN: tl.constexpr = 1 << (BITS - 1) if SIGNED else 0  # Flipping that bit adds it to the code.
    field = words >> (INDEX * BITS - PLACE) & ((1 << BITS) - 1) << PLACE
    placed = field ^ (zero + ((127 + POWER) << 23 | SIGN << PLACE))
    return placed.to(tl.float32, bitcast=True) - (zero_points + (2.0**POWER + SIGN))


@triton.jit
def decode_words(words, scales, zero_points, offsets, zero, SIDE: tl.constexpr):
    """scales * (codes - zero_points) + offsets. The tables are [outer, runs] or None, and a run is whole words.

    `zero` is a 0 that the compiler cannot see. An instruction holds one constant, so it would mask and flip in two.
    """
    BITS: tl.constexpr = 4 if SIDE.paired else 8
    COUNT: tl.constexpr = 32 // BITS
    WORDS: tl.constexpr = words.shape[1]
    shifts = 0.0 if zero_points is None else spread(zero_points.to(tl.float32), WORDS)
    found = ()
    for i in tl.static_range(COUNT):
        if SIDE.stored == "f4_e2m1":
            values = _f4(words, i)
        else:
            values = _centered(words, shifts, zero, i, BITS, SIDE.stored == "s4" or SIDE.stored == "s8")
        if scales is not None:
            values *= spread(scale_values(scales), WORDS)
        if offsets is not None:
            values += spread(offsets, WORDS)
        found += (values,)
    if COUNT == 8:
        found = (
            tl.join(found[0], found[4]), tl.join(found[1], found[5]),
            tl.join(found[2], found[6]), tl.join(found[3], found[7]),
        )  # fmt: skip
    return tl.join(tl.join(found[0], found[2]), tl.join(found[1], found[3])).reshape((words.shape[0], COUNT * WORDS))
