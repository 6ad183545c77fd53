// How a dot product reads 4-bit columns: see Widening, in kernels_stream.cpp, for what a reader is.
//
// A lane holds a word of 8 codes, so x comes in runs of 8 vectors, of which the i-th goes with each word's i-th code.
// prepare() turns such a run, in place, into the kParts vectors that add() takes. It does for x once what would
// otherwise be done for every column.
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

// The bits of the largest magnitude in each lane of a run. Compared as integers, NaN is the largest of all.
template <class V>
DT_INLINE auto largest_of(const float* run, int vectors) {
  auto largest = splat<IntsLike<V>>(0);
  for (int i = 0; i < vectors; ++i) largest = max(largest, as_ints(abs(load<V>(run + i * lanes<V>()))));
  return largest;
}

// Whether such a run can be rescaled, and zero points taken off its sums, with no overflow, underflow or inf - inf.
template <class Bits>
DT_INLINE bool is_moderate(Bits largest) {
  const auto tiny = both(gt(largest, 0), lt(largest, (127 - 64) << 23));
  return reduce_add(select(either(tiny, ge(largest, (127 + 30) << 23)), 1.0f, as_floats(splat<Bits>(0)))) == 0;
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

  template <class V, class Count>
  static DT_INLINE V zero_points(const Stream& s, int64_t column, int64_t at, Count n) {
    return load_fourfold<V>(entries<uint8_t>(s.zero_points, column, at >> 2), n);
  }
};

// For several rows, which share the cost of each weight's true value.
template <class Code>
struct Dequantizing : NibbleReader<Code> {
  using Base = NibbleReader<Code>;
  static constexpr int kParts = 8;

  template <class V>
  static bool prepare(float*) noexcept {
    return true;
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    auto words = load<IntsLike<V>>(units, n);
    hold_in_register(words);
    V zeros = splat<V>(0);
    if constexpr (Base::kZeroPoints) zeros = Base::template zero_points<V>(s, column, at, n);
    const V scales = Base::template scales<V>(s, column, at, n);
    unroll<8>([&](auto i) DT_LAMBDA {
      V weights = nibble<Code, i>(words);
      if constexpr (Base::kZeroPoints) weights = sub(weights, zeros);
      weights = mul(weights, scales);
      unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, i), sum(row)); });
    });
  }
};

// For one row. Codes stay where they lie in their word, and x makes up for that. Its last part is minus its total.
template <class Code>
struct Masking : NibbleReader<Code> {
  using Base = NibbleReader<Code>;
  static constexpr int kParts = 8 + Base::kZeroPoints;

  // What the products are short of, where x cannot make up for all of it.
  static constexpr float kRest = kUnshifted<Code, 0> < 1 ? 0x1p30f : 1;

  template <class V>
  static bool prepare(float* run) noexcept {
    if (!is_moderate(largest_of<V>(run, 8))) return false;
    V total = splat<V>(0);
    unroll<8>([&](auto i) DT_LAMBDA {
      const V x = load<V>(run + i * lanes<V>());
      store(run + i * lanes<V>(), mul(x, 1 / (kUnshifted<Code, i> * kRest)));
      total = sub(total, x);
    });
    if constexpr (Base::kZeroPoints) store(run + 8 * lanes<V>(), total);
    return true;
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    static_assert(Rows == 1);
    auto words = load<IntsLike<V>>(units, n);
    hold_in_register(words);
    V unscaled = mul(unshifted_nibble<Code, 0>(words), x(0, 0));
    unroll<7>([&](auto i) DT_LAMBDA { unscaled = fma(unshifted_nibble<Code, i + 1>(words), x(0, i + 1), unscaled); });
    if constexpr (Base::kZeroPoints) unscaled = fma(Base::template zero_points<V>(s, column, at, n), x(0, 8), unscaled);
    if constexpr (kRest != 1) unscaled = mul(unscaled, kRest);
    sum(0) = fma(unscaled, Base::template scales<V>(s, column, at, n), sum(0));
  }
};

#if DT_AVX512

// For an x of bf16 values. Each 16 bits of a word look up a code. Parts: four pairs of x, and minus its total.
template <class Code>
struct Pairing : NibbleReader<Code> {
  using Base = NibbleReader<Code>;
  static constexpr int kParts = 4 + Base::kZeroPoints;

  template <class>
  static bool prepare(float* run) noexcept {
    if (!is_moderate(largest_of<F32s>(run, 8))) return false;
    F32s total{};
    unroll<4>([&](int i) DT_LAMBDA {
      const F32s low = load<F32s>(run + i * kLanes), high = load<F32s>(run + (i + 4) * kLanes);
      store(run + i * kLanes, as_floats(shift_right(as_ints(low), 16) | as_ints(high)));
      total -= low + high;
    });
    store(run + 4 * kLanes, total);
    return true;
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    static constexpr auto kTable = [] {
      std::array<uint16_t, 32> bits{};
      for (int i = 0; i < 32; ++i) bits[i] = __builtin_bit_cast(uint32_t, kValues<Code>[i % 16]) >> 16;
      return bits;
    }();
    S32s words = load<S32s>(units, n);
    hold_in_register(words);
    F32s weights[4], zeros{};
    unroll<4>([&](int i) DT_LAMBDA {
      weights[i] = F32s(_mm512_permutexvar_epi16(__m512i(shift_right(words, 4 * i)), _mm512_loadu_si512(&kTable)));
    });
    if constexpr (Base::kZeroPoints) zeros = Base::template zero_points<F32s>(s, column, at, n);
    const F32s scales = Base::template scales<F32s>(s, column, at, n);
    unroll<Rows>([&](int row) DT_LAMBDA {
      F32s unscaled{};
      unroll<4>([&](int i) DT_LAMBDA { unscaled = BF16Pairs::add_product(unscaled, weights[i], x(row, i)); });
      if constexpr (Base::kZeroPoints) unscaled = fma(zeros, x(row, 4), unscaled);
      sum(row) = fma(unscaled, scales, sum(row));
    });
  }
};

#endif

}  // namespace dt::DT_ISA
