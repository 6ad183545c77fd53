// The values of 4-bit codes.
#pragma once

#include <array>

#include "gemm/kernels.h"
#include "gemm/registers.h"

namespace dt::DT_ISA {

// clang-format off
template <class Code> inline constexpr float kValues[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
template <> inline constexpr float kValues<S4>[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
template <> inline constexpr float kValues<F4>[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.f, -.5, -1, -1.5, -2, -3, -4, -6};
// clang-format on

template <class Code>
inline constexpr bool kIsNibble = std::is_same_v<Code, U4> || std::is_same_v<Code, S4> || std::is_same_v<Code, F4>;

// Twice the values of f4, which are whole numbers. They repeat for each 16 bytes of the widest register.
inline constexpr auto kDoubledF4 = [] {
  std::array<int8_t, 64> bytes{};
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = 2 * kValues<F4>[i % 16];
  return bytes;
}();

// The value of each lane's I-th nibble.
template <class Code, int I, class Words>
DT_INLINE auto nibble(Words words) {
  [[maybe_unused]] const Words lowest = I ? shift_right(words, 4 * I) : words;
#if DT_AVX512
  return F32s(_mm512_permutexvar_ps(__m512i(lowest), load<F32s>(kValues<Code>)));
#else
  if constexpr (std::is_same_v<Code, U4>) {
    return to_floats(I == 7 ? lowest : bit_and(lowest, 15));
  } else if constexpr (std::is_same_v<Code, S4>) {
    return to_floats(shift_right_signed(shift_left(words, 28 - 4 * I), 28));
  } else {
#if DT_AVX2
    // The table holds each index where the shifted code will cancel it, leaving only the sign.
    const S32s marked = as_ints(load<F32s>(kValues<F4>)) ^ shift_left(S32s{0, 1, 2, 3, 4, 5, 6, 7}, 28);
    return as_floats(S32s(_mm256_permutevar8x32_epi32(__m256i(marked), __m256i(lowest))) ^ shift_left(lowest, 28));
#elif DT_RVV
    // At the foot of f32's range the subnormal codes are subnormal too. RISC-V has no mode that flushes those.
    const Words spread = shift_right_signed(I == 7 ? words : shift_left(words, 28 - 4 * I), 6);
    return mul(as_floats(bit_and(spread, int32_t(0x81c00000))), 0x1p126f);
#else
    // Read as normal numbers, the two subnormal codes give 0.5 and 0.75: 2x - 1 mends them, and exceeds the others.
    const Words highest = shift_left(words, 28 - 4 * I);
    const auto normal = as_floats(add(bit_and(shift_right(highest, 6), 7 << 22), 0x3f000000));
    return copysign(min(normal, fma(normal, 2.0f, -1.0f)), as_floats(highest));
#endif
  }
#endif
}

#if DT_AVX2 || DT_AVX512

// The table entries that go with so many lanes, one for every four, in the low bytes of an integer.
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
  const S32s picks = constant_lanes([](int i) { return First + i / 4 * Step; });
  typedef Entries Everywhere __attribute__((vector_size(sizeof(S32s))));
  return look_up_bytes(S32s(entries + Everywhere{}), picks);
}

#endif

// Each of the entries at `table` as a float, in four lanes running. So many lanes are wanted, and the rest are finite.
template <class V, class T, class Count>
DT_INLINE V load_fourfold(const T* table, [[maybe_unused]] Count n) {
  const auto* bits = reinterpret_cast<const BitsOf<T>*>(table);
  auto codes = splat<IntsLike<V>>(0);
#if DT_RVV
  // A gather takes time by the square of its registers, so it comes before the widening.
  const size_t count = length<V>(n);
  const auto indices = __riscv_vsrl(__riscv_vid_v_u16m2(lanes<V>()), 2, lanes<V>());
  if constexpr (sizeof(T) == 1) {
    const auto repeated = __riscv_vrgatherei16(__riscv_vle8_v_u8m1(bits, count / 4), indices, count);
    codes = GroupOf<V>::as_ints(__riscv_vzext_vf4(repeated, count));
  } else {
    const auto repeated = __riscv_vrgather(__riscv_vle16_v_u16m2(bits, count / 4), indices, count);
    codes = GroupOf<V>::as_ints(__riscv_vzext_vf2(repeated, count));
  }
  if constexpr (!kIsAll<Count>) codes = keep_first(codes, n);
#elif DT_AVX2 || DT_AVX512
  // A bf16 goes straight to the top of its lane.
  if constexpr (std::is_same_v<T, BF16>)
    return as_floats(spread_entries<0x01008080, 0x02020000>(read_entries(bits, n)));
  codes = spread_entries<0x80808000, 1>(read_entries(bits, n));
#else
  int64_t count = kLanes;
  if constexpr (!kIsAll<Count>) count = n;
  unroll<kLanes>([&](int i) DT_LAMBDA { codes[i] = i < count ? bits[i / 4] : 0; });
#endif
  if constexpr (std::is_integral_v<T>) return to_floats(codes);
  if constexpr (!std::is_integral_v<T>) return Codec<T>::decode(codes);
}

// for_each_weight<V, Code>(words, zero_points, n, visit) reads n words of eight codes, one to a lane, at any address.
// It calls visit(i, weights) for each i below 8, where weights is kWeightFactor<Code, i> times the value of each lane's
// i-th code less its zero point. That is exact, so a weight of zero gives a product of zero however large the
// activation. Only u4 has zero points, one for every four lanes.

#if DT_RVV

// A u4 code is masked where it lies in its word, which saves a shift.
template <class Code, int I>
inline constexpr float kWeightFactor = (std::is_same_v<Code, U4> && I < 7) ? 1 << 4 * I : 1;

template <class V, class Code, class Count, class Visit>
DT_INLINE void for_each_weight(const Word* at, [[maybe_unused]] const uint8_t* zero_points, Count n, Visit visit) {
  // Loaded as bytes, since some boards fault on a wider element that is not aligned.
  const auto bytes = __riscv_vle8_v_i8m4(reinterpret_cast<const int8_t*>(at), sizeof(Word) * length<V>(n));
  const IntsLike<V> words = __riscv_vreinterpret_i32m4(bytes);
  if constexpr (std::is_same_v<Code, U4>) {
    const V zeros = load_fourfold<V>(zero_points, n);
    unroll<8>([&](auto i) DT_LAMBDA {
      const V codes = i < 7 ? to_floats(bit_and(words, 15u << 4 * i)) : nibble<U4, 7>(words);
      visit(i, fma(zeros, -kWeightFactor<U4, i>, codes));
    });
  } else {
    unroll<8>([&](auto i) DT_LAMBDA { visit(i, nibble<Code, i>(words)); });
  }
}

#else

#if DT_AVX2
template <class Code, int I>
inline constexpr float kWeightFactor = std::is_same_v<Code, F4> ? 0x1p25f : 0x1p24f;
#else
template <class Code, int I>
inline constexpr float kWeightFactor = 1;
#endif

template <class Code, class Count, class Visit>
DT_INLINE void for_each_weight_in_floats(S32s words, [[maybe_unused]] const uint8_t* zero_points, Count n,
                                         Visit visit) {
  F32s zeros{};
  if constexpr (std::is_same_v<Code, U4>) zeros = load_fourfold<F32s>(zero_points, n);
  unroll<8>([&](auto i) DT_LAMBDA { visit(i, (nibble<Code, i>(words) - zeros) * kWeightFactor<Code, i>); });
}

#if DT_AVX2 || DT_AVX512

// Whether all of these zero points are themselves 4-bit numbers, as those of the int4 scheme are.
template <class Count>
DT_INLINE bool are_nibbles(const uint8_t* zero_points, Count n) {
  return !(read_entries(zero_points, n) & 0xf0f0f0f0);
}

// A signed byte for each of the even codes, or each of the odd ones: its value less its zero point, or for f4 twice its
// value.
template <class Code, class Count>
DT_INLINE S32s signed_bytes(S32s words, int parity, [[maybe_unused]] const uint8_t* zero_points, Count n) {
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(S32s))));
  const S32s codes = shift_right(words, 4 * parity) & 0x0f0f0f0f;
  if constexpr (std::is_same_v<Code, U4>) {
    return S32s(Bytes(codes) - Bytes(spread_entries<0, 0x01010101>(read_entries(zero_points, n))));
  } else {
    return look_up_bytes(load<S32s>(reinterpret_cast<const Word*>(kDoubledF4.data())), codes);
  }
}

