// The kernels for few rows, which read each weight once, where it lies, and widen it in registers.
#include <algorithm>

#include "gemm/kernels.h"
#include "gemm/nibble_readers.h"
#include "gemm/products.h"
#include "gemm/registers.h"

namespace dt::DT_ISA {
namespace {

constexpr int kGroup = 4;

// The registers that can hold sums, and the numbers of rows that have a kernel of their own.
#if DT_AVX512
constexpr int kSums = 24;
using RowCounts = std::integer_sequence<int, 1, 2, 4, 8, 12>;
#elif defined(__riscv)
constexpr int kSums = 4;
using RowCounts = std::integer_sequence<int, 1, 2, 4>;
#else
constexpr int kSums = 8;
using RowCounts = std::integer_sequence<int, 1, 2, 4>;
#endif

// Memory is read fastest as a few long runs, each asked for well ahead.
constexpr int kRuns = 4;
constexpr int64_t kAheadBytes = 2048;

// For a step of so many bytes, a power of two, from `offset` on.
DT_INLINE void prefetch_lines(const char* line, int64_t offset, int64_t bytes, int64_t ahead) {
  if (!kPrefetches || (bytes < kCacheLine && offset % kCacheLine)) return;
  for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch(line + offset + i + ahead);
}

// A reader's add() takes a vector of Units from a column, and adds its products to a sum for each row. `at` and `n`
// count units. x(row, part) is one of the kParts vectors of that row which go with them. Only 4-bit readers,
// in nibble_readers.h, have more than one.
template <class T>
struct Widening {
  using Product = Singles;
  using Unit = T;
  static constexpr int kElements = 1, kParts = 1;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream&, int64_t, const Unit* units, int64_t, Count n, X x, Sum sum) {
    const V weights = load_or_zeros<V>(units, n);
    unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, 0), sum(row)); });
  }
};

#if DT_AVX512
// Weights that a dot product takes as they are, or with their signs flipped.
template <class Dot>
struct Whole {
  using Product = Dot;
  using Unit = Word;
  static constexpr int kElements = sizeof(Word) / sizeof(typename Dot::Element), kParts = 1;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream&, int64_t, const Unit* units, int64_t, Count n, X x, Sum sum) {
    const V weights = V(load<S32s>(units, n) ^ Word(Dot::kWeightElement == Type::u8 ? 0x80808080 : 0));
    unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = Dot::add_product(sum(row), weights, x(row, 0)); });
  }
};

DT_INLINE int32_t reduce_add(S32s a) { return _mm512_reduce_add_epi32(__m512i(a)); }
using DT_ISA::reduce_add;
#endif

// So many rows from `row` on, against columns that are `apart` from `first` on. Past the last row or column, a tile
// takes that one again, to no effect.
template <class Reader, int Rows, int Columns>
DT_INLINE void dot_tile(const Stream& s, int64_t row, int64_t first, int64_t apart) {
  using Scalar = typename Reader::Product::Scalar;
  using Unit = typename Reader::Unit;
  using V = typename Reader::Product::template Vector<kGroup>;
  const int64_t units = s.depth / Reader::kElements;
  const Scalar* rows[Rows];
  unroll<Rows>([&](int r) DT_LAMBDA {
    rows[r] = reinterpret_cast<const Scalar*>(s.x) + (Rows > 1 ? std::min(row + r, s.rows - 1) : row) * s.x_stride;
  });
  with_registers<V, Rows * Columns>([&](auto&& sums) DT_LAMBDA {
    for_each_vector<V>(units, [&](int64_t at, auto n) DT_LAMBDA {
      const auto x = [&](int r, int part)
                         DT_LAMBDA { return load<V>(rows[r] + at * Reader::kParts + part * lanes<V>()); };
      unroll<Columns>([&](int c) DT_LAMBDA {
        const int64_t column = Columns > 1 ? std::min(first + c * apart, s.columns - 1) : first;
        const char* line = s.weights.data + column * s.weights.stride;
        prefetch_lines(line, at * sizeof(Unit), lanes<V>() * sizeof(Unit), kAheadBytes * kRuns / Columns);
        Reader::template add<V, Rows>(s, column, reinterpret_cast<const Unit*>(line) + at, at, n, x,
                                      [&](int r) DT_LAMBDA -> V& { return sums[r * Columns + c]; });
      });
    });
    unroll<Rows * Columns>([&](int i) DT_LAMBDA {
      const int64_t r = row + i / Columns, column = first + i % Columns * apart;
      if ((Rows > 1 && r >= s.rows) || (Columns > 1 && column >= s.columns)) return;
      reinterpret_cast<Scalar*>(s.sums)[r * s.sums_stride + column] += reduce_add(sums[i]);
    });
  });
}

template <class Reader, int Rows>
void dots(const Stream& given) noexcept {
  constexpr int kColumns = std::clamp(kSums / Rows / (Reader::kParts > 1 ? 4 : 1), 1, kRuns);
  const Stream s = given;
  const int64_t apart = ceil_div(s.columns, kColumns), rows = Rows > 1 ? s.rows : 1;
  for (int64_t first = 0; first < apart; ++first) {
    for (int64_t row = 0; row < rows; row += Rows) dot_tile<Reader, Rows, kColumns>(s, row, first, apart);
  }
}

