"""Words of codes to the left operand of a product, two codes to an instruction. Each weight is rounded once.

A chunk takes four registers from each thread's run, in the order of ordered.py.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import pairs


@gluon.jit
def shift_for(zero_points, R: gl.constexpr, TYPE: gl.constexpr):
    """What `_from_integers` must add to a field."""
    return zero_points * (-1.0 / R.gain) + (R.least / R.gain - (0.0 if TYPE.is_bf16() else 1024.0))


@gluon.jit
def _from_integers(fields, shifts, ODD: gl.constexpr, R: gl.constexpr, TYPE: gl.constexpr):
    """(code - zero point) / R.gain, exactly. An ODD field starts at bit 4, and is read where it lies."""
    MASK: gl.constexpr = ((1 << R.bits) - 1) << 4 * ODD
    SIGN: gl.constexpr = -R.least << 4 * ODD
    if TYPE.is_bf16():  # Its bits are the subnormal number code * 2^-133, and 2^127 is the largest power of two.
        values = pairs.fma(pairs.masked(fields, MASK, SIGN), pairs.power_of_two(127 - 4 * ODD, TYPE), shifts, TYPE)
    else:  # It comes on top of 1024, or of 64 once an odd one has been divided by 16.
        shifts = pairs.fma(shifts, pairs.power_of_two(0, TYPE), 0x63806380, TYPE) if ODD else shifts  # Plus 960.
        values = pairs.fma(pairs.masked(fields, MASK, SIGN | 0x6400), pairs.power_of_two(-4 * ODD, TYPE), shifts, TYPE)
    return values


@gluon.jit
def _from_floats(fields, ODD: gl.constexpr, R: gl.constexpr, TYPE: gl.constexpr):
    """A code's magnitude moves to the bottom of TYPE's exponent and the top of its fraction, subnormals included.

    It then lacks the difference of the two biases, which is made up here unless it is R.gain.
    """
    FRACTION: gl.constexpr = 1 if R.bits == 4 else 3
    BIAS: gl.constexpr = 1 if R.bits == 4 else 7
    TOP: gl.constexpr = 1 << (R.bits - 1)
    if R.bits == 4 and TYPE.is_bf16():
        # The product has two copies of a code. The mask keeps the sign of one and the magnitude of the other:
        #     0000 0000 0000 seem  ->  seem 00se em00 0000  ->  s000 000e em00 0000
        words = (fields & (0x000F000F << 4 * ODD)) * (0x1040 >> 4 * ODD) & -0x7E3F7E40
    else:
        sizes = fields & ((TOP - 1) * 0x10001 << 4 * ODD)
        signs = (fields << (16 - R.bits - 4 * ODD)) & -0x7FFF8000
        words = signs | sizes << (TYPE.fp_mantissa_width - FRACTION - 4 * ODD)
        if R.bits == 8:  # e4m3's greatest magnitude is NaN.
            words |= ((sizes + 0x10001) & 0x800080) * 0xFF
    return words if R.gain > 1.0 else pairs.multiply(words, pairs.power_of_two(TYPE.exponent_bias - BIAS, TYPE), TYPE)


@gluon.jit
def decode_pair(fields, entry, ODD: gl.constexpr, R: gl.constexpr, TYPE: gl.constexpr):
    """`entry` has pairs of scales and of shifts, and then perhaps of the scales' rests and of offsets."""
    values = _from_floats(fields, ODD, R, TYPE) if R.is_float else _from_integers(fields, entry[1], ODD, R, TYPE)
    if R.has_long_scales:
        values = pairs.fma(values, entry[0], pairs.fma(values, entry[2], entry[3], TYPE), TYPE)
    elif R.scales != "":
        values = pairs.multiply(values, entry[0], TYPE)
    return values


@gluon.jit
def _pair(words, entries, INDEX: gl.constexpr, PLACE: gl.constexpr, R: gl.constexpr, TYPE: gl.constexpr):
    """Codes PLACE and PLACE + 4 of the eight that a thread has of a chunk."""
    ODD: gl.constexpr = PLACE % 2 if R.bits == 4 else 0
    BLOCK: gl.constexpr = 8 * INDEX // R.depth
    if R.bits == 4:
        fields = words[INDEX] >> (PLACE // 2 * 8)
    else:
        fields = pairs.pick_bytes(words[2 * INDEX], words[2 * INDEX + 1], 0x400 + PLACE * 0x101)
    own = ()
    for i in gl.static_range(R.words):
        own += pairs.spread(entries[i][BLOCK])
    if R.words == 0:
        shift = gl.full_like(fields, shift_for(0.0, R, TYPE), dtype=gl.float32)
        own = 0, pairs.pack(shift, shift, TYPE)
    return pairs.halves(decode_pair(fields, own, ODD, R, TYPE), TYPE)


@gluon.jit
def _quad(words, entries, PLACE: gl.constexpr, R: gl.constexpr, TYPE: gl.constexpr):
    """A thread's four codes as bytes, by their PLACE in the step. Those of 4 bits are scaled in 16, and cut to 8."""
    if R.bits == 8:
        word = words[PLACE]
    else:
        entry = entries[0][4 * PLACE // R.depth]
        factors, addends = entry >> 16, pairs.pick_bytes(entry, 0, 0x1010)
        fields = words[PLACE // 2] >> (PLACE % 2 * 8)
        even = pairs.masked(fields, 0x0F, 0) * pairs.opaque(factors * 16) + addends
        odd = pairs.masked(fields, 0xF0, 0) * factors + addends
        word = pairs.pick_bytes(even, odd, 0x7351)
    return pairs.quarters(word, TYPE)


@gluon.jit
def decode_chunk(fetched, INDEX: gl.constexpr, LAYOUT: gl.constexpr, R: gl.constexpr, TYPE: gl.constexpr):
    """From the words of each thread's runs in a step, and their entries."""
    words, entries = fetched
    found = ()
    for i in gl.static_range(4):
        if TYPE.primitive_bitwidth == 16:
            found += (_pair(words, entries, INDEX, i, R, TYPE),)
        else:
            found += (_quad(words, entries, 4 * INDEX + i, R, TYPE),)
    by_register = gl.join(gl.join(found[0], found[1]), gl.join(found[2], found[3]))
    values = by_register.permute((0, 4, 3, 1, 2)).reshape((by_register.shape[0], 16 * by_register.shape[2]))
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)
