// A reader takes one format of weights through the loop of dot.h. It converts a vector of them in registers, and adds
// their products to a sum for each row.
//
//   kFormat, Product   what it reads, and how it multiplies
//   Unit, kElements    what one lane loads of a column, and the weights in that
//   kParts             the vectors of a row of x that go with one vector of units
//   kBlocks            for bytes with tables, how many blocks a vector of units may span
//   prepare(...)       for 4-bit codes, it writes those parts: see StreamKernel
//   add<V, Rows>(stream, column, units, at, n, x, sum)
//                      takes n units, the first of which is the column's at-th. x(row, part) loads a part, and
//                      sum(row) is the vector to add to
//
// No reader rounds x or looks at its values, so a row's sums are the same whatever the other rows hold.
#pragma once

#include <array>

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

// Writes a run of x as eight parts. The i-th goes with each word's i-th code, whose values come times factor(i).
template <class V, class Factor>
DT_INLINE void prepare_for_nibbles(const float* x, Word* to, Factor factor) {
  transpose({reinterpret_cast<const char*>(x), 8 * sizeof(float)}, lanes<V>(), 8, to, lanes<V>());
  unroll<8>([&](auto i) DT_LAMBDA {
    float* part = reinterpret_cast<float*>(to) + i * lanes<V>();
    if (factor(i) != 1) store(part, mul(load<V>(part), 1 / factor(i)));
  });
}

// Adds up each row's products with the weights that for_each(visit) gives in order, and scales them once. The next
// step's products then need not wait for these.
template <class V, int Rows, class ForEach, class Scales, class X, class Sum>
DT_INLINE void add_then_scale(ForEach for_each, Scales load_scales, X x, Sum sum) {
  with_registers<V, Rows>([&](auto&& unscaled) DT_LAMBDA {
    for_each([&](int i, V weights) DT_LAMBDA {
      unroll<Rows>([&](int row) DT_LAMBDA {
        unscaled[row] = i ? fma(weights, x(row, i), unscaled[row]) : mul(weights, x(row, i));
      });
    });
    const V scales = load_scales();
    unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(unscaled[row], scales, sum(row)); });
  });
}

// 4-bit codes, turned into f32. A lane loads a word of eight.
template <class Code>
struct NibblesAsF32 {
  using Tables = NibbleTables<Code>;
  using Product = F32Product;
  using Unit = Word;
  static constexpr Format kFormat = Tables::kFormat;
  static constexpr int kElements = 8, kParts = 8;

  template <class V>
  static void prepare(const float* x, Word* to) noexcept {
    prepare_for_nibbles<V>(x, to, [](auto i) { return kWeightFactor<Code, i>; });
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    const uint8_t* zero_points = Tables::zero_points(s, column, block_of_word(at));
    const auto* scale_entries = Tables::scales(s, column, block_of_word(at));
    if constexpr (Rows <= kMostUnscaledRows) {
      add_then_scale<V, Rows>([&](auto visit) DT_LAMBDA { for_each_weight<V, Code>(units, zero_points, n, visit); },
                              [&]() DT_LAMBDA { return load_fourfold<V>(scale_entries, n); }, x, sum);
    } else {
      const V scales = load_fourfold<V>(scale_entries, n);
      for_each_weight<V, Code>(units, zero_points, n, [&](int i, V unscaled) DT_LAMBDA {
        const V weights = mul(unscaled, scales);
        unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, i), sum(row)); });
      });
    }
  }
};

// 4-bit codes in one of kGeneralFormats, turned into f32. A lane loads a word of eight, which lies within one block.
template <class Code, Format Which>
struct NibbleBlocks {
  using Product = F32Product;
  using Unit = Word;
  static constexpr Format kFormat = Which;
  static constexpr int kElements = 8, kParts = 8;
  static constexpr Shift kShift = general_format(Which)->shift;

