// The kernels before and after a product: decoding, transposing, quantizing and scaling.
#include <algorithm>

#include "base/isa.h"
#include "gemm/kernels.h"
#include "gemm/nibbles.h"
#include "gemm/registers.h"

namespace dt::DT_ISA {
namespace {

// Bytes as they are, or with the sign of each flipped.
template <int Width, bool Flips>
void copy(Lines from, int64_t lines, int64_t count, const BlockScales&, char* to, int64_t to_stride) noexcept {
  using V = Ints<8>;
  const int64_t bytes = count * Width, words = bytes / sizeof(Word);
  for (int64_t i = 0; i < lines; ++i, to += to_stride) {
    const char* line = from[i];
    for_each_vector<V>(words, [&](int64_t j, auto n) DT_LAMBDA {
      const V given = load<V>(reinterpret_cast<const Word*>(line) + j, n);
      store(reinterpret_cast<Word*>(to) + j, Flips ? bit_xor(given, Word(0x80808080)) : given, n);
    });
    for (int64_t j = words * sizeof(Word); j < bytes; ++j) to[j] = line[j] ^ (Flips ? 0x80 : 0);
  }
}

template <class T, class Element, class V>
void widen(Lines from, int64_t lines, int64_t count, const BlockScales&, char* to, int64_t to_stride) noexcept {
  for (int64_t i = 0; i < lines; ++i, to += to_stride) {
    const auto* line = reinterpret_cast<const T*>(from[i]);
    for_each_vector<V>(count, [&](int64_t j, auto n)
                                  DT_LAMBDA { store(reinterpret_cast<Element*>(to) + j, load<V>(line + j, n), n); });
  }
}

#if DT_RVV

template <class Count>
DT_INLINE void store_pairs(float* to, Floats<2> even, Floats<2> odd, Count n) {
  __riscv_vsseg2e32(to, __riscv_vcreate_v_f32m2x2(even, odd), length<Floats<2>>(n));
}

// Boards run segments of more than four fields an element at a time.
void transpose(Lines from, int64_t lines, int64_t count, Word* to, int64_t to_stride) noexcept {
  using V = Ints<2>;
  int64_t i = 0;
  for (; i + 4 <= lines; i += 4) {
    const Word* four[4];
    unroll<4>([&](auto r) DT_LAMBDA { four[r] = reinterpret_cast<const Word*>(from[i + r]); });
    for_each_vector<V>(count, [&](int64_t j, auto n) DT_LAMBDA {
      const auto segments = __riscv_vcreate_v_i32m2x4(load<V>(four[0] + j, n), load<V>(four[1] + j, n),
                                                      load<V>(four[2] + j, n), load<V>(four[3] + j, n));
      __riscv_vssseg4e32(to + j * to_stride + i, to_stride * sizeof(Word), segments, length<V>(n));
    });
  }
  for (; i < lines; ++i) {
    copy_strided(reinterpret_cast<const uint32_t*>(from[i]), 1, reinterpret_cast<uint32_t*>(to + i), to_stride, count);
  }
}

#else

// The lanes of a and b in turn, from their `Half`th half.
template <int Half, class V, int... I>
DT_INLINE V interleave(V a, V b, std::integer_sequence<int, I...>) {
  return pick_lanes<(Half * kLanes / 2 + I / 2 + I % 2 * kLanes)...>(a, b);
}

template <int Half, class V>
DT_INLINE V interleave(V a, V b) {
  return interleave<Half>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <class Count>
DT_INLINE void store_pairs(float* to, F32s even, F32s odd, Count n) {
  if constexpr (kIsAll<Count>) {
    store(to, interleave<0>(even, odd)), store(to + kLanes, interleave<1>(even, odd));
  } else {
    for (int64_t i = 0; i < n; ++i) to[2 * i] = even[i], to[2 * i + 1] = odd[i];
  }
}

// Interleaving the first half of the lines with the second, once for each bit of kLanes, transposes them.
template <class Count>
DT_INLINE void transpose_square(Lines from, int64_t lines, int64_t at, Count n, Word* to, int64_t to_stride) {
  S32s v[kLanes], next[kLanes];
  unroll<kLanes>([&](auto i) DT_LAMBDA {
    v[i] = i < lines ? load<S32s>(reinterpret_cast<const Word*>(from[i]) + at, n) : S32s{};
  });
  unroll<__builtin_ctz(kLanes)>([&](auto) DT_LAMBDA {
    unroll<kLanes>([&](auto i) DT_LAMBDA { next[i] = interleave<i % 2>(v[i / 2], v[i / 2 + kLanes / 2]); });
    unroll<kLanes>([&](auto i) DT_LAMBDA { v[i] = next[i]; });
  });
  unroll<kLanes>([&](auto j) DT_LAMBDA {
    if constexpr (!kIsAll<Count>) {
      if (j >= n) return;
    }
    store(to + (at + j) * to_stride, v[j]);
  });
}

void transpose(Lines from, int64_t lines, int64_t count, Word* to, int64_t to_stride) noexcept {
  for (int64_t i = 0; i < lines; i += kLanes) {
    for_each_vector<S32s>(count, [&](int64_t at, auto n) DT_LAMBDA {
      transpose_square(from.from(i), lines - i, at, n, to + i, to_stride);
    });
  }
}

#endif

template <class V, class Count>
DT_INLINE void store_values(float* to, V values, Count n) {
  store(to, values, n);
}

#if DT_AVX512

// Only the CPUs that multiply bf16 ask for it, and they can also convert to it.
DT_INLINE __m512i to_bf16(F32s first, F32s second) {
  __m512i both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

template <class Count>
DT_INLINE void store_values(BF16* to, F32s values, Count n) {
  _mm256_mask_storeu_epi16(to, first_lanes(n), _mm512_castsi512_si256(to_bf16(values, values)));
}

template <class Count>
DT_INLINE void store_pairs(BF16* to, F32s even, F32s odd, Count n) {
  const S32s order = S32s{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
  store(reinterpret_cast<Word*>(to), S32s(_mm512_permutexvar_epi16(__m512i(order), to_bf16(even, odd))), n);
}

#endif

// `count` codes from the `at`-th on, each through value().
template <class Code, class Element, class Value>
DT_INLINE void decode_run(const char* line, int64_t at, int64_t count, Element* to, Value value) {
  if constexpr (kIsNibble<Code>) {
    using V = Ints<2>;
    for_each_vector<V>(count / 2, [&](int64_t j, auto n) DT_LAMBDA {
      const V bytes = load<V>(reinterpret_cast<const uint8_t*>(line) + at / 2 + j, n);
      store_pairs(to + at + 2 * j, value(nibble<Code, 0>(bytes)), value(nibble<Code, 1>(bytes)), n);
    });
  } else {
    using V = Floats<4>;
    for_each_vector<V>(count, [&](int64_t j, auto n) DT_LAMBDA {
      store_values(to + at + j, value(load<V>(reinterpret_cast<const Code*>(line) + at + j, n)), n);
    });
  }
}

template <class Code, class Element>
void dequantize(Lines from, int64_t lines, int64_t count, const BlockScales& given, char* to,
                int64_t to_stride) noexcept {
  const BlockScales blocks = given;
  for (int64_t i = 0; i < lines; ++i, to += to_stride) {
    const char* line = from[i];
    auto* values = reinterpret_cast<Element*>(to);
    if (!blocks.scales) {
      decode_run<Code>(line, 0, count, values, [](auto code) DT_LAMBDA { return code; });
      continue;
    }
    for (int64_t at = 0, stop = blocks.block - blocks.phase, entry = i * blocks.stride; at < count; ++entry) {
      const float scale = blocks.scales[entry], zero = blocks.zero_points[entry];
      decode_run<Code>(line, at, std::min(stop, count) - at, values,
                       [&](auto code) DT_LAMBDA { return mul(sub(code, zero), scale); });
      at = stop, stop += blocks.block;
    }
  }
}

template <class Element>
Decode find_dequantizer(Type from) {
  // clang-format off
  switch (from) {
    case Type::s8: return dequantize<int8_t, Element>;
    case Type::u8: return dequantize<uint8_t, Element>;
    case Type::e4m3: return dequantize<E4M3, Element>;
    case Type::e5m2: return dequantize<E5M2, Element>;
    case Type::u4: return dequantize<U4, Element>;
    case Type::s4: return dequantize<S4, Element>;
    case Type::f4: return dequantize<F4, Element>;
    default: return nullptr;
  }
  // clang-format on
}

template <class Element>
Decode find_integers(Type from) {
  return from == Type::s8 ? widen<int8_t, Element, Ints<8>> : widen<uint8_t, Element, Ints<8>>;
}

Decode find_decode(Type from, Type element) {
  if (element == Type::f32) {
    if (from == Type::f32) return copy<4, false>;
    if (from == Type::bf16) return widen<BF16, float, Floats<8>>;
    return from == Type::f16 ? widen<F16, float, Floats<4>> : find_dequantizer<float>(from);
  }
#if DT_AVX512
  if (element == Type::bf16) return from == element ? copy<2, false> : find_dequantizer<BF16>(from);
  if (size_of(element) == 1) return from == element ? copy<1, false> : copy<1, true>;
#endif
  return element == Type::s16 ? find_integers<int16_t>(from) : find_integers<int32_t>(from);
}

template <class Sum>
void scale_row(Word* row, int64_t count, float scale, const float* scales) noexcept {
  using V = Floats<8>;
  for_each_vector<V>(count, [&](int64_t j, auto n) DT_LAMBDA {
    const V scaled = mul(load<V>(reinterpret_cast<const Sum*>(row) + j, n), scale);
    store(reinterpret_cast<float*>(row) + j, scales ? mul(scaled, load<V>(scales + j, n)) : scaled, n);
  });
}

void compensate([[maybe_unused]] Word* row, [[maybe_unused]] int64_t count, [[maybe_unused]] const int8_t* x,
                [[maybe_unused]] int64_t depth) noexcept {
#if DT_AVX512
  __m512i sums{};  // Of x + 128, which the sum of absolute differences can take, and of 128 in the masked bytes.
  for (int64_t k = 0; k < depth; k += 64) {
    const __m512i bytes = _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, std::min<int64_t>(depth - k, 64)), x + k);
    sums += _mm512_sad_epu8(bytes ^ _mm512_set1_epi8(-128), __m512i{});
  }
  const auto excess = static_cast<Word>(128 * (_mm512_reduce_add_epi64(sums) - 128 * round_up(depth, 64)));
  for_each_vector<S32s>(count,
                        [&](int64_t j, auto n) DT_LAMBDA { store(row + j, sub(load<S32s>(row + j, n), excess), n); });
#endif
}

float quantize(const float* row, int64_t count, int8_t* codes) noexcept {
  using V = Floats<4>;
  auto largest = splat<IntsLike<V>>(0);  // Compared as integers, NaN is the largest of all.
  for_each_vector<V>(
      count, [&](int64_t j, auto n) DT_LAMBDA { largest = max(largest, as_ints(abs(load_or_zeros<V>(row + j, n)))); });
#if DT_RVV
  const Word bits = __riscv_vmv_x(__riscv_vredmax(largest, splat<Ints<1>>(0), lanes<V>()));
#else
  Word bits = 0;
  unroll<kLanes>([&](auto i) DT_LAMBDA { bits = std::max(bits, largest[i()]); });
#endif
  const float scale = __builtin_bit_cast(float, bits) / 127, divisor = scale == 0 ? 1 : scale;
  for_each_vector<V>(count,
                     [&](int64_t j, auto n) DT_LAMBDA { store(codes + j, div(load<V>(row + j, n), divisor), n); });
  return scale;
}

float dot(const float* a, const float* b, int64_t count) noexcept {
  using V = Floats<4>;
  V sum = splat<V>(0);
  for_each_vector<V>(count, [&](int64_t j, auto n)
                                DT_LAMBDA { sum = fma(load_or_zeros<V>(a + j, n), load_or_zeros<V>(b + j, n), sum); });
  return reduce_add(sum);
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(PackKernels, {DT_ISA::find_decode, DT_ISA::transpose, DT_ISA::scale_row<float>,
                                DT_ISA::scale_row<int32_t>, DT_ISA::compensate, DT_ISA::quantize, DT_ISA::dot})
}
