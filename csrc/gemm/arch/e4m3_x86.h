// One row against fp8 weights whose scales serve 128 or more, on AVX2 and AVX-512.
#pragma once

#include "gemm/arch/x86.h"

namespace dt::DT_ISA {

// A reader: see readers.h. It scales and looks for NaN once in a run. Codes become f16 in the halves where they lie, so
// x has the elements that meet a vector's even bytes, and then those for its odd ones.
struct E4M3Runs {
  static constexpr int kRun = 128, kVectors = kRun / sizeof(S32s);
  static constexpr int kElements = kRun / kLanes, kParts = kElements, kBlocks = 1;
  using Product = F32Product;
  using Unit = std::array<E4M3, kElements>;
  static constexpr Format kFormat = Format::scaled_e4m3;

  static void prepare(const float* x, Word* to) noexcept {
    for (int i = 0; i < kParts; i += 2) {
      const F32s a = load<F32s>(x + i * kLanes), b = load<F32s>(x + (i + 1) * kLanes);
      float* even = reinterpret_cast<float*>(to) + (i / 4 * 4 + i / 2 % 2) * kLanes;
      store(even, shuffle_lanes(a, b, [](int j) { return 2 * j; }));
      store(even + 2 * kLanes, shuffle_lanes(a, b, [](int j) { return 2 * j + 1; }));
    }
  }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Unit* units, int64_t at, [[maybe_unused]] Count n,
                            X x, Sum sum) {
    static_assert(Rows == 1);
    F32s unscaled[2];
    Bytes largest{};
    unroll<kVectors>([&](int i) DT_LAMBDA {
      const Word* first = reinterpret_cast<const Word*>(units) + i * kLanes;
      S32s codes;
      if constexpr (kIsAll<Count>) codes = load<S32s>(first);
      if constexpr (!kIsAll<Count>)
        codes = load<S32s>(first, std::clamp<int64_t>(n * kVectors - i * kLanes, 0, kLanes));
      hold_in_register(codes);
      const Bytes magnitudes = Bytes(codes) & 0x7f;
      largest = largest > magnitudes ? largest : magnitudes;
      unroll<2>([&](int parity) DT_LAMBDA {
        const S32s halves = as_halves(codes, parity);
        unroll<2>([&](auto half) DT_LAMBDA {
          const F32s weights = widened<half>(halves), row = x(0, 4 * i + 2 * parity + half);
          unscaled[half] = i || parity ? fma(weights, row, unscaled[half]) : weights * row;
        });
      });
    });
    const S32s nans = S32s(largest == 0x7f) != 0;  // All ones are a NaN.
    const float scale = line_of(s.weights.scales, column)[at * kElements >> s.block_bits] * kByteFactor<E4M3>;
    sum(0) = fma(as_floats(as_ints(unscaled[0] + unscaled[1]) | nans), scale, sum(0));
    asm("" ::: "memory");  // Or GCC would keep x for the next column, in more registers than there are.
  }

 private:
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(S32s))));

  // Times 128, a signed byte has its sign and its other bits in their places in an f16, and a second sign between them.
  static DT_INLINE S32s as_halves(S32s codes, int parity) {
    S32s moved;
    asm("vpmaddubsw %2, %1, %0" : "=v"(moved) : "v"(splat<S32s>(0x00800080u << 8 * parity)), "v"(codes));
    return moved & Word(0xbf80bf80);
  }

  // The upper half goes through memory, which spares the units that both shuffle and convert.
  template <int Half>
  static DT_INLINE F32s widened(S32s halves) {
    if constexpr (Half == 1) asm("" : "+m"(halves));
    return load<F32s>(reinterpret_cast<const F16*>(&halves) + Half * kLanes);
  }
};

}  // namespace dt::DT_ISA
