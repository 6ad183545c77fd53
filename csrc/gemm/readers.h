// A reader takes one format of weights through the loop of dot.h. It converts a vector of them in registers, and adds
// their products to a sum for each row.
//
//   kFormat, Product   what it reads, and how it multiplies
//   Unit, kElements    what one lane loads of a column, and the weights in that
//   kParts             the vectors of a row of x that go with one vector of units
//   prepare(...)       if there are several parts, it writes them: see StreamKernel
//   add<V, Rows>(stream, column, units, at, n, x, sum)
//                      takes n units, the first of which is the column's at-th. x(row, part) loads a part, and
//                      sum(row) is the vector to add to
//
// No reader rounds x or looks at its values, so a row's sums are the same whatever the other rows hold.
#pragma once

#include "gemm/arch.h"

namespace dt::DT_ISA {

// Elements of type T, widened to f32.
template <class T, Type Code>
struct Widened {
  using Product = F32Product;
  using Unit = T;
  static constexpr Format kFormat = plain_format(Code);
  static constexpr int kElements = 1, kParts = 1;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream&, int64_t, const Unit* units, int64_t, Count n, X x, Sum sum) {
    const V weights = load_or_zeros<V>(units, n);
    unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, 0), sum(row)); });
  }
};

// 4-bit codes, turned into f32. A lane loads a word of eight, and the i-th part of x goes with each word's i-th code.
template <class Code>
struct NibblesAsF32 {
  using Tables = NibbleTables<Code>;
  using Product = F32Product;
  using Unit = Word;
  static constexpr Format kFormat = Tables::kFormat;
  static constexpr int kElements = 8, kParts = 8;

  template <class V>
  static void prepare(const float* x, Word* to) noexcept {
    transpose({reinterpret_cast<const char*>(x), kElements * sizeof(float)}, lanes<V>(), kElements, to, lanes<V>());
    unroll<kParts>([&](auto i) DT_LAMBDA {
      constexpr float kInverse = 1 / kWeightFactor<Code, i>;
      [[maybe_unused]] float* part = reinterpret_cast<float*>(to) + i * lanes<V>();
      if constexpr (kInverse != 1) store(part, mul(load<V>(part), kInverse));
    });
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    const uint8_t* zero_points = Tables::zero_points(s, column, block_of_word(at));
    const auto* scale_entries = Tables::scales(s, column, block_of_word(at));
    if constexpr (Rows <= kMostUnscaledRows) {
      with_registers<V, Rows>([&](auto&& unscaled) DT_LAMBDA {
        for_each_weight<V, Code>(units, zero_points, n, [&](int i, V weights) DT_LAMBDA {
          unroll<Rows>([&](int row) DT_LAMBDA {
            unscaled[row] = i ? fma(weights, x(row, i), unscaled[row]) : mul(weights, x(row, i));
          });
        });
        const V scales = load_fourfold<V>(scale_entries, n);
        unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(unscaled[row], scales, sum(row)); });
      });
    } else {
      const V scales = load_fourfold<V>(scale_entries, n);
      for_each_weight<V, Code>(units, zero_points, n, [&](int i, V unscaled) DT_LAMBDA {
        const V weights = mul(unscaled, scales);
        unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, i), sum(row)); });
      });
    }
  }
};

// One of kGeneralFormats, turned into f32. A lane loads a word of codes, which lies within one block.
template <class Code, Format Which>
struct AnyBlocks {
  using Product = F32Product;
  using Unit = Word;
  static constexpr Format kFormat = Which;
  static constexpr int kWordBits = kIsNibble<Code> ? 3 : 2, kElements = 1 << kWordBits, kParts = kElements;
  static constexpr Shift kShift = general_format(Which)->shift;

  template <class V>
  static void prepare(const float* x, Word* to) noexcept {
    transpose({reinterpret_cast<const char*>(x), kElements * sizeof(float)}, lanes<V>(), kElements, to, lanes<V>());
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    const auto entries = [&](const Lines& table) DT_LAMBDA {
      const auto* line = reinterpret_cast<const float*>(table.data + column * table.stride);
      return load_shared<V>(line, at, s.block_bits - kWordBits, n);
    };
    // The next columns' codes, which the driver's short runs of columns would leave to the hardware.
    if (kPrefetches) prefetch(reinterpret_cast<const char*>(units) + s.columns * s.weights.codes.stride);
    const IntsLike<V> words = load_or_zeros<IntsLike<V>>(units, n);
    const V scales = entries(s.weights.scales);
    [[maybe_unused]] V shifts = scales, unscaled = scales;
    if constexpr (kShift == Shift::zero_points) shifts = entries(s.weights.zero_points);
    if constexpr (kShift == Shift::offsets) shifts = entries(s.weights.offsets);
    constexpr bool kScalesLast = Rows == 1 && kShift != Shift::offsets;
    for_each_code(words, [&](int i, V weights) DT_LAMBDA {
      if constexpr (kShift == Shift::zero_points) weights = sub(weights, shifts);
      if constexpr (kScalesLast) {
        unscaled = i ? fma(weights, x(0, i), unscaled) : mul(weights, x(0, i));
      } else {
        if constexpr (kShift == Shift::offsets) weights = fma(weights, scales, shifts);
        if constexpr (kShift != Shift::offsets) weights = mul(weights, scales);
        unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, i), sum(row)); });
      }
    });
    if constexpr (kScalesLast) sum(0) = fma(unscaled, scales, sum(0));
  }

 private:
  template <class Words, class Visit>
  static DT_INLINE void for_each_code(Words words, Visit visit) {
    if constexpr (kIsNibble<Code>) {
      unroll<8>([&](auto i) DT_LAMBDA { visit(i, nibble<Code, i>(words)); });
    } else if constexpr (std::is_integral_v<Code>) {
      unroll<4>([&](int i) DT_LAMBDA { visit(i, to_floats(shift_right_signed(shift_left(words, 24 - 8 * i), 24))); });
    } else {
      for_each_e4m3(words, visit);
    }
  }
};

}  // namespace dt::DT_ISA
