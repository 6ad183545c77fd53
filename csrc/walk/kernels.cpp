#include "walk/kernels.h"

#include "base/isa.h"
#include "simd/simd.h"

#if DT_RVV
#include "walk/moves_rvv.h"
#else
#include "walk/moves_fixed.h"
#endif

namespace dt::DT_ISA {
namespace {

template <class T>
void copy(char* to, Strides to_strides, const char* from, Strides from_strides, int64_t rows,
          int64_t columns) noexcept {
  constexpr int64_t kWidth = sizeof(T);
  if (to_strides.column == kWidth && from_strides.column == kWidth) {
    return copy_rows(to, to_strides, from, from_strides, rows, columns * kWidth);
  }
  for (; rows > 0; --rows, to += to_strides.row, from += from_strides.row) {
    copy_strided(reinterpret_cast<const T*>(from), from_strides.column / kWidth, reinterpret_cast<T*>(to),
                 to_strides.column / kWidth, columns);
  }
}

// Of the two sides, one has a byte for each pair of codes, and the other a byte for each code.
template <class To, class From>
void regroup(char* to, Strides to_strides, const char* from, Strides from_strides, int64_t rows,
             int64_t pairs) noexcept {
  using V = Ints<8>;
  constexpr bool kPacks = sizeof(To) == 1;
  for (; rows > 0; --rows, to += to_strides.row, from += from_strides.row) {
    for_each_vector<V>(pairs, [&](int64_t i, auto n) DT_LAMBDA {
      const V pair = load<V>(reinterpret_cast<const From*>(from) + i, n);
      const V second = kPacks ? bit_and(shift_right(pair, 4), 0xf0) : bit_and(shift_left(pair, 4), 0xf00);
      store(reinterpret_cast<To*>(to) + i, bit_or(bit_and(pair, 0xf), second), n);
    });
  }
}

void sum_columns(int32_t* sums, const int8_t* from, int64_t row_stride, int64_t rows, int64_t columns) noexcept {
  using V = Ints<8>;
  for_each_vector<V>(columns, [&](int64_t column, auto n) DT_LAMBDA {
    V sum = splat<V>(0);
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; ++row) sum = add(sum, load<V>(from + row * row_stride + column, n));
    store(sums + column, sum, n);
  });
}

template <class T>
constexpr MoveKernels kMoves{copy<T>, find_transpose<T>};

constexpr WalkKernels kKernels{{kMoves<uint8_t>, kMoves<uint16_t>, kMoves<uint32_t>, kMoves<uint64_t>},
                               regroup<uint8_t, uint16_t>,
                               regroup<uint16_t, uint8_t>,
                               sum_columns};

}  // namespace
}  // namespace dt::DT_ISA

namespace dt {
DT_EXPORT_KERNELS(WalkKernels, DT_ISA::kKernels)
}
