// Row copies and transposes for vectors of fixed width.
#pragma once

#include <algorithm>

#include "walk/kernels.h"
#include "walk/shuffles.h"

namespace dt::DT_ISA {

#if DT_PORTABLE && defined(__riscv)
inline constexpr bool kHasShuffles = false;
#else
inline constexpr bool kHasShuffles = true;
#endif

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

inline void copy_rows(char* to, Strides to_strides, const char* from, Strides from_strides, int64_t rows,
                      int64_t bytes) {
  const int64_t to_stride = to_strides.row, from_stride = from_strides.row;
  // Short rows make whole lines too, if they follow each other.
  const bool run_on = to_stride == bytes && bytes % kRegisterBytes == 0;
  if (whole_lines(to, run_on ? rows * bytes : to_stride | bytes, to_strides.ahead).streamed) {
    for (; rows > 0; --rows, to += to_stride, from += from_stride) {
      for (int64_t i = 0; i < bytes; i += kRegisterBytes) {
        fetch_ahead(from + i, from_strides.ahead);
        write(to + i, read<Register<uint64_t>>(from + i), All{true});
      }
    }
  } else if (bytes >= 4096) {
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

// body(first) for each block of `size` among `count`, which is at least that. The last overlaps the one before.
template <class Body>
DT_INLINE void for_each_block(int64_t count, int64_t size, Body body) {
  for (int64_t first = 0; first < count; first += size) body(std::min(first, count - size));
}

DT_INLINE All whole_lines(const char* first, const Rows& rows, int64_t bytes) {
  for (int64_t i = 0; rows.ahead && i < rows.count; ++i) bytes |= rows.offsets[i];
  return whole_lines(first, bytes, rows.ahead);
}

// Squares as wide as a cache line, so that each line is read once and written once, even where rows a power of two
// apart evict each other.
template <class T>
void transpose_lines(char* to, Rows to_rows, const char* from, Rows from_rows) noexcept {
  constexpr int n = kSide<T>, kWideParts = kWideBytes / kPartBytes, kWides = kCacheLine / kWideBytes;
  constexpr int kSquares = kWides * kWideParts;
  const All how = whole_lines(to, to_rows, from_rows.count * sizeof(T));
  const int64_t to_ahead = how.streamed ? 0 : to_rows.ahead;
  for_each_block(to_rows.count, kSquares * n, [&](int64_t i) DT_LAMBDA {
    for_each_block(from_rows.count, kSquares * n, [&](int64_t j) DT_LAMBDA {
      Wide<T> turned[kWides][n][kSquares];
      DT_UNROLLED for (int square = 0; square < kSquares; ++square) {
        const int64_t* rows = from_rows.offsets + j + square * n;
        for (int wide = 0; wide < kWides; ++wide) {
          const char* column = from + i * sizeof(T) + wide * kWideBytes;
          if (DT_RARELY(from_rows.ahead) && wide == 0) {
            DT_UNROLLED for (int k = 0; k < n; ++k) fetch_ahead(column + rows[k], from_rows.ahead);
          }
          Wide<T> v[n];
          DT_UNROLLED for (int k = 0; k < n; ++k) v[k] = read<Wide<T>>(column + rows[k]);
          shuffle<n>(v);
          DT_UNROLLED for (int k = 0; k < n; ++k) turned[wide][k][square] = v[k];
        }
      }
      for (int wide = 0; wide < kWides; ++wide) {
#pragma GCC unroll 4
        for (int k = 0; k < n; ++k) {
          Wide<uint64_t> lines[kWides][kWideParts];
          DT_UNROLLED for (int square = 0; square < kSquares; ++square) {
            lines[square / kWideParts][square % kWideParts] = Wide<uint64_t>(turned[wide][k][square]);
          }
          DT_UNROLLED for (auto& pieces : lines) shuffle<kWideParts, Shuffle::unzip_parts>(pieces);
          DT_UNROLLED for (int part = 0; part < kWideParts; ++part) {
            char* line = to + to_rows.offsets[i + (wide * kWideParts + part) * n + k] + j * sizeof(T);
            if (DT_RARELY(to_ahead)) fetch_ahead(line, to_ahead);
            DT_UNROLLED for (int w = 0; w < kWides; ++w) write(line + w * kWideBytes, lines[w][part], how);
          }
        }
      }
    });
  });
}

// All of the next tile's rows, for the kernels that visit a line several times. Inlined, or GCC would drop the call.
DT_INLINE void fetch_rows_ahead(const char* first, const Rows& rows, int64_t bytes) {
  if (!kSteersCaches || !rows.ahead) return;
  const bool run_on = rows.even && rows.stride == bytes;
  for (int64_t i = 0; i < (run_on ? 1 : rows.count); ++i) {
    const char* row = first + rows.offsets[i];
    for (int64_t j = 0; j < (run_on ? rows.count : 1) * bytes; j += kCacheLine) fetch_ahead(row + j, rows.ahead);
  }
}

// The parts of a register take neighbouring squares, so that it is stored whole.
template <class T>
void transpose_squares(char* to, Rows to_rows, const char* from, Rows from_rows) noexcept {
  constexpr int n = kSide<T>;
  fetch_rows_ahead(from, from_rows, to_rows.count * sizeof(T));
  fetch_rows_ahead(to, to_rows, from_rows.count * sizeof(T));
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
      shuffle<n>(v);
      DT_UNROLLED for (int k = 0; k < n; ++k) write(targets[k] + j * sizeof(T), v[k]);
    });
  });
}

