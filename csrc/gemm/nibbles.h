// The values of 4-bit codes.
#pragma once

#include "simd/simd.h"

namespace dt::DT_ISA {

// clang-format off
struct U4 { static constexpr float kValues[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; };
struct S4 { static constexpr float kValues[] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1}; };
struct F4 { static constexpr float kValues[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.f, -.5, -1, -1.5, -2, -3, -4, -6}; };
// clang-format on

template <class Code>
inline constexpr bool kIsNibble = std::is_same_v<Code, U4> || std::is_same_v<Code, S4> || std::is_same_v<Code, F4>;

// The value of each lane's I-th nibble.
template <class Code, int I, class Words>
DT_INLINE auto nibble(Words words) {
  [[maybe_unused]] const Words lowest = I ? shift_right(words, 4 * I) : words;
#if DT_AVX512
  return F32s(_mm512_permutexvar_ps(__m512i(lowest), load<F32s>(Code::kValues)));
#else
  if constexpr (std::is_same_v<Code, U4>) {
    return to_floats(I == 7 ? lowest : bit_and(lowest, 15));
  } else if constexpr (std::is_same_v<Code, S4>) {
    return to_floats(shift_right_signed(shift_left(words, 28 - 4 * I), 28));
  } else {
#if DT_AVX2
    // The table holds each index where the shifted code will cancel it, leaving only the sign.
    const S32s marked = as_ints(load<F32s>(F4::kValues)) ^ shift_left(S32s{0, 1, 2, 3, 4, 5, 6, 7}, 28);
    return as_floats(S32s(_mm256_permutevar8x32_epi32(__m256i(marked), __m256i(lowest))) ^ shift_left(lowest, 28));
#else
    // Read as normal numbers, the two subnormal codes give 0.5 and 0.75: 2x - 1 mends them, and exceeds the others.
    const Words highest = shift_left(words, 28 - 4 * I);
    const auto normal = as_floats(add(bit_and(shift_right(highest, 6), 7 << 22), 0x3f000000));
    return copysign(min(normal, fma(normal, 2.0f, -1.0f)), as_floats(highest));
#endif
  }
#endif
}

// Lane i is table[i >> shift]. A whole vector of the table is read.
template <class V>
DT_INLINE V repeat_entries(const float* table, int shift) {
#if DT_RVV
  const auto indices = __riscv_vsrl(__riscv_vid_v_u32m4(lanes<V>()), shift, lanes<V>());
  return __riscv_vrgather(load<V>(table), indices, lanes<V>());
#elif DT_AVX512
  const S32s indices = S32s{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} >> shift;
  return _mm512_permutexvar_ps(__m512i(indices), load<V>(table));
#elif DT_AVX2
  return _mm256_permutevar8x32_ps(load<V>(table), __m256i(S32s{0, 1, 2, 3, 4, 5, 6, 7} >> shift));
#else
  return V{table[0], table[1 >> shift], table[2 >> shift], table[3 >> shift]};
#endif
}

}  // namespace dt::DT_ISA
