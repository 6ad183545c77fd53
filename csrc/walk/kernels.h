// What each ISA gives Walk besides the chain: moves that keep every bit, and the sums behind compensation.
#pragma once

#include "base/types.h"

namespace dt {

// Rows of elements. Strides count bytes, and `ahead` is as in a View.
struct Rows {
  int64_t count, stride;
  const int64_t* offsets;  // Of each row, rising. Only transposes have them.
  bool even;               // offsets[i] is i * stride.
  int64_t ahead = 0;
};

// Element j of row i is at i * row + j * column bytes.
struct Strides {
  int64_t row, column, ahead = 0;
};

using Copy = void (*)(char* to, Strides, const char* from, Strides, int64_t rows, int64_t columns) noexcept;

// Element j of to's row i becomes element i of from's row j. Rows are dense, and one side's are even.
// It may read, and ignore, whatever lies between from's first element and its last.
using Transpose = void (*)(char* to, Rows, const char* from, Rows) noexcept;

// Kernels for elements of one width, which are aligned to it. No kernel writes outside its elements.
struct MoveKernels {
  // `to` and `from` are the same elements or do not overlap.
  Copy copy;
  Transpose (*find_transpose)(const Rows& to, const Rows& from);
};

struct WalkKernels {
  MoveKernels by_width[4];  // 1, 2, 4 and 8 bytes.

  // Between dense rows of bytes that hold two 4-bit codes, the first in the low half, and of a byte for each code.
  // A column is a pair.
  Copy pack, unpack;

  // sums[j] = the sum of column j, wrapping.
  void (*sum_columns)(int32_t* sums, const int8_t* from, int64_t row_stride, int64_t rows, int64_t columns) noexcept;
};

}  // namespace dt