// The same for fewer rows of `from`, whose registers are loaded whole.
template <class T>
void transpose_wide_squares(char* to, Rows to_rows, const char* from, Rows from_rows) noexcept {
  constexpr int n = kSide<T>;
  fetch_rows_ahead(from, from_rows, to_rows.count * sizeof(T));
  fetch_rows_ahead(to, to_rows, from_rows.count * sizeof(T));
  for_each_block(to_rows.count, kParts * n, [&](int64_t i) DT_LAMBDA {
    for_each_block(from_rows.count, n, [&](int64_t j) DT_LAMBDA {
      const int64_t* rows = to_rows.offsets + i;
      char* column = to + j * sizeof(T);
      Register<T> v[n];
      DT_UNROLLED for (int k = 0; k < n; ++k) v[k] = read<Register<T>>(from + from_rows.offsets[j + k] + i * sizeof(T));
      shuffle<n>(v);
      DT_UNROLLED for (int k = 0; k < n; ++k) write_parts(column + rows[k], column + rows[k + (kParts - 1) * n], v[k]);
    });
  });
}

// Between K planes and their elements side by side, as from and to 3 channels last.
template <class T, int K, bool Joins>
void interleave(char* to, Rows to_rows, const char* from, Rows from_rows) noexcept {
  constexpr int n = kSide<T>;
  char *joined = Joins ? to : const_cast<char*>(from), *planes = Joins ? const_cast<char*>(from) : to;
  const int64_t count = (Joins ? to_rows : from_rows).count, bytes = count * sizeof(T), ahead = from_rows.ahead;
  const All how = Joins ? whole_lines(to, bytes, to_rows.ahead) : whole_lines(to, to_rows, bytes);
  int64_t offsets[K];
  DT_UNROLLED for (int k = 0; k < K; ++k) offsets[k] = (Joins ? from_rows : to_rows).offsets[k];
  for_each_block(count, 2 * kParts * n, [&](int64_t i) DT_LAMBDA {
    const auto plane = [&](int k)
                           DT_LAMBDA { return planes + offsets[k / 2] + i * sizeof(T) + k % 2 * kRegisterBytes; };
    const auto part = [&](int k, int which) DT_LAMBDA {
      return joined + i * K * sizeof(T) + ((k / K * kParts + which) * K + k % K) * kPartBytes;
    };
    if (DT_RARELY(ahead)) {
      DT_UNROLLED for (int k = 0; k < K; ++k) fetch_ahead(Joins ? plane(2 * k) : part(0, 0) + k * kCacheLine, ahead);
    }
    Register<T> v[2 * K];
    DT_UNROLLED for (int k = 0; k < 2 * K; ++k) {
      v[k] = Joins ? read<Register<T>>(plane(k)) : read_parts<Register<T>>(part(k, 0), part(k, kParts - 1));
    }
    if constexpr (Joins && K != 3) {
      shuffle<K>(v);
    } else {
      shuffle<2 * n, Joins ? Shuffle::unzip : Shuffle::zip>(v);
    }
    const auto finish = [&](All all) DT_LAMBDA {
      DT_UNROLLED for (int k = 0; k < 2 * K; ++k) {
        Joins ? write_parts(part(k, 0), part(k, kParts - 1), v[k], all) : write(plane(k), v[k], all);
      }
    };
    how.streamed ? finish({true}) : finish({});
  });
}

// Any counts, through squares that are partly junk.
template <class T>
void transpose_edges(char* to, Rows to_rows, const char* from, Rows from_rows) noexcept {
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
      shuffle<n>(v);
      for (int k = 0; k < rows; ++k) {
        char* target = to + to_rows.offsets[i + k] + j * kWidth;
        if (columns == kParts * n) {
          write(target, v[k]);
        } else {
          copy_rows(target, {}, reinterpret_cast<char*>(v + k), {}, 1, columns * kWidth);
        }
      }
    }
  }
}

template <class T>
void transpose_elements(char* to, Rows to_rows, const char* from, Rows from_rows) noexcept {
  for (int64_t i = 0; i < to_rows.count; ++i) {
    T* row = reinterpret_cast<T*>(to + to_rows.offsets[i]);
    for (int64_t j = 0; j < from_rows.count; ++j) row[j] = reinterpret_cast<const T*>(from + from_rows.offsets[j])[i];
  }
}

template <class T, bool Joins, int K, int... Others>
Transpose find_interleave(const Rows& joined, const Rows& planes) {
  if constexpr (K < kSide<T>) {
    const bool is_dense = joined.even && joined.stride == K * sizeof(T);
    if (planes.count == K && is_dense && joined.count >= 2 * kParts * kSide<T>) return interleave<T, K, Joins>;
  }
  if constexpr (sizeof...(Others) > 0) return find_interleave<T, Joins, Others...>(joined, planes);
  return nullptr;
}

template <class T>
Transpose find_transpose(const Rows& to, const Rows& from) {
  if constexpr (kHasShuffles) {
    constexpr int n = kSide<T>;
    if (std::min(to.count, from.count) * int64_t{sizeof(T)} >= kCacheLine) return transpose_lines<T>;
    if (to.count >= n && from.count >= kParts * n) return transpose_squares<T>;
    if (kParts > 1 && to.count >= kParts * n && from.count >= n) return transpose_wide_squares<T>;
    if (const Transpose joins = find_interleave<T, true, 2, 3, 4, 8>(to, from)) return joins;
    if (const Transpose splits = find_interleave<T, false, 2, 3, 4, 8>(from, to)) return splits;
    return transpose_edges<T>;
  } else {
    return transpose_elements<T>;
  }
}

}  // namespace dt::DT_ISA
