"""Stored codes, scales and zero points to the values that the multipliers take.

A tile is [outer, inner], with 4-bit codes paired along `inner`. Its scales and zero points are [outer, runs], each
for one of `runs` equal stretches of `inner`.
"""

import triton
import triton.language as tl

from ..common.codes import e8m0_values, f4_values
from ..common.convert import widen


@triton.jit
def scale_values(stored):
    """Scales as f32. Unsigned bytes are e8m0."""
    return e8m0_values(stored) if stored.dtype.is_uint8() else widen(stored)


@triton.jit
def spread(entries, WIDTH: tl.constexpr):
    OUTER: tl.constexpr = entries.shape[0]
    RUNS: tl.constexpr = entries.shape[1]
    return entries[:, :, None].broadcast_to((OUTER, RUNS, WIDTH // RUNS)).reshape((OUTER, WIDTH))


@triton.jit
def _interleave(even, odd):
    return tl.join(even, odd).reshape((even.shape[0], 2 * even.shape[1]))


@triton.jit
def _for_each_code(entries, BYTES: tl.constexpr, PAIRED: tl.constexpr):
    """Made the way that the codes are, where it can be, so that both have one layout."""
    if PAIRED and entries.shape[1] <= BYTES:
        result = _interleave(spread(entries, BYTES), spread(entries, BYTES))
    else:
        result = spread(entries, 2 * BYTES if PAIRED else BYTES)
    return result


@triton.jit
def _nibble_values(nibbles, TYPE: tl.constexpr):
    if TYPE == "f4_e2m1":
        values = f4_values(nibbles)
    else:  # As the low bits of 2^23, which spares a slow conversion.
        BIAS: tl.constexpr = 8 if TYPE == "s4" else 0
        values = (nibbles ^ (0x4B000000 + BIAS)).to(tl.float32, bitcast=True) - (2.0**23 + BIAS)
    return values


@triton.jit
def _in_f32(codes, entries, SIDE: tl.constexpr):
    if SIDE.paired:
        pairs = codes.to(tl.int32)
        values = _interleave(_nibble_values(pairs & 15, SIDE.stored), _nibble_values(pairs >> 4 & 15, SIDE.stored))
    else:
        values = widen(codes)
    SCALED: tl.constexpr = SIDE.scaled == "decode"
    if len(entries) > SCALED:
        values -= _for_each_code(entries[0], codes.shape[1], SIDE.paired)
    if SCALED:
        values *= _for_each_code(entries[len(entries) - 1], codes.shape[1], SIDE.paired)
    return values


@triton.jit
def _apart(codes, DROP: tl.constexpr):
    """For four bytes in a register: each one's two codes in a word's halves, the odd code moved down by DROP bits."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 even, odd;
        and.b32 even, $4, 0x0F0F0F0F;
        and.b32 odd, $4, 0xF0F0F0F0;
        shr.b32 odd, odd, $5;
        prmt.b32 $0, even, odd, 0x8480;
        prmt.b32 $1, even, odd, 0x8581;
        prmt.b32 $2, even, odd, 0x8682;
        prmt.b32 $3, even, odd, 0x8783;
        }""",
        "=r,=r,=r,=r,r,r,r,r,r", [codes, DROP], tl.int32, True, 4,
    )  # fmt: skip


@triton.jit
def _scale_and_shift(scales, zero_points):
    """A word with two bf16: the scale in its high half, and in its low half what to add to a code before scaling.

    `_nibbles_to_bf16` gets u4 codes as code / 64. So the scale is multiplied by 64 (0x4280), and the zero point, whose
    bits read as a bf16 are the subnormal number z * 2^-133, by -2^127 (0xFF00), which gives -z / 64.
    """
    word = scale_values(scales).to(tl.int32, bitcast=True) & -0x10000
    if zero_points is not None:
        word = tl.inline_asm_elementwise(
            "{ .reg .b32 by; mov.b32 by, 0x4280FF00; fma.rn.bf16x2 $0, $1, by, $2; }",
            "=r,r,r", [word | zero_points.to(tl.int32), 0], tl.int32, True, 1,
        )  # fmt: skip
    return word


@triton.jit
def _nibbles_to_bf16(codes, entries, TYPE: tl.constexpr):
    """A byte's two codes are decoded together, as the halves of one word: (half * UNITS + shift) * scale."""
    if TYPE == "f4_e2m1":
        # Times 0x1040 puts two copies of a code in its half. The mask, 0x81C0 twice, keeps the sign of one and the
        # magnitude of the other, and that bf16 is the value times 2^-126.
        #     0000 0000 0000 seem  ->  seem 00se em00 0000  ->  s000 000e em00 0000
        words = (_apart(codes, 4) * 0x1040) & -0x7E3F7E40
        UNITS: tl.constexpr = 0x7E807E80
    else:
        # Left where they lie, the codes are the subnormal numbers even * 2^-133 and odd * 2^-129. The largest power of
        # two, 2^127, makes the first code / 64, and 2^123 does the same for the second.
        words = _apart(codes, 0)
        UNITS: tl.constexpr = 0x7D007F00
    even, odd = tl.inline_asm_elementwise(
        """{
        .reg .b16 shift, scale;
        .reg .b32 shifts, scales, zeros, values;
        mov.b32 {shift, scale}, $4;
        mov.b32 shifts, {shift, shift};
        mov.b32 scales, {scale, scale};
        mov.b32 zeros, 0x80008000;
        fma.rn.bf16x2 values, $2, $3, shifts;
        fma.rn.bf16x2 values, values, scales, zeros;
        mov.b32 {$0, $1}, values;
        }""",
        "=h,=h,r,r,r", [words, UNITS, spread(entries, codes.shape[1])], (tl.bfloat16, tl.bfloat16), True, 1,
    )  # fmt: skip
    return _interleave(even, odd)


@triton.jit
def _s8_to_bf16(codes):
    """(128 + the low seven bits) - (128, or 256 if the sign is set), two at a time."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 t, low, sign, minus;
        cvt.u32.u16 t, $1;
        prmt.b32 t, t, 0, 0x4140;
        lop3.b32 low, t, 0x007F007F, 0x43004300, 0xEA;
        lop3.b32 sign, t, 0x00800080, 0x43004300, 0xEA;
        mov.b32 minus, 0xBF80BF80;
        fma.rn.bf16x2 $0, sign, minus, low;
        }""",
        "=r,h", [codes], tl.bfloat16, True, 2,
    )  # fmt: skip


@triton.jit
def prepare(scales, zero_points, SIDE: tl.constexpr):
    """Stored entries as `decode` takes them: a tuple of 32-bit blocks. Either may be None."""
    if SIDE.decoder == "nibbles_to_bf16":
        entries = (_scale_and_shift(scales, zero_points),)
    else:
        entries = () if zero_points is None else (zero_points.to(tl.float32),)
        if scales is not None:
            entries += (scale_values(scales),)
    return entries


@triton.jit
def decode(codes, entries, SIDE: tl.constexpr, OPERAND: tl.constexpr):
    """scales * (codes - zero_points) as OPERAND."""
    if SIDE.decoder == "none":
        values = codes
    elif SIDE.decoder == "u8_to_s8":  # Less 128, which the product makes up for.
        values = (codes ^ 0x80).to(tl.int8, bitcast=True)
    elif SIDE.decoder == "s8_to_bf16":
        values = _s8_to_bf16(codes)
    elif SIDE.decoder == "nibbles_to_bf16":
        values = _nibbles_to_bf16(codes, entries[0], SIDE.stored)
    else:
        values = _in_f32(codes, entries, SIDE).to(OPERAND)
    return values
