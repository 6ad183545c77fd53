// The kernels for few rows, which read each weight once, where it lies, and widen it in registers.
#include <algorithm>

#include "gemm/kernels.h"
#include "gemm/nibbles.h"
#include "gemm/products.h"
#include "gemm/registers.h"

namespace dt::DT_ISA {
namespace {

constexpr int kGroup = 4;

// The registers that can hold sums, and the most rows that share a load of the weights.
#if DT_AVX512
constexpr int kSums = 16, kRows = 4;
#elif defined(__riscv)
constexpr int kSums = 4, kRows = 2;
#else
constexpr int kSums = 9, kRows = 3;
#endif

constexpr int64_t kAheadBytes = 4096;

// A reader loads a vector of Units from one column, and hands each vector of weights in it to use(part, weights).
// `at` and `n` count units. Lanes past n come out as zeros.
template <class T>
struct Widening {
  using Product = Singles;
  using Unit = T;
  static constexpr int kElements = 1, kParts = 1;

  template <class V, class Count, class Use>
  static DT_INLINE void read(const Stream&, const char* column, int64_t, int64_t at, Count n, Use use) {
    const V weights = load<V>(reinterpret_cast<const T*>(column) + at, n);
    if constexpr (kIsAll<Count>) use(0, weights);
    if constexpr (!kIsAll<Count>) use(0, keep_first(weights, n));
  }
};

template <class Code>
struct Nibbles {
  using Product = Singles;
  using Unit = Word;
  static constexpr int kElements = 8, kParts = 8;

  template <class V, class Count, class Use>
  static DT_INLINE void read(const Stream& s, const char* column, int64_t index, int64_t at, Count n, Use use) {
    const int shift = std::min(__builtin_ctzll(s.blocks.block / kElements), 30);
    const auto entries = [&](const float* table) DT_LAMBDA {
      const V all = repeat_entries<V>(table + index * s.blocks.stride + (at >> shift), shift);
      if constexpr (kIsAll<Count>) return all;
      if constexpr (!kIsAll<Count>) return keep_first(all, n);
    };
    const auto words = load<IntsLike<V>>(reinterpret_cast<const Word*>(column) + at, n);
    const V scales = entries(s.blocks.scales);
    if constexpr (std::is_same_v<Code, F4>) {
      unroll<kParts>([&](auto i) DT_LAMBDA { use(i, mul(nibble<Code, i>(words), scales)); });
    } else {
      const V offsets = neg(mul(entries(s.blocks.zero_points), scales));
      unroll<kParts>([&](auto i) DT_LAMBDA { use(i, fma(nibble<Code, i>(words), scales, offsets)); });
    }
  }
};

#if DT_AVX512
// Weights that a dot product takes as they are, or with their signs flipped.
template <class Dot>
struct Whole {
  using Product = Dot;
  using Unit = Word;
  static constexpr int kElements = sizeof(Word) / sizeof(typename Dot::Element), kParts = 1;

