// Row copies and in-register transposes for vectors of fixed width.
//
// Every transpose is made of one step, the perfect shuffle: it interleaves the first half of some registers with the
// second half, and k of them transpose a matrix of 2^k rows. Each 16-byte part of a register holds a matrix of its own,
// so that no shuffle crosses parts.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "simd/simd.h"
#include "walk/kernels.h"

#define DT_UNROLLED _Pragma("GCC unroll 16")

namespace dt::DT_ISA {

inline constexpr int kPartBytes = 16, kParts = kLanes > 4 ? 2 : 1, kRegisterBytes = kParts * kPartBytes;

#if DT_PORTABLE && defined(__riscv)
inline constexpr bool kHasShuffles = false;
#else
inline constexpr bool kHasShuffles = true;
#endif

template <class T, int Bytes>
struct Packed {
  typedef T Vector __attribute__((vector_size(Bytes)));
};

template <class T>
using Register = typename Packed<T, kRegisterBytes>::Vector;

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
DT_INLINE void write(char* to, R value) {
  std::memcpy(to, &value, sizeof value);
}

template <class R>
DT_INLINE R read_parts(const char* first, [[maybe_unused]] const char* second) {
#if DT_AVX2 || DT_AVX512
  return R(_mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(first)), read<__m128i>(second), 1));
#else
  return read<R>(first);
#endif
}

template <class R>
DT_INLINE void write_parts(char* first, [[maybe_unused]] char* second, R value) {
#if DT_AVX2 || DT_AVX512
  write(first, _mm256_castsi256_si128(__m256i(value)));
  write(second, _mm256_extracti128_si256(__m256i(value), 1));
#else
  write(first, value);
#endif
}

// Rows of at least one Chunk. The last chunk of each overlaps the one before.
template <class Chunk>
DT_INLINE void copy_chunks(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t rows,
                           int64_t bytes) {
  const int64_t last = bytes - sizeof(Chunk);
  for (; rows > 0; --rows, to += to_stride, from += from_stride) {
    for (int64_t i = 0; i < last; i += sizeof(Chunk)) write(to + i, read<Chunk>(from + i));
    write(to + last, read<Chunk>(from + last));
  }
}

inline void copy_rows(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t rows, int64_t bytes) {
  if (bytes >= 4096) {
    for (; rows > 0; --rows, to += to_stride, from += from_stride) std::memmove(to, from, bytes);
  } else if (bytes >= kRegisterBytes) {
    copy_chunks<Register<uint64_t>>(to, to_stride, from, from_stride, rows, bytes);
  } else if (bytes >= 8) {
    copy_chunks<uint64_t>(to, to_stride, from, from_stride, rows, bytes);
  } else if (bytes >= 4) {
    copy_chunks<uint32_t>(to, to_stride, from, from_stride, rows, bytes);
  } else {
    copy_chunks<uint8_t>(to, to_stride, from, from_stride, rows, bytes);
  }
}

// Within each part: the elements of a and b from their `Half`th half in turn, or with `Undo` every other one of both.
template <class T, bool Undo, int Half, size_t... I>
DT_INLINE Register<T> zip(Register<T> a, Register<T> b, std::index_sequence<I...>) {
  constexpr size_t n = kSide<T>, all = sizeof...(I);
  if constexpr (Undo) {
    return __builtin_shufflevector(a, b, (I / n * n + (2 * I + Half) % n + (I % n >= n / 2) * all)...);
  } else {
    return __builtin_shufflevector(a, b, (I / n * n + I % n / 2 + Half * n / 2 + I % 2 * all)...);
  }
}

