// Registers of fixed width as bytes, and the transposes within them.
//
// Every transpose is made of one step, the perfect shuffle: it interleaves the first half of some registers with the
// second half, and k of them transpose a matrix of 2^k rows. Each 16-byte part of a register holds a matrix of its own,
// as shuffles that cross parts are slower.
#pragma once

#include <cstring>
#include <utility>

#include "simd/simd.h"

#define DT_UNROLLED _Pragma("GCC unroll 16")

namespace dt::DT_ISA {

// A register whose parts lie apart in memory has two of them at most. A wide one is always moved whole.
inline constexpr int kPartBytes = 16, kParts = kLanes > 4 ? 2 : 1, kRegisterBytes = kParts * kPartBytes;
inline constexpr int kWideBytes = kLanes * sizeof(float);

template <class T, int Bytes>
struct Packed {
  typedef T Vector __attribute__((vector_size(Bytes)));
};

template <class T>
using Register = typename Packed<T, kRegisterBytes>::Vector;
template <class T>
using Wide = typename Packed<T, kWideBytes>::Vector;

// Elements in a part.
template <class T>
inline constexpr int kSide = kPartBytes / sizeof(T);

template <class R>
DT_INLINE R read(const char* from) {
  R value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class R>
DT_INLINE void write(char* to, R value, All how = {}) {
  write_bytes(to, value, how);
}

#if DT_PORTABLE

template <class R>
DT_INLINE R read_parts(const char* first, const char*) {
  return read<R>(first);
}

template <class R>
DT_INLINE void write_parts(char* first, char*, R value, All how = {}) {
  write(first, value, how);
}

#else

// GCC would join the parts in registers, which takes a shuffle.
template <class R>
DT_INLINE R read_parts(const char* first, const char* second) {
  return R(_mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(first)), read<__m128i>(second), 1));
}

template <class R>
DT_INLINE void write_parts(char* first, char* second, R value, All how = {}) {
  write(first, _mm256_castsi256_si128(__m256i(value)), how);
  write(second, _mm256_extracti128_si256(__m256i(value), 1), how);
}

#endif

enum class Shuffle {
  zip,          // Within each part, the elements of two registers in turn.
  unzip,        // Its inverse: every other element of both.
  unzip_parts,  // Every other part of both.
};

// The first or the second `Half` of the result.
template <Shuffle Kind, int Half, class R, size_t... I>
DT_INLINE R shuffled(R a, R b, std::index_sequence<I...>) {
  constexpr size_t all = sizeof...(I), n = kPartBytes / sizeof a[0];
  if constexpr (Kind == Shuffle::zip) {
    return pick_lanes<(I / n * n + I % n / 2 + Half * n / 2 + I % 2 * all)...>(a, b);
  } else if constexpr (Kind == Shuffle::unzip) {
    return pick_lanes<(I / n * n + (2 * I + Half) % n + (I % n >= n / 2) * all)...>(a, b);
  } else {
    return pick_lanes<((I / n * 2 + Half) * n + I % n)...>(a, b);
  }
}

// Transposes a matrix of `Size` rows by zipping, or one of as many columns by unzipping.
template <int Size, Shuffle Kind = Shuffle::zip, class R, int Count>
DT_INLINE void shuffle(R (&v)[Count]) {
  if constexpr (Size > 1) {
    constexpr auto kElements = std::make_index_sequence<sizeof(R) / sizeof v[0][0]>{};
    constexpr bool kZips = Kind == Shuffle::zip;
    R next[Count];
    DT_UNROLLED for (int i = 0; i < Count / 2; ++i) {
      const R a = v[kZips ? i : 2 * i], b = v[kZips ? i + Count / 2 : 2 * i + 1];
      next[kZips ? 2 * i : i] = shuffled<Kind, 0>(a, b, kElements);
      next[kZips ? 2 * i + 1 : i + Count / 2] = shuffled<Kind, 1>(a, b, kElements);
    }
    DT_UNROLLED for (int i = 0; i < Count; ++i) v[i] = next[i];
    shuffle<Size / 2, Kind>(v);
  }
}

}  // namespace dt::DT_ISA
