// Row copies and transposes for RVV, whose segment loads and stores transpose up to four rows on their way.
// Boards run segments of more than four fields an element at a time.
#pragma once

#include <algorithm>

#include "simd/simd.h"
#include "walk/kernels.h"

namespace dt::DT_ISA {

inline void copy_rows(char* to, Strides to_strides, const char* from, Strides from_strides, int64_t rows,
                      int64_t bytes) {
  auto* target = reinterpret_cast<uint8_t*>(to);
  auto* source = reinterpret_cast<const uint8_t*>(from);
  const auto each_row = [&](auto copy) DT_LAMBDA {
#pragma GCC unroll 4
    for (; rows > 0; --rows, target += to_strides.row, source += from_strides.row) copy();
  };
  // An instruction costs its whole register group on most cores, however short the row.
  if (bytes <= static_cast<int64_t>(__riscv_vsetvlmax_e8m2())) {
    each_row([&]() DT_LAMBDA { __riscv_vse8(target, __riscv_vle8_v_u8m2(source, bytes), bytes); });
  } else {
    each_row([&]() DT_LAMBDA { copy_strided(source, 1, target, 1, bytes); });
  }
}

// K rows, and the `count` segments of K elements that are their transpose, `stride` bytes apart.
template <class T, int K>
struct Segments;

// clang-format off
#define DT_FIELDS_2(field) field(0), field(1)
#define DT_FIELDS_3(field) DT_FIELDS_2(field), field(2)
#define DT_FIELDS_4(field) DT_FIELDS_3(field), field(3)
#define DT_LOAD_FIELD(k) load_row(rows[k] + i, n)
#define DT_STORE_FIELD(k) store_row(rows[k] + i, field<k>(v), n)

#define DT_SEGMENTS(Bits, K)                                                                              \
  template <>                                                                                             \
  struct Segments<uint##Bits##_t, K> {                                                                    \
    using T = uint##Bits##_t;                                                                             \
    using Row = vuint##Bits##m2_t;                                                                        \
    using Tuple = vuint##Bits##m2x##K##_t;                                                                \
    static size_t lanes() { return __riscv_vsetvlmax_e##Bits##m2(); }                                     \
    static Row load_row(const T* p, size_t n) { return __riscv_vle##Bits##_v_u##Bits##m2(p, n); }         \
    static void store_row(T* p, Row v, size_t n) { __riscv_vse##Bits(p, v, n); }                          \
    template <int k>                                                                                      \
    static DT_INLINE Row field(Tuple v) { return __riscv_vget_v_u##Bits##m2x##K##_u##Bits##m2(v, k); }    \
    template <bool Dense>                                                                                 \
    static DT_INLINE void join(T* segments, int64_t stride, T* const* rows, int64_t i, size_t n) {        \
      const Tuple v = __riscv_vcreate_v_u##Bits##m2x##K(DT_FIELDS_##K(DT_LOAD_FIELD));                    \
      Dense ? __riscv_vsseg##K##e##Bits(segments, v, n) : __riscv_vssseg##K##e##Bits(segments, stride, v, n); \
    }                                                                                                     \
    template <bool Dense>                                                                                 \
    static DT_INLINE void split(T* segments, int64_t stride, T* const* rows, int64_t i, size_t n) {       \
      const Tuple v = Dense ? __riscv_vlseg##K##e##Bits##_v_u##Bits##m2x##K(segments, n)                  \
                            : __riscv_vlsseg##K##e##Bits##_v_u##Bits##m2x##K(segments, stride, n);        \
      DT_FIELDS_##K(DT_STORE_FIELD);                                                                      \
    }                                                                                                     \
  }

DT_SEGMENTS(8, 2); DT_SEGMENTS(8, 3); DT_SEGMENTS(8, 4);
DT_SEGMENTS(16, 2); DT_SEGMENTS(16, 3); DT_SEGMENTS(16, 4);
DT_SEGMENTS(32, 2); DT_SEGMENTS(32, 3); DT_SEGMENTS(32, 4);
DT_SEGMENTS(64, 2); DT_SEGMENTS(64, 3); DT_SEGMENTS(64, 4);
#undef DT_SEGMENTS
#undef DT_STORE_FIELD
#undef DT_LOAD_FIELD
#undef DT_FIELDS_4
#undef DT_FIELDS_3
#undef DT_FIELDS_2
// clang-format on

template <class T, int K, bool Joins, bool Dense>
DT_INLINE void move_segments(char* segments, int64_t stride, int64_t count, char* planes, const int64_t* offsets) {
  using S = Segments<T, K>;
  T* rows[K];
#pragma GCC unroll 4
  for (int k = 0; k < K; ++k) rows[k] = reinterpret_cast<T*>(planes + offsets[k]);
  const auto move = [&](int64_t i, size_t n) DT_LAMBDA {
    T* first = reinterpret_cast<T*>(segments + i * stride);
    Joins ? S::template join<Dense>(first, stride, rows, i, n) : S::template split<Dense>(first, stride, rows, i, n);
  };
  const int64_t step = S::lanes();
  int64_t i = 0;
  for (; i <= count - step; i += step) move(i, step);
  if (i < count) move(i, count - i);
}

// One side's rows, which are even, are taken as segments, four fields at a time.
template <class T, bool Joins>
void transpose_by_segments(char* to, Rows to_rows, const char* from, Rows from_rows) noexcept {
  char *even = Joins ? to : const_cast<char*>(from), *planes = Joins ? const_cast<char*>(from) : to;
  const Rows &even_rows = Joins ? to_rows : from_rows, &plane_rows = Joins ? from_rows : to_rows;
  constexpr int64_t kWidth = sizeof(T);
  const int64_t stride = even_rows.stride, count = even_rows.count;
  const bool dense = stride == plane_rows.count * kWidth;
  int64_t k = 0;
  const auto move = [&](auto fields) DT_LAMBDA {
    constexpr int K = decltype(fields)::value;
    if (dense && plane_rows.count == K) {
      move_segments<T, K, Joins, true>(even, stride, count, planes, plane_rows.offsets);
      k = K;
    }
    for (; k + K <= plane_rows.count; k += K) {
      move_segments<T, K, Joins, false>(even + k * kWidth, stride, count, planes, plane_rows.offsets + k);
    }
  };
  move(std::integral_constant<int, 4>{});
  move(std::integral_constant<int, 3>{});
  move(std::integral_constant<int, 2>{});
  if (k == plane_rows.count) return;
  T *column = reinterpret_cast<T*>(even) + k, *row = reinterpret_cast<T*>(planes + plane_rows.offsets[k]);
  Joins ? copy_strided(row, 1, column, stride / kWidth, count) : copy_strided(column, stride / kWidth, row, 1, count);
}

template <class T>
Transpose find_transpose(const Rows& to, const Rows& from) {
  const bool joins = to.even && (to.count >= from.count || !from.even);
  return joins ? transpose_by_segments<T, true> : transpose_by_segments<T, false>;
}

}  // namespace dt::DT_ISA
