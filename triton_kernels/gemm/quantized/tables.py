"""Scales and zero points, from memory to the words that decode.py takes.

The cache serves one line at a time, and a thread's columns lie in many. So entries are not loaded by the threads that
need them, but along K, a whole span ahead. They are prepared once, and handed over through shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.codes import e4m3_values, e8m0_values
from ...common.elementary import ROUNDER
from ..gluon_internals import as_plain_words
from ..ordered import ROUND
from ..rounding import FRACTION
from . import pairs
from .decode import shift_for
from .layouts import across, along_rows, own_words, weight_columns


@gluon.constexpr_function
def _load_into_word(bits):
    """L2 takes the whole line, which holds the entries of the next spans."""
    return f"ld.global.L2::128B.u{bits} $0, [$1];"


@gluon.jit
def look_up(table, strides, group, columns, entries, BLOCK: gl.constexpr, COUNT: gl.constexpr):
    """COUNT neighbouring entries in a whole word. The compiler would pack narrower ones, and so wait for them."""
    offsets = (columns.to(gl.uint32) // BLOCK.outer) * strides.outer + entries.to(gl.uint32) * strides.inner
    pointers = table + group.to(gl.int64) * strides.group + offsets.to(gl.uint32)
    LOAD: gl.constexpr = _load_into_word(COUNT * table.dtype.element_ty.primitive_bitwidth)
    return gl.inline_asm_elementwise(LOAD, "=r,l", [pointers], gl.uint32, False, 1)


@gluon.jit
def values_of(bits, TYPE: gl.constexpr):
    """The entry in a word's low bits, as f32."""
    if TYPE == "f32":
        values = bits.to(gl.float32, bitcast=True)
    elif TYPE == "bf16":
        values = (bits << 16).to(gl.float32, bitcast=True)
    elif TYPE == "f16":
        values = bits.to(gl.uint16).to(gl.float16, bitcast=True).to(gl.float32)
    elif TYPE == "e8m0":
        values = e8m0_values(bits & 0xFF)
    elif TYPE == "f8_e4m3":
        CODE: gl.constexpr = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; cvt.rn.f16x2.e4m3x2 $0, low; }"
        values = values_of(gl.inline_asm_elementwise(CODE, "=r,r", [bits], gl.uint32, True, 1), "f16")
    elif TYPE == "f8_e4m3 as bytes":
        values = e4m3_values(bits)
    elif TYPE == "s8":
        values = gl.inline_asm_elementwise("cvt.rn.f32.s8 $0, $1;", "=r,r", [bits], gl.float32, True, 1)
    else:  # As the low bits of 2^23, which spares a slow conversion.
        values = (bits & 0xFF | 0x4B000000).to(gl.float32, bitcast=True) - 2.0**23
    return values


@gluon.jit
def _request(table, strides, where, BLOCK: gl.constexpr, R: gl.constexpr):
    """The entries of two neighbouring blocks. Past the end of K any will do, as those depths meet zeros."""
    group, columns, depths, last = where
    first = gl.minimum(depths, last) // BLOCK.inner
    if BLOCK.inner % (2 * R.depth) == 0:
        found = (look_up(table, strides, group, columns, first, BLOCK, 1),)
    elif R.has_twins:
        found = (look_up(table, strides, group, columns, first >> 1 << 1, BLOCK, 2),)
    else:
        second = gl.minimum(depths + R.depth, last) // BLOCK.inner
        found = (
            look_up(table, strides, group, columns, first, BLOCK, 1),
            look_up(table, strides, group, columns, second, BLOCK, 1),
        )
    return found


@gluon.jit
def request_entries(t, s, place, k, W: gl.constexpr, C: gl.constexpr):
    """Those of each table that is read along the way, for the span from depth k."""
    R: gl.constexpr = W.reader
    B: gl.constexpr = C.weights
    LANES: gl.constexpr = W.span // (2 * R.depth)
    LAYOUT: gl.constexpr = along_rows(LANES, 1, C.warps)
    w, strides = t.weights, s.weights
    # With this in the way, addresses are worked out for each span anew, and take no registers meanwhile.
    column = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [place.column], gl.int32, False, 1)
    depths = (k + across(LANES, LAYOUT) * (2 * R.depth)).to(gl.uint32)
    where = place.group, weight_columns(s, column, LAYOUT, W, C), depths, gl.cast(s.dense_size - 1, gl.uint32)
    return (
        () if R.scales == "" else _request(w.scales, strides.scales, where, B.scale_block, R),
        () if R.zero_points == "" else _request(w.zero_points, strides.zero_points, where, B.zero_block, R),
        () if R.second_scales == "" else _request(w.second_scales, strides.further[0], where, B.second_block, R),
        () if R.float_offsets == "" else _request(w.float_offsets, strides.further[1], where, B.offset_block, R),
        () if R.offset_scales == "" else _request(w.offset_scales, strides.further[2], where, B.offset_scale_block, R),
    )