// Transposes a matrix of `Rows` rows, or with `Undo` one of as many columns.
template <class T, int Rows, bool Undo = false, int Count>
DT_INLINE void shuffle(Register<T> (&v)[Count]) {
  if constexpr (Rows > 1) {
    constexpr auto kElements = std::make_index_sequence<kParts * kSide<T>>{};
    Register<T> next[Count];
    DT_UNROLLED for (int i = 0; i < Count / 2; ++i) {
      const Register<T> a = v[Undo ? 2 * i : i], b = v[Undo ? 2 * i + 1 : i + Count / 2];
      next[Undo ? i : 2 * i] = zip<T, Undo, 0>(a, b, kElements);
      next[Undo ? i + Count / 2 : 2 * i + 1] = zip<T, Undo, 1>(a, b, kElements);
    }
    DT_UNROLLED for (int i = 0; i < Count; ++i) v[i] = next[i];
    shuffle<T, Rows / 2, Undo>(v);
  }
}

// body(first) for each block of `size` among `count`, which is at least that. The last overlaps the one before.
template <class Body>
DT_INLINE void for_each_block(int64_t count, int64_t size, Body body) {
  for (int64_t first = 0; first < count; first += size) body(std::min(first, count - size));
}

// The parts of a register take neighbouring squares, so that it is stored whole.
template <class T>
void transpose_squares(char* to, Rows to_rows, const char* from, Rows from_rows) {
  constexpr int n = kSide<T>;
  for_each_block(to_rows.count, n, [&](int64_t i) DT_LAMBDA {
    char* targets[n];
    DT_UNROLLED for (int k = 0; k < n; ++k) targets[k] = to + to_rows.offsets[i + k];
    const char* column = from + i * sizeof(T);
    for_each_block(from_rows.count, kParts * n, [&](int64_t j) DT_LAMBDA {
      const int64_t* rows = from_rows.offsets + j;
      Register<T> v[n];
      DT_UNROLLED for (int k = 0; k < n; ++k) {
        v[k] = read_parts<Register<T>>(column + rows[k], column + rows[k + (kParts - 1) * n]);
      }
      shuffle<T, n>(v);
      DT_UNROLLED for (int k = 0; k < n; ++k) write(targets[k] + j * sizeof(T), v[k]);
    });
  });
}

// The same for fewer rows of `from`, whose registers are loaded whole.
template <class T>
void transpose_wide_squares(char* to, Rows to_rows, const char* from, Rows from_rows) {
  constexpr int n = kSide<T>;
  for_each_block(to_rows.count, kParts * n, [&](int64_t i) DT_LAMBDA {
    for_each_block(from_rows.count, n, [&](int64_t j) DT_LAMBDA {
      const int64_t* rows = to_rows.offsets + i;
      char* column = to + j * sizeof(T);
      Register<T> v[n];
      DT_UNROLLED for (int k = 0; k < n; ++k) v[k] = read<Register<T>>(from + from_rows.offsets[j + k] + i * sizeof(T));
      shuffle<T, n>(v);
      DT_UNROLLED for (int k = 0; k < n; ++k) write_parts(column + rows[k], column + rows[k + (kParts - 1) * n], v[k]);
    });
  });
}

// Between K planes and their elements side by side, as from and to 3 channels last.
template <class T, int K, bool Joins>
void interleave(char* joined, char* planes, const int64_t* offsets, int64_t count) {
  constexpr int n = kSide<T>;
  for_each_block(count, 2 * kParts * n, [&](int64_t i) DT_LAMBDA {
    const auto plane = [&](int k)
                           DT_LAMBDA { return planes + offsets[k / 2] + i * sizeof(T) + k % 2 * kRegisterBytes; };
    const auto part = [&](int k, int which) DT_LAMBDA {
      return joined + i * K * sizeof(T) + ((k / K * kParts + which) * K + k % K) * kPartBytes;
    };
    Register<T> v[2 * K];
    DT_UNROLLED for (int k = 0; k < 2 * K; ++k) {
      v[k] = Joins ? read<Register<T>>(plane(k)) : read_parts<Register<T>>(part(k, 0), part(k, kParts - 1));
    }
    if constexpr (Joins && K != 3) {
      shuffle<T, K>(v);
    } else {
      shuffle<T, 2 * n, Joins>(v);
    }
    DT_UNROLLED for (int k = 0; k < 2 * K; ++k) {
      Joins ? write_parts(part(k, 0), part(k, kParts - 1), v[k]) : write(plane(k), v[k]);
    }
  });
}

