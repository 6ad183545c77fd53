// The products' part of the portable layer. gemm/arch.h says what each name is for.
#pragma once

#include "gemm/arch/fixed.h"

namespace dt::DT_ISA {

#if defined(__riscv)  // With no vector unit, each lane takes a scalar register.
using Tiles = TypeList<TileShapes<1, 2, 4>>;
inline constexpr int kStreamSums = 4;
#else
using Tiles = TypeList<TileShapes<1, 12>, TileShapes<2, 2, 4, 6>>;
inline constexpr int kStreamSums = 8;
#endif

#if defined(__x86_64__)
inline constexpr bool kAnyStripStride = true;
#else
inline constexpr bool kAnyStripStride = false;
#endif

using StreamRows = std::integer_sequence<int, 1, 2, 4>;
using ByteRuns = TypeList<ByteRun<4>>;
using DotProducts = TypeList<>;
using MatrixProducts = TypeList<>;
using DotReaders = TypeList<>;
using OneRowReaders = TypeList<>;
using AxpyProducts = TypeList<>;

struct IntegerProduct : ProductOf<int32_t> {
  using Element = int32_t;
  static constexpr Type kElement = Type::s32, kWeightElement = kElement;

  template <class W>
  static DT_INLINE S32s add_product(S32s sums, W weights, S32s x) {
    return add(sums, mul(x, weights));
  }
};

template <class Code, int I>
DT_INLINE F32s nibble(S32s words) {
  if constexpr (std::is_same_v<Code, F4>) {
    // Read as normal numbers, the two subnormal codes give 0.5 and 0.75: 2x - 1 mends them, and exceeds the others.
    const S32s highest = shift_left(words, 28 - 4 * I);
    const F32s normal = as_floats(add(bit_and(shift_right(highest, 6), 7 << 22), 0x3f000000));
    return copysign(min(normal, fma(normal, 2.0f, -1.0f)), as_floats(highest));
  } else {
    return integer_nibble<Code, I>(words);
  }
}

template <class V, class T, class Count>
DT_INLINE F32s load_fourfold(const T* entries, Count) {
  static_assert(kLanes == 4);
  const S32s bits = splat<S32s>(*reinterpret_cast<const BitsOf<T>*>(entries));
  if constexpr (std::is_integral_v<T>) return to_floats(bits);
  if constexpr (!std::is_integral_v<T>) return Codec<T>::decode(bits);
}

template <class Code, int I>
inline constexpr float kWeightFactor = 1;

template <class V, class Code, class Count, class Visit>
DT_INLINE void for_each_weight(const Word* at, [[maybe_unused]] const uint8_t* zero_points, Count n, Visit visit) {
  const S32s words = load<S32s>(at, n);
  F32s zeros{};
  if constexpr (std::is_same_v<Code, U4>) zeros = load_fourfold<F32s>(zero_points, n);
  unroll<8>([&](auto i) DT_LAMBDA { visit(i, nibble<Code, i>(words) - zeros); });
}

}  // namespace dt::DT_ISA