// The kernel for the fewest rows that hold them all, or else the tallest, which takes up to 8 in several passes.
template <class Reader, int Rows, int... Taller>
StreamKernel dots_for(int64_t rows, std::integer_sequence<int, Rows, Taller...>) {
  constexpr int kTallest = Reader::kParts == 1 ? kSums : std::min(kSums / 2, 4);  // Decoding takes registers too.
  if constexpr (sizeof...(Taller) > 0 && Rows < kTallest) {
    if (rows > Rows) return dots_for<Reader>(rows, std::integer_sequence<int, Taller...>{});
  }
  if (rows > std::max(Rows, 8)) return {};
  if constexpr (Reader::kParts == 1) return {dots<Reader, Rows>};
  if constexpr (Reader::kParts > 1)
    return {dots<Reader, Rows>, Reader::template prepare<Floats<kGroup>>, Reader::kElements, Reader::kParts};
}

// Adds the products of so many words of K, which are `apart` from the k-th on. The next call's are `step` further.
template <class Product, class T, int Depth>
DT_INLINE void add_lines(const Stream& s, int64_t k, int64_t apart, int64_t step) {
  using V = Floats<kGroup>;
  constexpr int kJoined = sizeof(Word) / sizeof(typename Product::Element), kLines = Depth * kJoined;
  const T* lines[kLines];
  unroll<kLines>([&](int p) DT_LAMBDA {
    lines[p] = reinterpret_cast<const T*>(s.weights[(k + p / kJoined * apart) * kJoined + p % kJoined]);
  });
  const int64_t ahead = round_up(ceil_div(kAheadBytes, s.columns * sizeof(T)), step * kJoined) * s.weights.stride;
  for_each_vector<V>(s.columns, [&](int64_t j, auto n) DT_LAMBDA {
    unroll<kLines>([&](int p) DT_LAMBDA {
      prefetch_lines(reinterpret_cast<const char*>(lines[p]), j * sizeof(T), lanes<V>() * sizeof(T), ahead);
    });
    with_registers<V, Depth>([&](auto&& weights) DT_LAMBDA {
      unroll<Depth>([&](int p) DT_LAMBDA {
        if constexpr (kJoined == 1) weights[p] = load<V>(lines[p] + j, n);
        if constexpr (kJoined > 1) weights[p] = as_floats(load_joined<IntsLike<V>>(lines + p * kJoined, j, n));
      });
      const auto* x = reinterpret_cast<const float*>(s.x) + k;
      auto* sums = reinterpret_cast<float*>(s.sums) + j;
      for (int64_t row = 0; row < s.rows; ++row, x += s.x_stride, sums += s.sums_stride) {
        V sum = load<V>(sums, n);
        unroll<Depth>([&](int p) DT_LAMBDA { sum = Product::add_product(sum, x[p * apart], weights[p]); });
        store(sums, sum, n);
      }
    });
  });
}

template <class Product, class T>
void axpy(const Stream& given) noexcept {
  constexpr int kDepth = std::min(kSums, 8);
  const Stream s = given;
  const int64_t words = s.depth * sizeof(typename Product::Element) / sizeof(Word);
  int64_t k = 0;
  if (s.rows <= 2) {  // Memory sets the pace. With more rows, it is the loads and stores of the sums.
    constexpr int kFew = kRuns * sizeof(typename Product::Element) / sizeof(Word);
    for (; k < words / kFew; ++k) add_lines<Product, T, kFew>(s, k, words / kFew, 1);
    k *= kFew;
  }
  for (; k + kDepth <= words; k += kDepth) add_lines<Product, T, kDepth>(s, k, 1, kDepth);
  for (; k < words; ++k) add_lines<Product, T, 1>(s, k, 1, 1);
}

template <class Code>
StreamKernel find_nibbles(Type element, int64_t rows) {
#if DT_AVX512
  if (element == Type::bf16) return dots_for<Pairing<Code>>(rows, RowCounts{});
#endif
  return element == Type::f32 ? dots_for<Dequantizing<Code>>(rows, RowCounts{}) : StreamKernel{};
}

StreamKernel find_dots(Type weights, Type element, int64_t rows) {
  if (weights == Type::u4) return find_nibbles<U4>(element, rows);
  if (weights == Type::f4) return find_nibbles<F4>(element, rows);
#if DT_AVX512
  if (weights == Type::bf16 && element == weights) return dots_for<Whole<BF16Pairs>>(rows, RowCounts{});
  if (weights == Type::s8 && element == weights) return dots_for<Whole<ByteQuads>>(rows, RowCounts{});
#endif
  if (element != Type::f32) return {};
  // clang-format off
  switch (weights) {
    case Type::f32: return dots_for<Widening<float>>(rows, RowCounts{});
    case Type::bf16: return dots_for<Widening<BF16>>(rows, RowCounts{});
    case Type::f16: return dots_for<Widening<F16>>(rows, RowCounts{});
    case Type::s8: return dots_for<Widening<int8_t>>(rows, RowCounts{});
    default: return {};
  }
  // clang-format on
}

StreamKernel find(Type weights, Type element, bool along_k, int64_t rows) {
  if (along_k) return find_dots(weights, element, rows);
  if (rows > kSums) return {};
#if DT_AVX512
  if (weights == Type::bf16 && element == weights) return {axpy<BF16Pairs, BF16>};
#endif
  if (element != Type::f32) return {};
  // clang-format off
  switch (weights) {
    case Type::f32: return {axpy<Singles, float>};
    case Type::bf16: return {axpy<Singles, BF16>};
    case Type::f16: return {axpy<Singles, F16>};
    case Type::s8: return {axpy<Singles, int8_t>};
    default: return {};
  }
  // clang-format on
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(StreamKernels, {DT_ISA::find, DT_ISA::lanes<DT_ISA::Floats<DT_ISA::kGroup>>()})
}
