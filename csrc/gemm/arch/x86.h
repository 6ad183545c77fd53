// What AVX2 and AVX-512 share. gemm/arch.h says what each name is for.
#pragma once

#include <array>

#include "gemm/arch/fixed.h"

namespace dt::DT_ISA {

inline constexpr bool kAnyStripStride = true;

// Bytes widened to 16 bits, as the products of bytes themselves would saturate.
struct IntegerProduct : ProductOf<int32_t> {
  using Element = int16_t;
  static constexpr Type kElement = Type::s16, kWeightElement = kElement;

  template <class W>
  static DT_INLINE S32s add_product(S32s sums, W weights, S32s x) {
    S32s products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(splat<S32s>(weights)), "v"(x));
    return sums;
  }
};

// The table entries that go with n lanes, one for every four, in the low bytes of an integer.
template <class T, class Count>
DT_INLINE auto read_entries(const T* table, [[maybe_unused]] Count n) {
  std::conditional_t<sizeof(T) * kLanes == 32, int64_t, int32_t> entries = 0;
  if constexpr (kIsAll<Count>) std::memcpy(&entries, table, kLanes / 4 * sizeof(T));
  if constexpr (!kIsAll<Count>) std::memcpy(&entries, table, n / 4 * sizeof(T));
  return entries;
}

// The bytes of each lane in the i-th 16 bytes are those of `entries` that First + i * Step names. 0x80 names a zero.
template <uint32_t First, uint32_t Step, class Entries>
DT_INLINE S32s spread_entries(Entries entries) {
  typedef Entries Everywhere __attribute__((vector_size(sizeof(S32s))));
  return look_up_bytes(S32s(entries + Everywhere{}), constant_lanes([](int i) { return First + i / 4 * Step; }));
}

template <class V, class T, class Count>
DT_INLINE F32s load_fourfold(const T* table, Count n) {
  const auto entries = read_entries(reinterpret_cast<const BitsOf<T>*>(table), n);
  if constexpr (std::is_same_v<T, BF16>) {  // It goes straight to the top of its lane.
    return as_floats(spread_entries<0x01008080, 0x02020000>(entries));
  } else if constexpr (std::is_integral_v<T>) {
    return to_floats(spread_entries<0x80808000, 1>(entries));
  } else {
    return Codec<T>::decode(spread_entries<0x80808000, 1>(entries));
  }
}

using ByteRuns = TypeList<ByteRun<32 / kLanes>, ByteRun<16 / kLanes>>;

// Moved into the bits of an f16, an e4m3 code stands for a 256th of its value, and there is an instruction to widen
// that.
template <>
inline constexpr float kByteFactor<E4M3> = 256;

template <class V, int Vectors, class Count, class Visit>
DT_INLINE void for_each_byte(const E4M3* codes, Count n, Visit visit) {
  if constexpr (kIsAll<Count> && Vectors * kLanes == 32) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)), ones = _mm256_set1_epi8(-1);
    if (!DT_RARELY(_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes | _mm256_set1_epi8(-128), ones)))) {  // No NaN.
      unroll<2>([&](int half) DT_LAMBDA {
        const __m256i words = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes) + half));
        const __m256i moved = _mm256_slli_epi16(words, 7) & _mm256_set1_epi16(int16_t(0xbf80));
#if DT_AVX512
        visit(half, F32s(_mm512_cvtph_ps(moved)));
#else
        visit(2 * half, F32s(_mm256_cvtph_ps(_mm256_castsi256_si128(moved))));
        visit(2 * half + 1, F32s(_mm256_cvtph_ps(_mm256_extracti128_si256(moved, 1))));
#endif
      });
      return;
    }
  }
  widen_bytes<V, Vectors>(codes, n, [&](int i, F32s values) DT_LAMBDA { visit(i, values / kByteFactor<E4M3>); });
}

// Each lane's even codes or its odd ones, a byte for each.
DT_INLINE S32s codes_as_bytes(S32s words, int parity) { return shift_right(words, 4 * parity) & 0x0f0f0f0f; }

// Whether these zero points are themselves 4-bit numbers. Those that dt.quantize chooses always are.
template <class Count>
DT_INLINE bool are_nibbles(const uint8_t* zero_points, Count n) {
  return __builtin_expect(!(read_entries(zero_points, n) & 0xf0f0f0f0), true);
}

// Each zero point in all the bytes of four lanes.
template <class Count>
DT_INLINE S32s in_every_byte(const uint8_t* zero_points, Count n) {
  return spread_entries<0, 0x01010101>(read_entries(zero_points, n));
}

// u4 codes less zero points of up to 16, each in all the bytes of its lanes, as signed bytes.
DT_INLINE S32s centered_bytes(S32s words, int parity, S32s zero_bytes) {
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(S32s))));
  return S32s(Bytes(codes_as_bytes(words, parity)) - Bytes(zero_bytes));
}

// The slower way, for any zero points: visit(i, weights) with each lane's i-th u4 code less its zero point.
template <class Count, class Visit>
DT_INLINE void for_each_centered_float(S32s words, const uint8_t* zero_points, Count n, Visit visit) {
  const F32s zeros = load_fourfold<F32s>(zero_points, n);
  unroll<8>([&](auto i) DT_LAMBDA { visit(i, integer_nibble<U4, i>(words) - zeros); });
}

}  // namespace dt::DT_ISA