@gluon.jit
def _values(found, TYPE: gl.constexpr, ABSENT: gl.constexpr, BLOCK: gl.constexpr, R: gl.constexpr):
    """What `_request` gave, as f32, with an element for each block."""
    if TYPE == "":
        values = ABSENT
    else:
        second = found[len(found) - 1]
        if len(found) == 1 and BLOCK.inner == R.depth:
            second >>= 16 if TYPE == "bf16" or TYPE == "f16" else 8
        values = gl.join(values_of(found[0], TYPE), values_of(second, TYPE))
        values = values.reshape((second.shape[0], 2 * second.shape[1]))
    return values


@gluon.jit
def _rough_inverse(x):
    """Within an ulp, and infinite for a subnormal."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, True, 1)


@gluon.jit
def _for_floats(scales, zero_points, offsets, R: gl.constexpr, TYPE: gl.constexpr):
    """Words of two of TYPE: the scale and what to add to a field, then perhaps the scale's rest and the offset."""
    if R.float_offsets != "":
        # Whole steps of the offset become a zero point, which is subtracted exactly. Little is left to be rounded.
        nearest = gl.fma(-offsets, _rough_inverse(scales), ROUNDER)
        zero_points = gl.minimum(gl.maximum(nearest, ROUNDER + R.least), ROUNDER + R.greatest) - ROUNDER
        offsets = gl.fma(zero_points, scales, offsets)
    scales *= R.gain / R.final_gain
    words = (pairs.pack(scales, shift_for(zero_points, R, TYPE), TYPE),)
    if R.has_long_scales:
        words += (pairs.pack(scales - pairs.upper(words[0], TYPE), offsets, TYPE),)
    return words


@gluon.jit
def _for_bytes(scales, zero_points, units):
    """For 4-bit codes that are rounded to s8: words of two s16, a factor and an addend.

    16 * code * factor + addend is 256 times the s8, plus a half for rounding.
    """
    factors = gl.fma(scales, _rough_inverse(units) * FRACTION, ROUNDER)
    addends = gl.fma(gl.fma(factors, -16.0, 16.0 * ROUNDER), zero_points, ROUNDER + 128.0)
    return (pairs.pick_bytes(addends.to(gl.int32, bitcast=True), factors.to(gl.int32, bitcast=True), 0x5410),)


@gluon.jit
def prepared(values, R: gl.constexpr, TYPE: gl.constexpr):
    """An entry's R.words words, from its value in each table."""
    scales, zero_points, second_scales, offsets, offset_scales = values
    if TYPE.primitive_bitwidth == 16:
        words = _for_floats(scales * second_scales, zero_points, offsets * offset_scales, R, TYPE)
    elif R.bits == 4:
        words = _for_bytes(scales, zero_points, second_scales)
    else:
        words = (scales.to(gl.int32, bitcast=True),)
    return words


@gluon.jit
def entry_buffers(W: gl.constexpr, C: gl.constexpr):
    """One for each word of a prepared entry."""
    buffers = ()
    for _ in gl.static_range(W.reader.words):
        buffers += (
            gl.allocate_shared_memory(
                gl.int32,
                [W.span // C.depth, C.width, C.depth // W.reader.depth],
                gl.SwizzledSharedLayout(1, 1, 1, [1, 0]),
            ),
        )
    return buffers


@gluon.jit
def _share_entries(buffers, requested, W: gl.constexpr, C: gl.constexpr):
    R: gl.constexpr = W.reader
    B: gl.constexpr = C.weights
    if R.words > 0:
        values = (
            _values(requested[0], R.scales, 1.0, B.scale_block, R),
            _values(requested[1], R.zero_points, 0.0, B.zero_block, R),
            _values(requested[2], R.second_scales, 1.0, B.second_block, R),
            _values(requested[3], R.float_offsets, 0.0, B.offset_block, R),
            _values(requested[4], R.offset_scales, 1.0, B.offset_scale_block, R),
        )
        words = prepared(values, R, C.operand)
        STEPS: gl.constexpr = W.span // C.depth
        COUNT: gl.constexpr = C.depth // R.depth
        for i in gl.static_range(R.words):
            by_step = words[i].reshape((C.width, STEPS, COUNT)).permute((1, 0, 2)).reshape((STEPS * C.width, COUNT))
            as_plain_words(buffers[i], STEPS * C.width, COUNT).store(by_step)


@gluon.jit
def start_span(t, s, place, buffers, requested, k, k_end, W: gl.constexpr, C: gl.constexpr):
    """Share the entries of the span from depth k. It gives those that are requested from then on."""
    _share_entries(buffers, requested, W, C)
    if k + W.span < k_end:
        requested = request_entries(t, s, place, k + W.span, W, C)
    return requested


@gluon.jit
def own_entries(buffers, step, C: gl.constexpr):
    """For each of an entry's words, those of each block of a thread's runs, in a step of the span."""
    found = ()
    for i in gl.static_range(len(buffers)):
        found += (own_words(buffers[i].index(step), C.depth // ROUND, C),)
    return found
