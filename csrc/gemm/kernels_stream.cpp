// The kernels for few rows, which read each weight once, where it lies, and widen it in registers.
#include <algorithm>
#include <array>

#include "gemm/kernels.h"
#include "gemm/nibbles.h"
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

DT_INLINE void prefetch_line(const char* line, int64_t offset, int64_t ahead) {
  if (kPrefetches && offset % kCacheLine == 0) prefetch(line + offset + ahead);
}

// A reader's add() takes a vector of Units from a column, and adds its products to a sum for each row. `at` and `n`
// count units. x(row, part) is one of the kParts vectors of that row which go with them.
template <class T>
struct Widening {
  using Product = Singles;
  using Unit = T;
  static constexpr int kElements = 1, kParts = 1, kColumns = kRuns;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream&, int64_t, const Unit* units, int64_t, Count n, X x, Sum sum) {
    const V weights = load_or_zeros<V>(units, n);
    unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, 0), sum(row)); });
  }
};

// The entries of a 4-bit column's table that go with a vector of its words.
template <class V, class T, class Count>
DT_INLINE V entries(const Lines& table, int64_t column, int64_t at, Count n) {
  const T* first = reinterpret_cast<const T*>(table.data + column * table.stride) + (at >> 2);
  if (kPrefetches) prefetch(reinterpret_cast<const char*>(first) + kAheadBytes / 4);
  return load_fourfold<V>(first, n);
}

template <class Code, class Scale>
struct Nibbles {
  using Product = Singles;
  using Unit = Word;
  static constexpr int kElements = 8, kParts = 8, kColumns = kSums > 4 ? 2 : 1;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Unit* units, int64_t at, Count n, X x, Sum sum) {
    auto words = load<IntsLike<V>>(units, n);
    hold_in_register(words);
    V zeros = splat<V>(0);
    if constexpr (std::is_same_v<Code, U4>) zeros = entries<V, uint8_t>(s.zero_points, column, at, n);
    const auto scales = [&]() DT_LAMBDA { return entries<V, Scale>(s.scales, column, at, n); };
    const V early = Rows > 1 ? scales() : zeros;  // One row scales its sum instead, which frees a register meanwhile.
    with_registers<V, 1>([&](auto&& unscaled) DT_LAMBDA {
      unroll<kParts>([&](auto i) DT_LAMBDA {
        V weights = nibble<Code, i>(words);
        if constexpr (std::is_same_v<Code, U4>) weights = sub(weights, zeros);
        if constexpr (Rows == 1) {
          unscaled[0] = i == 0 ? mul(weights, x(0, 0)) : fma(weights, x(0, i), unscaled[0]);
        } else {
          weights = mul(weights, early);
          unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = fma(weights, x(row, i), sum(row)); });
        }
      });
      if constexpr (Rows == 1) sum(0) = fma(unscaled[0], scales(), sum(0));
    });
  }
};

#if DT_AVX512
// Weights that a dot product takes as they are, or with their signs flipped.
template <class Dot>
struct Whole {
  using Product = Dot;
  using Unit = Word;
  static constexpr int kElements = sizeof(Word) / sizeof(typename Dot::Element), kParts = 1, kColumns = kRuns;

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream&, int64_t, const Unit* units, int64_t, Count n, X x, Sum sum) {
    const V weights = V(load<S32s>(units, n) ^ Word(Dot::kWeightElement == Type::u8 ? 0x80808080 : 0));
    unroll<Rows>([&](int row) DT_LAMBDA { sum(row) = Dot::add_product(sum(row), weights, x(row, 0)); });
  }
};

// For an x of bf16 values. Each 16 bits of a word look up a nibble, so nibbles i and i + 4 make a pair.
template <class Code, class Scale>
struct NibblePairs : Nibbles<Code, Scale> {
  static constexpr int kColumns = kRuns;

  static DT_INLINE F32s pair(F32s low, F32s high) { return as_floats(shift_right(as_ints(low), 16) | as_ints(high)); }

