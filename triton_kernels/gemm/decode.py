"""Stored codes, scales and zero points to the values that the multipliers take. Gluon kernels can call all of this.

A tile is [outer, inner], with 4-bit codes paired along `inner`. Its scales and zero points are [outer, runs], each
for one of `runs` equal stretches of `inner`.
"""

import triton
import triton.language as tl

from ..convert import widen


@triton.jit
def scale_values(stored):
    """Scales as f32. Unsigned bytes are e8m0."""
    if stored.dtype.is_uint8():
        bits = tl.maximum(stored.to(tl.int32) << 23, 0x00400000)
        values = tl.where(stored == 255, 0x7FC00000, bits).to(tl.float32, bitcast=True)
    else:
        values = widen(stored)
    return values


@triton.jit
def _spread(entries, WIDTH: tl.constexpr):
    OUTER: tl.constexpr = entries.shape[0]
    RUNS: tl.constexpr = entries.shape[1]
    return entries[:, :, None].broadcast_to((OUTER, RUNS, WIDTH // RUNS)).reshape((OUTER, WIDTH))


@triton.jit
def _interleave(even, odd):
    return tl.join(even, odd).reshape((even.shape[0], 2 * even.shape[1]))


@triton.jit
def _nibble_values(nibbles, TYPE: tl.constexpr):
    if TYPE == "f4_e2m1":  # Its bits, moved into an f16, are the value times 2^-14.
        half = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 2.0**14
    else:  # As the low bits of 2^23, which spares a slow conversion.
        BIAS: tl.constexpr = 8 if TYPE == "s4" else 0
        values = (nibbles ^ (0x4B000000 + BIAS)).to(tl.float32, bitcast=True) - (2.0**23 + BIAS)
    return values


@triton.jit
def _in_f32(codes, scales, zero_points, SIDE: tl.constexpr):
    if SIDE.paired:
        pairs = codes.to(tl.int32)
        values = _interleave(_nibble_values(pairs & 15, SIDE.stored), _nibble_values(pairs >> 4, SIDE.stored))
    else:
        values = widen(codes)
    if zero_points is not None:
        values -= _spread(zero_points.to(tl.float32), values.shape[1])
    if scales is not None:
        values *= _spread(scale_values(scales), values.shape[1])
    return values


@triton.jit
def _twice(values):
    """f32 values that bf16 can hold, in both halves of a word."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x3232;", "=r,r", [values], tl.int32, True, 1)


@triton.jit
def _apart(codes):
    """Each byte's two codes at the bottom of a word's two halves, for four bytes that share a register."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 low, high;
        mov.b32 low, $4;
        shr.b32 high, low, 4;
        prmt.b32 $0, low, high, 0x4400;
        prmt.b32 $1, low, high, 0x5511;
        prmt.b32 $2, low, high, 0x6622;
        prmt.b32 $3, low, high, 0x7733;
        }""",
        "=r,=r,=r,=r,r", [codes], tl.int32, True, 4,
    )  # fmt: skip


@triton.jit
def _nibbles_to_bf16(codes, scales, zero_points, TYPE: tl.constexpr, SCATTERED: tl.constexpr):
    """A byte's two codes are decoded together, as the halves of one word."""
    WIDTH: tl.constexpr = codes.shape[1]
    apart = codes.to(tl.int32) * 0x1001 if SCATTERED else _apart(codes)
    if TYPE == "f4_e2m1":  # Sign and magnitude, moved into a bf16, are the value times 2^-126.
        words = ((apart & 0x000F000F) * 0x1040) & -0x7E3F7E40
        FIRST: tl.constexpr = "mov.b32 $0, 0x7E807E80; fma.rn.bf16x2 $0, $1, $0, $2;"
        shift = -0x7FFF8000
    else:  # As the low bits of 128.
        words = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000F000F, 0x43004300, 0xEA;", "=r,r", [apart], tl.int32, True, 1
        )
        FIRST: tl.constexpr = "mov.b32 $0, 0x3F803F80; fma.rn.bf16x2 $0, $1, $0, $2;"
        shift = _spread(_twice(-128.0 - zero_points.to(tl.float32)), WIDTH)
    words = tl.inline_asm_elementwise(FIRST, "=&r,r,r", [words, shift], tl.int32, True, 1)
    even, odd = tl.inline_asm_elementwise(
        "{ .reg .b32 t; mov.b32 t, 0x80008000; fma.rn.bf16x2 t, $2, $3, t; mov.b32 {$0, $1}, t; }",
        "=h,=h,r,r", [words, _spread(_twice(scale_values(scales)), WIDTH)], (tl.bfloat16, tl.bfloat16), True, 1,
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
def decode(codes, scales, zero_points, SIDE: tl.constexpr, OPERAND: tl.constexpr, SCATTERED: tl.constexpr = False):
    """scales * (codes - zero_points) as OPERAND. Either may be None. SCATTERED: a thread's bytes are not neighbours."""
    if SIDE.decoder == "none":
        values = codes
    elif SIDE.decoder == "u8_to_s8":  # Less 128, which the product makes up for.
        values = (codes ^ 0x80).to(tl.int8, bitcast=True)
    elif SIDE.decoder == "s8_to_bf16":
        values = _s8_to_bf16(codes)
    elif SIDE.decoder == "nibbles_to_bf16":
        values = _nibbles_to_bf16(codes, scales, zero_points, SIDE.stored, SCATTERED)
    else:
        values = _in_f32(codes, scales, zero_points, SIDE).to(OPERAND)
    return values