  template <class V>
  static void prepare(const float* x, Word* to) noexcept {
    prepare_for_nibbles<V>(x, to, [](auto i) {
      return kShift == Shift::none ? kWeightFactor<Code, i> : kShift == Shift::zero_points ? kPlaceValue<i> : 1;
    });
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    const auto entries = [&](const Lines& table) DT_LAMBDA {
      return load_shared<V>(line_of(table, column), at, s.block_bits - kWordBits, n);
    };
    const V scales = entries(s.weights.scales);
    [[maybe_unused]] V shifts = scales;
    if constexpr (kShift == Shift::zero_points) shifts = entries(s.weights.zero_points);
    if constexpr (kShift == Shift::offsets) shifts = entries(s.weights.offsets);
    const auto for_each = [&](auto visit) DT_LAMBDA {
      if constexpr (kShift == Shift::none) {
        for_each_weight<V, Code>(units, nullptr, n, visit);
      } else {
        const IntsLike<V> words = load<IntsLike<V>>(units, n);
        unroll<8>([&](auto i) DT_LAMBDA {
          visit(i, kShift == Shift::zero_points ? centered_in_place<i>(words, shifts) : nibble<Code, i>(words));
        });
      }
    };
    if constexpr (Rows <= kMostUnscaledRows && kShift != Shift::offsets) {
      add_then_scale<V, Rows>(for_each, [&]() DT_LAMBDA { return scales; }, x, sum);
    } else {
      for_each([&](int i, V codes) DT_LAMBDA {
        const V weights = kShift == Shift::offsets ? fma(codes, scales, shifts) : mul(codes, scales);
        unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, i), sum(row)); });
      });
    }
  }
};

// f32 in groups of L registers, whatever the stream's own grouping is.
template <int L>
struct F32InGroups : F32Product {
  template <int>
  using Vector = Floats<L>;
};

// Bytes in one of kGeneralFormats, turned into f32. A step takes a run of neighbours, so x stays in its own order. A
// run that lies within one block needs only one entry of each table.
template <class Code, Format Which, class Run>
struct ByteBlocks {
  using Product = F32InGroups<Run::kGroup>;
  using Unit = std::array<Code, Run::kVectors>;
  static constexpr Format kFormat = Which;
  static constexpr int kElements = Run::kVectors, kParts = kElements, kBlocks = Run::kBlocks;
  static constexpr bool kSharesScaling = kParts > 1;  // Whether one row's products are added up before it.
  static constexpr Shift kShift = general_format(Which)->shift;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Unit* units, int64_t at, Count n, X x, Sum sum) {
    const auto entry = [&](const Lines& table) DT_LAMBDA {
      if constexpr (kBlocks == 1) return line_of(table, column)[at * kElements >> s.block_bits];
      if constexpr (kBlocks > 1) return load_shared<V>(line_of(table, column), at, s.block_bits, n);
    };
    auto scale = entry(s.weights.scales);
    [[maybe_unused]] auto shift = scale;
    if constexpr (kByteFactor<Code> != 1) scale *= kByteFactor<Code>;  // Only ISAs whose vectors have operators do so.
    if constexpr (kShift == Shift::zero_points) shift = entry(s.weights.zero_points);
    if constexpr (kShift == Shift::offsets) shift = entry(s.weights.offsets);
    [[maybe_unused]] V unscaled = splat<V>(0), total = unscaled;
    for_each_byte<V, kParts>(units->data(), n, [&](int i, V weights) DT_LAMBDA {
      if constexpr (kShift == Shift::zero_points) weights = sub(weights, shift);
      if constexpr (Rows == 1 && kSharesScaling) {
        unscaled = i ? fma(weights, x(0, i), unscaled) : mul(weights, x(0, i));
        total = i ? dt::DT_ISA::add(total, x(0, i)) : x(0, i);  // The columns of a tile share it.
      } else {
        weights = kShift == Shift::offsets ? fma(weights, scale, shift) : mul(weights, scale);
        unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, i), sum(row)); });
      }
    });
    if constexpr (Rows == 1 && kSharesScaling) {
      sum(0) = fma(unscaled, scale, sum(0));
      if constexpr (kShift == Shift::offsets) sum(0) = fma(total, shift, sum(0));
    }
  }
};

}  // namespace dt::DT_ISA
