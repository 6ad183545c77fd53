// Codes and their tables, as every ISA reads them.
#pragma once

#include <algorithm>

#include "gemm/products.h"

namespace dt::DT_ISA {

// clang-format off
template <class Code> inline constexpr float kValues[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
template <> inline constexpr float kValues<S4>[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
template <> inline constexpr float kValues<F4>[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.f, -.5, -1, -1.5, -2, -3, -4, -6};
// clang-format on

template <class Code>
inline constexpr bool kIsNibble = std::is_same_v<Code, U4> || std::is_same_v<Code, S4> || std::is_same_v<Code, F4>;

// The value of each lane's I-th code, for u4 and s4.
template <class Code, int I, class Words>
DT_INLINE auto integer_nibble(Words words) {
  if constexpr (std::is_same_v<Code, U4>) {
    const Words lowest = I ? shift_right(words, 4 * I) : words;
    return to_floats(I == 7 ? lowest : bit_and(lowest, 15));
  } else {
    return to_floats(shift_right_signed(shift_left(words, 28 - 4 * I), 28));
  }
}

// kPlaceValue times each lane's I-th u4 code less its zero point. Masking a code where it lies saves a shift.
template <int I>
inline constexpr float kPlaceValue = I < 7 ? 1 << 4 * I : 1;

template <int I, class Words, class V>
DT_INLINE V centered_in_place(Words words, V zero_points) {
  return fma(zero_points, -kPlaceValue<I>, to_floats(I < 7 ? bit_and(words, 15u << 4 * I) : shift_right(words, 28)));
}

// Neighbouring bytes that fill so many vectors, each a group of so many of RVV's registers.
template <int Vectors, int Group = 1>
struct ByteRun {
  static constexpr int kVectors = Vectors, kGroup = Group, kBlocks = 1;
};

// The last resort: one vector, whose lanes may all lie in different blocks.
struct AnyByteRun {
  static constexpr int kVectors = 1, kGroup = 2, kBlocks = 1 << 16;
};

// visit(i, values) for the i-th vector of a run's n * Vectors bytes. Past those the values are zeros.
template <class V, int Vectors, class Code, class Count, class Visit>
DT_INLINE void widen_bytes(const Code* codes, [[maybe_unused]] Count n, Visit visit) {
  unroll<Vectors>([&](int i) DT_LAMBDA {
    if constexpr (kIsAll<Count>) {
      visit(i, load<V>(codes + i * lanes<V>()));
    } else if (const int64_t left = n * Vectors - i * lanes<V>(); left > 0) {
      visit(i, load_or_zeros<V>(codes + i * lanes<V>(), std::min(left, lanes<V>())));
    }
  });
}

// The same, with the values over kByteFactor. An ISA may overload it for a type.
template <class V, int Vectors, class Code, class Count, class Visit>
DT_INLINE void for_each_byte(const Code* codes, Count n, Visit visit) {
  widen_bytes<V, Vectors>(codes, n, visit);
}

template <class Code>
inline constexpr float kByteFactor = 1;

// A column's widened entries in one of kGeneralFormats.
DT_INLINE const float* line_of(const Lines& table, int64_t column) {
  return reinterpret_cast<const float*>(table.data + column * table.stride);
}

// A column's entries from that of `block` on. It also asks for those that the stream will need later.
template <class T>
DT_INLINE const T* entries_of(const Lines& table, int64_t column, int64_t block) {
  constexpr int64_t kAheadBytes = 512;
  const T* first = reinterpret_cast<const T*>(table.data + column * table.stride) + block;
  if (kPrefetches) prefetch(reinterpret_cast<const char*>(first) + kAheadBytes);
  return first;
}

// The tables of a stream's columns, in Format::int4 for U4 and in Format::mxfp4 for F4.
template <class Code>
struct NibbleTables {
  static constexpr bool kHasZeroPoints = std::is_same_v<Code, U4>;
  static constexpr Format kFormat = kHasZeroPoints ? Format::int4 : Format::mxfp4;
  using Scale = std::conditional_t<kHasZeroPoints, BF16, E8M0>;

  static DT_INLINE const Scale* scales(const Stream& s, int64_t column, int64_t block) {
    return entries_of<Scale>(s.weights.scales, column, block);
  }

  static DT_INLINE const uint8_t* zero_points(const Stream& s, int64_t column, int64_t block) {
    return kHasZeroPoints ? entries_of<uint8_t>(s.weights.zero_points, column, block) : nullptr;
  }
};

// A word has 2^kWordBits codes of four bits.
inline constexpr int kWordBits = 3;

// The block that holds a column's word of eight codes.
DT_INLINE int64_t block_of_word(int64_t word) { return word >> 2; }

}  // namespace dt::DT_ISA
