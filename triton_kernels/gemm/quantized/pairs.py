"""Arithmetic on two 16-bit floats in a 32-bit word, and words taken apart."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _instruction(text, dtype):
    return text.replace("PAIR", "bf16x2" if dtype.is_bf16() else "f16x2")


@gluon.constexpr_function
def power_of_two(exponent, dtype):
    """In both halves."""
    return ((exponent + dtype.exponent_bias) << dtype.fp_mantissa_width) * 0x10001


@gluon.jit
def pack(high, low, TYPE: gl.constexpr):
    """Two f32, rounded."""
    CODE: gl.constexpr = _instruction("cvt.rn.PAIR.f32 $0, $1, $2;", TYPE)
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [high, low], gl.int32, True, 1)


@gluon.jit
def upper(word, TYPE: gl.constexpr):
    """As f32."""
    if TYPE.is_bf16():
        value = (word & -0x10000).to(gl.float32, bitcast=True)
    else:
        value = (word >> 16).to(gl.int16).to(TYPE, bitcast=True).to(gl.float32)
    return value


@gluon.jit
def spread(word):
    """The high and the low half, each in both halves of a word. An instruction can read them so at no cost."""
    CODE: gl.constexpr = (
        "{ .reg .b16 low, high; mov.b32 {low, high}, $2; mov.b32 $0, {high, high}; mov.b32 $1, {low, low}; }"
    )
    return gl.inline_asm_elementwise(CODE, "=r,=r,r", [word], (gl.int32, gl.int32), True, 1)


@gluon.jit
def fma(a, b, c, TYPE: gl.constexpr):
    CODE: gl.constexpr = _instruction("fma.rn.PAIR $0, $1, $2, $3;", TYPE)
    return gl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], gl.int32, True, 1)


@gluon.jit
def multiply(a, b, TYPE: gl.constexpr):
    """sm_80 has no plain product of bf16."""
    return fma(a, b, -0x7FFF8000, TYPE)


@gluon.jit
def pick_bytes(first, second, SELECTOR: gl.constexpr):
    """Each hexadecimal digit names one of the eight bytes."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, SELECTOR], gl.int32, True, 1
    )


@gluon.jit
def masked(word, MASK: gl.constexpr, FLIPS: gl.constexpr):
    """(word & MASK) ^ FLIPS in each half, in one instruction."""
    operands = [word, MASK * 0x10001, FLIPS * 0x10001]
    return gl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", operands, gl.int32, True, 1)


@gluon.jit
def opaque(word):
    """Itself, but the compiler cannot take apart how it was made."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [word], gl.int32, True, 1)


@gluon.jit
def halves(word, TYPE: gl.constexpr):
    """With one more dimension, of two."""
    low, high = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [word], (gl.int16, gl.int16), True, 1)
    return gl.join(low, high).to(TYPE, bitcast=True)


@gluon.jit
def quarters(word, TYPE: gl.constexpr):
    """With one more dimension, of four. The compiler sees that the bytes end up where they were."""
    parts = gl.join(gl.join(word, word >> 16), gl.join(word >> 8, word >> 24)).to(gl.int8).to(TYPE, bitcast=True)
    return parts.reshape((word.shape[0], word.shape[1], 4))


@gluon.jit
def of_halves(low, high):
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], gl.int32, True, 1)
