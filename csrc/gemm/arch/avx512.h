// The products' part of AVX-512. gemm/arch.h says what each name is for.
//
// Its dot products are spelled in assembly, so that one build serves the CPUs with and without them.
#pragma once

#include <algorithm>

#include "base/isa.h"
#include "gemm/arch/amx.h"
#include "gemm/arch/e4m3_x86.h"
#include "gemm/arch/pairs_avx512.h"
#include "gemm/arch/x86.h"

namespace dt::DT_ISA {

using Tiles = TypeList<TileShapes<1, 12>, TileShapes<2, 12>, TileShapes<3, 8>, TileShapes<4, 2, 4, 6>>;
inline constexpr int kStreamSums = 24;
using StreamRows = std::integer_sequence<int, 1, 2, 4, 8, 12>;

DT_INLINE int32_t reduce_add(S32s a) { return _mm512_reduce_add_epi32(__m512i(a)); }

// VNNI multiplies unsigned bytes by signed ones, so the weights are offset by 128.
struct ByteQuads : ProductOf<int32_t> {
  using Element = int8_t;
  static constexpr Type kElement = Type::s8, kWeightElement = Type::u8;

  static bool pays() { return cpu_has("avx512_vnni"); }

  template <class W>
  static DT_INLINE S32s add_product(S32s sums, W weights, S32s x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(splat<S32s>(weights)), "v"(x));
    return sums;
  }

  static void compensate(Word* sums, int64_t count, const int8_t* x, int64_t depth) noexcept {
    __m512i totals{};  // Of x + 128, which the sum of absolute differences can take, and of 128 in the masked bytes.
    for (int64_t k = 0; k < depth; k += 64) {
      const __m512i bytes = _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, std::min<int64_t>(depth - k, 64)), x + k);
      totals += _mm512_sad_epu8(bytes ^ _mm512_set1_epi8(-128), __m512i{});
    }
    const auto excess = static_cast<Word>(128 * (_mm512_reduce_add_epi64(totals) - 128 * round_up(depth, 64)));
    for_each_vector<S32s>(
        count, [&](int64_t j, auto n) DT_LAMBDA { store(sums + j, sub(load<S32s>(sums + j, n), excess), n); });
  }
};

using DotProducts = TypeList<BF16Pairs, ByteQuads>;
using MatrixProducts = TypeList<amx::Product<BF16, Type::bf16>, amx::Product<int8_t, Type::s8>>;
using OneRowReaders = TypeList<E4M3Runs>;
using AxpyProducts = TypeList<BF16Pairs>;

template <class Count>
DT_INLINE void store_values(BF16* to, F32s values, Count n) {
  _mm256_mask_storeu_epi16(to, first_lanes(n), _mm512_castsi512_si256(to_bf16(values, values)));
}

template <class Count>
DT_INLINE void store_pairs(BF16* to, F32s even, F32s odd, Count n) {
  store(reinterpret_cast<Word*>(to), as_ints(pairs_of(even, odd)), n);
}

template <class Code, int I>
DT_INLINE F32s nibble(S32s words) {
  return _mm512_permutexvar_ps(__m512i(shift_right(words, 4 * I)), load<F32s>(kValues<Code>));
}

// Stores value() of each of kScaleBlock codes. With 4 bits, it is cheaper to work out all sixteen and look them up.
template <class Code, class Value>
DT_INLINE void decode_block(const Code* codes, BF16* to, Value value) {
  if constexpr (kIsNibble<Code>) {
    const F32s table = value(load<F32s>(kValues<Code>));
    const S32s bytes = load<S32s>(reinterpret_cast<const uint8_t*>(codes));
    const __m512i values = _mm512_permutexvar_epi16(__m512i(bytes | shift_left(bytes, 12)), to_bf16(table, table));
    store(reinterpret_cast<Word*>(to), S32s(values));
  } else {
    store(reinterpret_cast<Word*>(to), S32s(to_bf16(value(load<F32s>(codes)), value(load<F32s>(codes + kLanes)))));
  }
}

template <class Code, int I>
inline constexpr float kWeightFactor = 1;

template <class V, class Code, class Count, class Visit>
DT_INLINE void for_each_weight(const Word* at, [[maybe_unused]] const uint8_t* zero_points, Count n, Visit visit) {
  S32s words = load<S32s>(at, n);
  hold_in_register(words);
  if constexpr (std::is_same_v<Code, U4>) {
    if (!are_nibbles(zero_points, n)) return for_each_centered_float(words, zero_points, n, visit);
    const F32s low = load<F32s>(kSmallNumbers.data()), high = load<F32s>(kSmallNumbers.data() + kLanes);
    unroll<2>([&](int parity) DT_LAMBDA {
      const S32s bytes = centered_bytes(words, parity, in_every_byte(zero_points, n));
      unroll<4>([&](int i) DT_LAMBDA {
        visit(2 * i + parity, F32s(_mm512_permutex2var_ps(low, __m512i(shift_right(bytes, 8 * i)), high)));
      });
    });
  } else {
    unroll<8>([&](auto i) DT_LAMBDA { visit(i, nibble<Code, i>(words)); });
  }
}

// The reader of weights that a dot product takes as they are, or with their signs flipped.
template <class Dot>
struct Unconverted {
  using Product = Dot;
  using Unit = Word;
  static constexpr Format kFormat = plain_format(Dot::kElement);
  static constexpr int kElements = sizeof(Word) / sizeof(typename Dot::Element), kParts = 1;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream&, int64_t, const Unit* units, int64_t, Count n, X x, Sum sum) {
    const V weights = V(load<S32s>(units, n) ^ Word(Dot::kWeightElement == Type::u8 ? 0x80808080 : 0));
    unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = Dot::add_product(sum(row), weights, x(row, 0)); });
  }
};

using DotReaders = TypeList<Unconverted<BF16Pairs>, Unconverted<ByteQuads>, NibblesAsBF16<U4, TablesInPlace<U4>>,
                            NibblesAsBF16<F4, TablesInPlace<F4>>, NibblesAsBF16<U4, WidenedTables<Format::scaled_u4>>,
                            NibblesAsBF16<F4, WidenedTables<Format::scaled_f4>>, E4M3AsBF16>;

}  // namespace dt::DT_ISA
