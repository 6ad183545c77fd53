// A product is a way to multiply words and add up the results. gemm/arch has those that need an ISA's instructions.
//
//   Element, kElement, kWeightElement   what a word holds, as in TileSet
//   Scalar, Vector<L>                   the type of a word, and of a vector of sums
//   pays()                              whether this CPU runs it, and gains by it
//   add_product(sums, weights, x)       `weights` is a vector of words, or one word for all lanes
#pragma once

#include "gemm/kernels.h"
#include "simd/registers.h"

namespace dt::DT_ISA {

template <class... Types>
struct TypeList {};

// Tiles that are so many registers wide, in each of these heights.
template <int Registers, int... Heights>
struct TileShapes {};

// Whether the ISA has a loop of its own for tiles of this height and register grouping, and that loop.
template <int Height, int L>
inline constexpr bool kIsScheduledByHand = false;

template <class Scalar, class PanelElement, class Sums>
DT_INLINE void add_steps_by_hand(const Scalar* strip, const PanelElement* panel, int64_t depth, Sums& sums);

// What most products have in common.
template <class Word32>
struct ProductOf {
  using Scalar = Word32;
  using PanelElement = Word32;
  template <int L>
  using Vector = std::conditional_t<std::is_same_v<Word32, float>, Floats<L>, Ints<L>>;
  static constexpr decltype(TileSet::narrow_panel) narrow_panel = nullptr;
  static constexpr decltype(TileSet::compensate) compensate = nullptr;

  static bool pays() { return true; }

  template <class V>
  static DT_INLINE V load_panel(const PanelElement* p) {
    return load<V>(p);
  }
};

struct F32Product : ProductOf<float> {
  using Element = float;
  static constexpr Type kElement = Type::f32, kWeightElement = kElement;

  template <class V, class W>
  static DT_INLINE V add_product(V sums, W weights, V x) {
    return fma(weights, x, sums);
  }
};

// Stores decoded values as a product's elements. An ISA with a product of bf16 overloads it.
template <class V, class Count>
DT_INLINE void store_values(float* to, V values, Count n) {
  store(to, values, n);
}

// One step's share of the prefetches.
template <int Sequences = 1>
DT_INLINE void advance([[maybe_unused]] Lookahead& ahead) {
  for (int64_t i = 0; kPrefetches && i < ahead.rate && ahead.lines > 0; ++i) {
    unroll<Sequences>([&](int j) DT_LAMBDA { prefetch(ahead.line + j * ahead.apart + ahead.offset); });
    if ((ahead.offset += kCacheLine) >= ahead.bytes) ahead.offset = 0, ahead.line += ahead.stride, --ahead.lines;
  }
}

}  // namespace dt::DT_ISA