  template <class V, class Count, class Use>
  static DT_INLINE void read(const Stream&, const char* column, int64_t, int64_t at, Count n, Use use) {
    const S32s words = load<S32s>(reinterpret_cast<const Word*>(column) + at, n);
    use(0, V(Dot::kWeightElement == Type::u8 ? words ^ Word(0x80808080) : words));
  }
};

DT_INLINE int32_t reduce_add(S32s a) { return _mm512_reduce_add_epi32(__m512i(a)); }
using DT_ISA::reduce_add;
#endif

template <class Reader>
constexpr int columns_for(int rows) {
  return std::clamp((Reader::kParts > 1 ? kSums / 2 : kSums) / rows, 1, 4);
}

// Rows from `row` on, against the columns from `first` on. Past the last column, it is read again to no effect.
template <class Reader, int Rows, int Columns>
DT_INLINE void dot_tile(const Stream& s, int64_t row, int64_t first) {
  using Product = typename Reader::Product;
  using Scalar = typename Product::Scalar;
  using V = typename Product::template Vector<kGroup>;
  constexpr int64_t kUnit = sizeof(typename Reader::Unit);
  const int64_t units = s.depth / Reader::kElements;
  const int64_t ahead = round_up(kAheadBytes / std::max(s.weights.stride, kCacheLine) + 1, Columns) * s.weights.stride;
  const auto* x = reinterpret_cast<const Scalar*>(s.x) + row * s.x_stride;
  with_registers<V, Rows * Columns>([&](auto&& sums) DT_LAMBDA {
    for_each_vector<V>(units, [&](int64_t at, auto n) DT_LAMBDA {
      unroll<Columns>([&](auto c) DT_LAMBDA {
        const int64_t index = std::min<int64_t>(first + c, s.columns - 1);
        const char* column = s.weights.data + index * s.weights.stride;
        if (kPrefetches && at * kUnit % kCacheLine == 0) prefetch(column + ahead + at * kUnit);
        Reader::template read<V>(s, column, index, at, n, [&](int part, V weights) DT_LAMBDA {
          unroll<Rows>([&](auto r) DT_LAMBDA {
            const V factors = load<V>(x + r * s.x_stride + at * Reader::kParts + part * lanes<V>());
            sums[r * Columns + c] = Product::add_product(sums[r * Columns + c], weights, factors);
          });
        });
      });
    });
    auto* results = reinterpret_cast<Scalar*>(s.sums) + row * s.sums_stride + first;
    unroll<Rows * Columns>([&](auto i) DT_LAMBDA {
      if (first + i % Columns < s.columns) results[i / Columns * s.sums_stride + i % Columns] += reduce_add(sums[i]);
    });
  });
}

template <class Reader, int Rows>
__attribute__((noinline)) void dot_rows(const Stream& given, int64_t row, int64_t first, int64_t stop) {
  const Stream s = given;
  constexpr int kColumns = columns_for<Reader>(Rows);
  for (; first < stop; first += kColumns) dot_tile<Reader, Rows, kColumns>(s, row, first);
}

template <class Reader>
void dots(const Stream& s) noexcept {
  constexpr int64_t kShared = 12;  // Columns that stay in the cache for all rows. Every tile's width divides it.
  const int64_t step = s.rows > kRows ? kShared : s.columns;
  for (int64_t first = 0; first < s.columns; first += step) {
    for (int64_t row = 0; row < s.rows; row += kRows) {
      unroll<kRows>([&](auto less) DT_LAMBDA {
        if (std::min<int64_t>(s.rows - row, kRows) != kRows - less) return;
        dot_rows<Reader, kRows - less>(s, row, first, std::min(first + step, s.columns));
      });
    }
  }
}

// Adds the products of Depth rows of weights, from the k-th on.
template <class T, int Depth>
DT_INLINE void add_lines(const Stream& s, int64_t k) {
  using V = Floats<kGroup>;
  const T* lines[Depth];
  unroll<Depth>([&](auto p) DT_LAMBDA { lines[p] = reinterpret_cast<const T*>(s.weights[k + p]); });
  const int64_t line_bytes = std::max<int64_t>(s.columns * sizeof(T), kCacheLine);
  const int64_t ahead = round_up(kAheadBytes / line_bytes + 1, Depth) * s.weights.stride;
  for_each_vector<V>(s.columns, [&](int64_t j, auto n) DT_LAMBDA {
    with_registers<V, Depth>([&](auto&& weights) DT_LAMBDA {
      unroll<Depth>([&](auto p) DT_LAMBDA {
        if (kPrefetches && j * sizeof(T) % kCacheLine == 0)
          prefetch(reinterpret_cast<const char*>(lines[p] + j) + ahead);
        weights[p] = load<V>(lines[p] + j, n);
      });
      const auto* x = reinterpret_cast<const float*>(s.x) + k;
      auto* sums = reinterpret_cast<float*>(s.sums) + j;
      for (int64_t row = 0; row < s.rows; ++row, x += s.x_stride, sums += s.sums_stride) {
        V sum = load<V>(sums, n);
        unroll<Depth>([&](auto p) DT_LAMBDA { sum = fma(x[p], weights[p], sum); });
        store(sums, sum, n);
      }
    });
  });
}

template <class T>
void axpy(const Stream& given) noexcept {
  constexpr int kDepth = std::min(kSums, 8);
  const Stream s = given;
  int64_t k = 0;
  for (; k + kDepth <= s.depth; k += kDepth) add_lines<T, kDepth>(s, k);
  for (; k < s.depth; ++k) add_lines<T, 1>(s, k);
}

StreamKernel find_dots(Type weights, Type element) {
#if DT_AVX512
  if (weights == Type::bf16 && element == weights) return dots<Whole<BF16Pairs>>;
  if (weights == Type::s8 && element == weights) return dots<Whole<ByteQuads>>;
#endif
  if (element != Type::f32) return nullptr;
  // clang-format off
  switch (weights) {
    case Type::f32: return dots<Widening<float>>;
    case Type::bf16: return dots<Widening<BF16>>;
    case Type::f16: return dots<Widening<F16>>;
    case Type::s8: return dots<Widening<int8_t>>;
    case Type::u4: return dots<Nibbles<U4>>;
    case Type::f4: return dots<Nibbles<F4>>;
    default: return nullptr;
  }
  // clang-format on
}

StreamKernel find_axpy(Type weights) {
  // clang-format off
  switch (weights) {
    case Type::f32: return axpy<float>;
    case Type::bf16: return axpy<BF16>;
    case Type::f16: return axpy<F16>;
    case Type::s8: return axpy<int8_t>;
    default: return nullptr;
  }
  // clang-format on
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(StreamKernels,
                  {DT_ISA::find_dots, DT_ISA::find_axpy, DT_ISA::lanes<DT_ISA::Floats<DT_ISA::kGroup>>()})
}
