// The products' part of AVX2. gemm/arch.h says what each name is for.
#pragma once

#include "gemm/arch/e4m3_x86.h"
#include "gemm/arch/x86.h"

namespace dt::DT_ISA {

using Tiles = TypeList<TileShapes<1, 12>, TileShapes<2, 2, 4, 6>>;
inline constexpr int kStreamSums = 8;
using StreamRows = std::integer_sequence<int, 1, 2, 4>;
using DotProducts = TypeList<>;
using MatrixProducts = TypeList<>;
using DotReaders = TypeList<>;
using OneRowReaders = TypeList<E4M3Runs>;
using AxpyProducts = TypeList<>;

template <class Code, int I>
DT_INLINE F32s nibble(S32s words) {
  if constexpr (std::is_same_v<Code, F4>) {
    // The table holds each index where the shifted code will cancel it, leaving only the sign.
    const S32s lowest = shift_right(words, 4 * I);
    const S32s marked = as_ints(load<F32s>(kValues<F4>)) ^ shift_left(S32s{0, 1, 2, 3, 4, 5, 6, 7}, 28);
    return as_floats(S32s(_mm256_permutevar8x32_epi32(__m256i(marked), __m256i(lowest))) ^ shift_left(lowest, 28));
  } else {
    return integer_nibble<Code, I>(words);
  }
}

// 2^24 times the I-th signed byte of each lane. Moving it to the top takes one instruction, and extending its sign two.
template <int I>
DT_INLINE F32s raised_byte(S32s bytes) {
  if constexpr (I == 0) return to_floats(shift_left(bytes, 24));
  if constexpr (I == 3) return to_floats(bytes & int32_t(0xff000000));
  return to_floats(look_up_bytes(bytes, constant_lanes([](int i) { return (i % 4 * 4 + I) << 24 | 0x808080; })));
}

// Twice the values of f4 are whole numbers, which fit in bytes.
DT_INLINE S32s doubled_f4_bytes(S32s words, int parity) {
  static constexpr auto kTable = [] {
    std::array<int8_t, sizeof(S32s)> bytes{};
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = 2 * kValues<F4>[i % 16];
    return bytes;
  }();
  return look_up_bytes(load<S32s>(reinterpret_cast<const Word*>(kTable.data())), codes_as_bytes(words, parity));
}

template <class Code, int I>
inline constexpr float kWeightFactor = std::is_same_v<Code, F4> ? 0x1p25f : 0x1p24f;

template <class V, class Code, class Count, class Visit>
DT_INLINE void for_each_weight(const Word* at, const uint8_t* zero_points, Count n, Visit visit) {
  constexpr bool kIsU4 = std::is_same_v<Code, U4>;
  S32s words = load<S32s>(at, n);
  hold_in_register(words);
  if (kIsU4 && !are_nibbles(zero_points, n)) {
    return for_each_centered_float(words, zero_points, n,
                                   [&](auto i, F32s weights) DT_LAMBDA { visit(i, weights * kWeightFactor<U4, i>); });
  }
  unroll<2>([&](int parity) DT_LAMBDA {
    const S32s bytes =
        kIsU4 ? centered_bytes(words, parity, in_every_byte(zero_points, n)) : doubled_f4_bytes(words, parity);
    unroll<4>([&](auto i) DT_LAMBDA { visit(2 * i + parity, raised_byte<i>(bytes)); });
  });
}

}  // namespace dt::DT_ISA