template <class T, bool Joins, int K, int... Others>
bool try_interleave(char* joined, const Rows& joined_rows, char* planes, const Rows& plane_rows) {
  if constexpr (K < kSide<T>) {
    if (plane_rows.count == K && joined_rows.even && joined_rows.stride == K * sizeof(T) &&
        joined_rows.count >= 2 * kParts * kSide<T>) {
      interleave<T, K, Joins>(joined, planes, plane_rows.offsets, joined_rows.count);
      return true;
    }
  }
  if constexpr (sizeof...(Others) > 0) {
    return try_interleave<T, Joins, Others...>(joined, joined_rows, planes, plane_rows);
  }
  return false;
}

// Any counts, through squares that are partly junk.
template <class T>
void transpose_edges(char* to, Rows to_rows, const char* from, Rows from_rows) {
  constexpr int64_t n = kSide<T>, kWidth = sizeof(T);
  const char* end = from + from_rows.offsets[from_rows.count - 1] + to_rows.count * kWidth;
  alignas(kRegisterBytes) char lines[n * kRegisterBytes] = {};
  for (int64_t i = 0; i < to_rows.count; i += n) {
    for (int64_t j = 0; j < from_rows.count; j += kParts * n) {
      const int64_t rows = std::min(n, to_rows.count - i), columns = std::min(kParts * n, from_rows.count - j);
      const char* sources[kParts * n];
      for (int k = 0; k < kParts * n; ++k) {
        sources[k] = k < columns ? from + from_rows.offsets[j + k] + i * kWidth : lines;
        if (k < columns && end - sources[k] < kPartBytes) {
          sources[k] = static_cast<char*>(std::memcpy(lines + k * kPartBytes, sources[k], rows * kWidth));
        }
      }
      Register<T> v[n];
      DT_UNROLLED for (int k = 0; k < n; ++k) v[k] = read_parts<Register<T>>(sources[k], sources[k + (kParts - 1) * n]);
      shuffle<T, n>(v);
      for (int k = 0; k < rows; ++k) {
        char* target = to + to_rows.offsets[i + k] + j * kWidth;
        columns == kParts* n ? write(target, v[k])
                             : copy_rows(target, 0, reinterpret_cast<char*>(v + k), 0, 1, columns * kWidth);
      }
    }
  }
}

template <class T>
void transpose(char* to, const Rows& to_rows, const char* from, const Rows& from_rows) noexcept {
  if constexpr (kHasShuffles) {
    constexpr int n = kSide<T>;
    char* source = const_cast<char*>(from);
    if (to_rows.count >= n && from_rows.count >= kParts * n) return transpose_squares<T>(to, to_rows, from, from_rows);
    if (kParts > 1 && to_rows.count >= kParts * n && from_rows.count >= n) {
      return transpose_wide_squares<T>(to, to_rows, from, from_rows);
    }
    if (try_interleave<T, true, 2, 3, 4, 8>(to, to_rows, source, from_rows)) return;
    if (try_interleave<T, false, 2, 3, 4, 8>(source, from_rows, to, to_rows)) return;
    transpose_edges<T>(to, to_rows, from, from_rows);
  } else {
    for (int64_t i = 0; i < to_rows.count; ++i) {
      T* row = reinterpret_cast<T*>(to + to_rows.offsets[i]);
      for (int64_t j = 0; j < from_rows.count; ++j) row[j] = reinterpret_cast<const T*>(from + from_rows.offsets[j])[i];
    }
  }
}

}  // namespace dt::DT_ISA

#undef DT_UNROLLED
