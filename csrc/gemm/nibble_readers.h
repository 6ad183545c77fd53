// How a dot product reads 4-bit columns: see Widening, in kernels_stream.cpp, for what a reader is.
//
// A lane holds a word of 8 codes, so x comes in runs of 8 vectors, of which the i-th goes with each word's i-th code.
// prepare() turns such a run, in place, into the kParts vectors that add() takes.
//
// No reader rounds x, or looks at its values. A row's sums are thus the same whatever the other rows hold.
#pragma once

#include <array>

#include "gemm/kernels.h"
#include "gemm/nibbles.h"
#include "gemm/products.h"

namespace dt::DT_ISA {

// A column's entries in a table, from that of the given block on.
template <class T>
DT_INLINE const T* entries(const Lines& table, int64_t column, int64_t block) {
  constexpr int64_t kAheadBytes = 512;
  const T* first = reinterpret_cast<const T*>(table.data + column * table.stride) + block;
  if (kPrefetches) prefetch(reinterpret_cast<const char*>(first) + kAheadBytes);
  return first;
}

template <class Code>
struct NibbleReader {
  using Product = Singles;
  using Unit = Word;
  using Scale = std::conditional_t<std::is_same_v<Code, U4>, BF16, E8M0>;
  static constexpr bool kZeroPoints = std::is_same_v<Code, U4>;
  static constexpr int kElements = 8;

  template <class V, class Count>
  static DT_INLINE V scales(const Stream& s, int64_t column, int64_t at, Count n) {
    return load_fourfold<V>(entries<Scale>(s.scales, column, at >> 2), n);
  }

  static DT_INLINE const uint8_t* zero_points(const Stream& s, int64_t column, int64_t at) {
    return kZeroPoints ? entries<uint8_t>(s.zero_points, column, at >> 2) : nullptr;
  }
};

// Turns codes into f32.
template <class Code>
struct Dequantizing : NibbleReader<Code> {
  using Base = NibbleReader<Code>;
  static constexpr int kParts = 8;

  template <class V>
  static void prepare(float* run) noexcept {
    unroll<kParts>([&](auto i) DT_LAMBDA {
      constexpr float kInverse = 1 / kWeightFactor<Code, i>;
      if constexpr (kInverse != 1) store(run + i * lanes<V>(), mul(load<V>(run + i * lanes<V>()), kInverse));
    });
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    const uint8_t* zero_points = Base::zero_points(s, column, at);
    if constexpr (Rows <= kMostUnscaledRows) {
      with_registers<V, Rows>([&](auto&& unscaled) DT_LAMBDA {
        for_each_weight<V, Code>(units, zero_points, n, [&](int i, V weights) DT_LAMBDA {
          unroll<Rows>([&](int row) DT_LAMBDA {
            unscaled[row] = i ? fma(weights, x(row, i), unscaled[row]) : mul(weights, x(row, i));
          });
        });
        const V scales = Base::template scales<V>(s, column, at, n);
        unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(unscaled[row], scales, sum(row)); });
      });
    } else {
      const V scales = Base::template scales<V>(s, column, at, n);
      for_each_weight<V, Code>(units, zero_points, n, [&](int i, V unscaled) DT_LAMBDA {
        const V weights = mul(unscaled, scales);
        unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, i), sum(row)); });
      });
    }
  }

 private:
  // Scaling a row's eight products together takes a register for each row, and saves scaling each weight.
#if DT_RVV
  static constexpr int kMostUnscaledRows = 1;
#else
  static constexpr int kMostUnscaledRows = 4;
#endif
};

#if DT_AVX512

// Turns codes into pairs of bf16, for an x of bf16 values. The i-th pair of a word is its codes i and i + 4.
template <class Code>
struct Pairing : NibbleReader<Code> {
  using Base = NibbleReader<Code>;
  static constexpr int kParts = 4;

  template <class>
  static void prepare(float* run) noexcept {
    unroll<kParts>([&](int i) DT_LAMBDA {
      store(run + i * kLanes, pair_of(load<F32s>(run + i * kLanes), load<F32s>(run + (i + 4) * kLanes)));
    });
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    S32s words = load<S32s>(units, n);
    hold_in_register(words);
    const uint8_t* zero_points = Base::zero_points(s, column, at);
    F32s pairs[kParts];
    if constexpr (!Base::kZeroPoints) {
      unroll<kParts>([&](int i) DT_LAMBDA { pairs[i] = look_up(shift_right(words, 4 * i)); });
    } else if (DT_RARELY(!are_nibbles(zero_points, n))) {
      F32s weights[8];
      for_each_weight_in_floats<Code>(words, zero_points, n, [&](int i, F32s each) DT_LAMBDA { weights[i] = each; });
      unroll<kParts>([&](int i) DT_LAMBDA { pairs[i] = pair_of(weights[i], weights[i + 4]); });
    } else {
      unroll<kParts>([&](int i) DT_LAMBDA {
        pairs[i] = look_up(shift_right(signed_bytes<Code>(words, i % 2, zero_points, n), i / 2 * 8));
      });
    }
    const F32s scales = Base::template scales<F32s>(s, column, at, n);
    unroll<Rows>([&](int row) DT_LAMBDA {
      F32s unscaled{};
      unroll<kParts>([&](int i) DT_LAMBDA { unscaled = BF16Pairs::add_product(unscaled, pairs[i], x(row, i)); });
      sum(row) = fma(unscaled, scales, sum(row));
    });
  }

 private:
  // Of floats that bf16 holds exactly.
  static DT_INLINE F32s pair_of(F32s low, F32s high) {
    return as_floats(shift_right(as_ints(low), 16) | as_ints(high));
  }

  // The bf16 that the five low bits of each 16 stand for.
  static DT_INLINE F32s look_up(S32s indices) {
    static constexpr auto kTable = [] {
      std::array<uint16_t, 32> bits{};
      for (int i = 0; i < 32; ++i) {
        bits[i] = __builtin_bit_cast(uint32_t, Base::kZeroPoints ? kSmallNumbers[i] : kValues<Code>[i % 16]) >> 16;
      }
      return bits;
    }();
    return F32s(_mm512_permutexvar_epi16(__m512i(indices), _mm512_loadu_si512(&kTable)));
  }
};

#endif

}  // namespace dt::DT_ISA