#endif

#if DT_AVX512

// The numbers from -16 to 15, each at the index that its five low bits give.
inline constexpr auto kSmallNumbers = [] {
  std::array<float, 32> numbers{};
  for (int i = 0; i < 32; ++i) numbers[i] = i < 16 ? i : i - 32;
  return numbers;
}();

// The I-th byte of each lane, which is one of kSmallNumbers.
template <int I>
DT_INLINE F32s byte_as_float(S32s bytes) {
  const float* table = kSmallNumbers.data();
  return _mm512_permutex2var_ps(load<F32s>(table), __m512i(shift_right(bytes, 8 * I)), load<F32s>(table + kLanes));
}

#elif DT_AVX2

// 2^24 times the I-th byte of each lane. Moving it to the top takes one instruction, and extending its sign two.
template <int I>
DT_INLINE F32s byte_as_float(S32s bytes) {
  if constexpr (I == 0) return to_floats(shift_left(bytes, 24));
  if constexpr (I == 3) return to_floats(bytes & int32_t(0xff000000));
  return to_floats(look_up_bytes(bytes, (S32s{0, 4, 8, 12, 0, 4, 8, 12} + I) << 24 | 0x808080));
}

#endif

template <class V, class Code, class Count, class Visit>
DT_INLINE void for_each_weight(const Word* at, const uint8_t* zero_points, Count n, Visit visit) {
  S32s words = load<S32s>(at, n);
  hold_in_register(words);
#if DT_AVX2 || DT_AVX512
  // AVX-512 looks an f4 code up as a float in one instruction.
  if (__builtin_expect(std::is_same_v<Code, U4> ? are_nibbles(zero_points, n) : kLanes == 8, true)) {
    return unroll<2>([&](int parity) DT_LAMBDA {
      const S32s bytes = signed_bytes<Code>(words, parity, zero_points, n);
      unroll<4>([&](auto i) DT_LAMBDA { visit(2 * i + parity, byte_as_float<i>(bytes)); });
    });
  }
#endif
  for_each_weight_in_floats<Code>(words, zero_points, n, visit);
}

#endif

}  // namespace dt::DT_ISA
