// The loop of a stream whose columns lie along K: dot products of a few rows with each column, through a reader.
#pragma once

#include <algorithm>

#include "gemm/arch.h"

namespace dt::DT_ISA {

// RVV's register grouping for a stream's vectors.
inline constexpr int kStreamGroup = 4;

template <class Reader>
using StreamVector = typename Reader::Product::template Vector<kStreamGroup>;

// Such a reader prepares x, and needs many registers to decode.
template <class Reader>
inline constexpr bool kReadsNibbles = sizeof(typename Reader::Unit) < Reader::kElements;

// Memory is read fastest as a few long sequences, each prefetched well ahead.
inline constexpr int kSequences = 4;
inline constexpr int64_t kAheadBytes = 2048;

// Prefetches what lies `ahead` of a step of `bytes`, a power of two, that starts at `offset` in a line.
DT_INLINE void prefetch_lines(const char* line, int64_t offset, int64_t bytes, int64_t ahead) {
  if (!kPrefetches || (bytes < kCacheLine && offset % kCacheLine)) return;
  for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch(line + offset + i + ahead);
}

// Takes Rows rows from `row` on, and Columns columns that are `apart` from `first` on. Past the last row or column it
// takes that one again, and drops the result.
template <class Reader, int Rows, int Columns>
DT_INLINE void dot_tile(const Stream& s, int64_t row, int64_t first, int64_t apart) {
  using Scalar = typename Reader::Product::Scalar;
  using Unit = typename Reader::Unit;
  using V = StreamVector<Reader>;
  constexpr int64_t kAhead = kAheadBytes * kSequences / Columns;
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
        const char* line = s.weights.codes.data + column * s.weights.codes.stride;
        prefetch_lines(line, at * sizeof(Unit), lanes<V>() * sizeof(Unit), kAhead);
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

template <class Reader, int Rows, int MostColumns = kSequences>
void dots(const Stream& given) noexcept {
  // The more registers it takes to decode a column, the fewer are decoded side by side.
  constexpr int kCost = kReadsNibbles<Reader> ? 4 : is_general(Reader::kFormat) || Reader::kParts > 1 ? 2 : 1;
  constexpr int kColumns = std::clamp(kStreamSums / Rows / kCost, 1, MostColumns);
  const Stream s = given;
  const int64_t apart = ceil_div(s.columns, kColumns), rows = Rows > 1 ? s.rows : 1;
  for (int64_t first = 0; first < apart; ++first) {
    for (int64_t row = 0; row < rows; row += Rows) dot_tile<Reader, Rows, kColumns>(s, row, first, apart);
  }
}

}  // namespace dt::DT_ISA
