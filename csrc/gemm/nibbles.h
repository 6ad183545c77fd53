// The values of 4-bit codes.
#pragma once

#include "gemm/registers.h"

namespace dt::DT_ISA {

// clang-format off
template <class Code> inline constexpr float kValues[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
template <> inline constexpr float kValues<S4>[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
template <> inline constexpr float kValues<F4>[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.f, -.5, -1, -1.5, -2, -3, -4, -6};
// clang-format on

template <class Code>
inline constexpr bool kIsNibble = std::is_same_v<Code, U4> || std::is_same_v<Code, S4> || std::is_same_v<Code, F4>;

#if DT_RVV
// Each lane's I-th f4 code at the foot of f32's range, where subnormal codes are subnormal too. RISC-V has no mode that
// flushes those.
template <int I, class Words>
DT_INLINE auto lowered_f4(Words words) {
  const Words spread = shift_right_signed(I == 7 ? words : shift_left(words, 28 - 4 * I), 6);
  return as_floats(bit_and(spread, int32_t(0x81c00000)));
}
#endif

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
    return mul(lowered_f4<I>(words), 0x1p126f);
#else
    // Read as normal numbers, the two subnormal codes give 0.5 and 0.75: 2x - 1 mends them, and exceeds the others.
    const Words highest = shift_left(words, 28 - 4 * I);
    const auto normal = as_floats(add(bit_and(shift_right(highest, 6), 7 << 22), 0x3f000000));
    return copysign(min(normal, fma(normal, 2.0f, -1.0f)), as_floats(highest));
#endif
  }
#endif
}

// What unshifted_nibble() multiplies a value by.
template <class Code, int I>
inline constexpr float kUnshifted = std::is_same_v<Code, U4>&& I < 7 ? 1 << 4 * I : 1;
#if DT_RVV
template <int I>
inline constexpr float kUnshifted<F4, I> = 0x1p-126f;
#endif

// nibble(), less the steps that only scale it.
template <class Code, int I, class Words>
DT_INLINE auto unshifted_nibble(Words words) {
  if constexpr (kUnshifted<Code, I> == 1) {
    return nibble<Code, I>(words);
  } else if constexpr (std::is_same_v<Code, U4>) {
    return to_floats(bit_and(words, 15 << 4 * I));
  } else {
#if DT_RVV
    return lowered_f4<I>(words);
#endif
  }
}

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
  // Every 16 bytes of a register get all the entries, and pick their own. A bf16 goes straight to its lane's top.
  using Entries = std::conditional_t<sizeof(T) * kLanes == 32, int64_t, int32_t>;
  Entries entries = 0;
  if constexpr (kIsAll<Count>) std::memcpy(&entries, bits, kLanes / 4 * sizeof(T));
  if constexpr (!kIsAll<Count>) std::memcpy(&entries, bits, n / 4 * sizeof(T));
  S32s picks;
  unroll<kLanes>([&](int i)
                     DT_LAMBDA { picks[i] = sizeof(T) == 2 ? 0x01008080 + i / 4 * 0x02020000 : 0x80808000 + i / 4; });
  typedef Entries Everywhere __attribute__((vector_size(sizeof(S32s))));
  codes = look_up_bytes(S32s(entries + Everywhere{}), picks);
  if constexpr (std::is_same_v<T, BF16>) return as_floats(codes);
#else
  int64_t count = kLanes;
  if constexpr (!kIsAll<Count>) count = n;
  unroll<kLanes>([&](int i) DT_LAMBDA { codes[i] = i < count ? bits[i / 4] : 0; });
#endif
  if constexpr (std::is_integral_v<T>) return to_floats(codes);
  if constexpr (!std::is_integral_v<T>) return Codec<T>::decode(codes);
}

}  // namespace dt::DT_ISA