  template <class V, int Rows, class Count, class X, class Sum>
  static DT_INLINE void add(const Stream& s, int64_t column, const Word* units, int64_t at, Count n, X x, Sum sum) {
    static constexpr auto kTable = [] {
      std::array<uint16_t, 32> bits{};
      for (int i = 0; i < 32; ++i) bits[i] = __builtin_bit_cast(uint32_t, kValues<Code>[i % 16]) >> 16;
      return bits;
    }();
    S32s words = load<S32s>(units, n);
    hold_in_register(words);
    F32s weights[4];
    unroll<4>([&](int i) DT_LAMBDA {
      weights[i] = F32s(_mm512_permutexvar_epi16(__m512i(shift_right(words, 4 * i)), _mm512_loadu_si512(&kTable)));
    });
    unroll<Rows>([&](int row) DT_LAMBDA {
      F32s unscaled{}, total{};
      unroll<4>([&](int i) DT_LAMBDA {
        unscaled = BF16Pairs::add_product(unscaled, weights[i], pair(x(row, i), x(row, i + 4)));
        total += x(row, i) + x(row, i + 4);
      });
      if constexpr (std::is_same_v<Code, U4>) {
        unscaled = _mm512_fnmadd_ps(entries<V, uint8_t>(s.zero_points, column, at, n), total, unscaled);
      }
      sum(row) = fma(unscaled, entries<V, Scale>(s.scales, column, at, n), sum(row));
    });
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
    rows[r] = reinterpret_cast<const Scalar*>(s.x) + std::min(row + r, s.rows - 1) * s.x_stride;
  });
  with_registers<V, Rows * Columns>([&](auto&& sums) DT_LAMBDA {
    for_each_vector<V>(units, [&](int64_t at, auto n) DT_LAMBDA {
      const auto x = [&](int r, int part)
                         DT_LAMBDA { return load<V>(rows[r] + at * Reader::kParts + part * lanes<V>()); };
      unroll<Columns>([&](int c) DT_LAMBDA {
        const int64_t column = std::min(first + c * apart, s.columns - 1);
        const char* line = s.weights.data + column * s.weights.stride;
        prefetch_line(line, at * sizeof(Unit), kAheadBytes * kRuns / Columns);
        Reader::template add<V, Rows>(s, column, reinterpret_cast<const Unit*>(line) + at, at, n, x,
                                      [&](int r) DT_LAMBDA -> V& { return sums[r * Columns + c]; });
      });
    });
    unroll<Rows * Columns>([&](int i) DT_LAMBDA {
      const int64_t r = row + i / Columns, column = first + i % Columns * apart;
      if (r >= s.rows || column >= s.columns) return;
      reinterpret_cast<Scalar*>(s.sums)[r * s.sums_stride + column] += reduce_add(sums[i]);
    });
  });
}

template <class Reader, int Rows>
void dots(const Stream& given) noexcept {
  constexpr int kColumns = std::clamp(kSums / Rows / (Reader::kParts > 1 ? 2 : 1), 1, Reader::kColumns);
  const Stream s = given;
  const int64_t apart = ceil_div(s.columns, kColumns);
  for (int64_t first = 0; first < apart; ++first) {
    for (int64_t row = 0; row < s.rows; row += Rows) dot_tile<Reader, Rows, kColumns>(s, row, first, apart);
  }
}

// The kernel for the fewest rows that hold them all, or else the tallest, which takes up to 8 in several passes.
template <class Reader, int Rows, int... Taller>
StreamKernel dots_for(int64_t rows, std::integer_sequence<int, Rows, Taller...>) {
  constexpr int kTallest = Reader::kParts == 1 ? kSums : std::min(kSums / 2, 4);  // Decoding takes registers too.
  if constexpr (sizeof...(Taller) > 0 && Rows < kTallest) {
    if (rows > Rows) return dots_for<Reader>(rows, std::integer_sequence<int, Taller...>{});
  }
  return rows <= std::max(Rows, 8) ? dots<Reader, Rows> : nullptr;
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
    unroll<kLines>([&](int p)
                       DT_LAMBDA { prefetch_line(reinterpret_cast<const char*>(lines[p]), j * sizeof(T), ahead); });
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

StreamKernel find_dots(Type weights, Type element, int64_t rows) {
#if DT_AVX512
  if (weights == Type::bf16 && element == weights) return dots_for<Whole<BF16Pairs>>(rows, RowCounts{});
  if (weights == Type::u4 && element == Type::bf16) return dots_for<NibblePairs<U4, BF16>>(rows, RowCounts{});
  if (weights == Type::f4 && element == Type::bf16) return dots_for<NibblePairs<F4, E8M0>>(rows, RowCounts{});
  if (weights == Type::s8 && element == weights) return dots_for<Whole<ByteQuads>>(rows, RowCounts{});
#endif
  if (element != Type::f32) return nullptr;
  // clang-format off
  switch (weights) {
    case Type::f32: return dots_for<Widening<float>>(rows, RowCounts{});
    case Type::bf16: return dots_for<Widening<BF16>>(rows, RowCounts{});
    case Type::f16: return dots_for<Widening<F16>>(rows, RowCounts{});
    case Type::s8: return dots_for<Widening<int8_t>>(rows, RowCounts{});
    case Type::u4: return dots_for<Nibbles<U4, BF16>>(rows, RowCounts{});
    case Type::f4: return dots_for<Nibbles<F4, E8M0>>(rows, RowCounts{});
    default: return nullptr;
  }
  // clang-format on
}

StreamKernel find(Type weights, Type element, bool along_k, int64_t rows) {
  if (along_k) return find_dots(weights, element, rows);
  if (rows > kSums) return nullptr;
#if DT_AVX512
  if (weights == Type::bf16 && element == weights) return axpy<BF16Pairs, BF16>;
#endif
  if (element != Type::f32) return nullptr;
  // clang-format off
  switch (weights) {
    case Type::f32: return axpy<Singles, float>;
    case Type::bf16: return axpy<Singles, BF16>;
    case Type::f16: return axpy<Singles, F16>;
    case Type::s8: return axpy<Singles, int8_t>;
    default: return nullptr;
  }
  // clang-format on
}

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(StreamKernels, {DT_ISA::find, DT_ISA::lanes<DT_ISA::Floats<DT_ISA::kGroup>>()})
}
