// An operand of up to four dimensions, whose rows pass to and from f32 through the conversions of chain/.
#pragma once

#include <algorithm>
#include <array>

#include "chain/kernels.h"

namespace dt {

struct Strided {
  void* data = nullptr;  // Null for an operand that was not given.
  Type type = Type::f32;
  std::array<int64_t, 4> strides{};  // In elements. The last is that of the last dimension, whatever the rank.
  Conversion widen = nullptr, narrow = nullptr;

  char* at(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return static_cast<char*>(data) + (i * strides[0] + j * strides[1] + k * strides[2]) * size_of(type);
  }

  // Between dense floats and rows that start at `first` and follow the second dimension.
  void read(char* first, float* to, Extent extent) const {
    widen({first, type, strides[1], strides[3]}, {to, Type::f32, extent.columns}, extent);
  }
  void write(char* first, float* from, Extent extent) const {
    narrow({from, Type::f32, extent.columns}, {first, type, strides[1], strides[3]}, extent);
  }
};

// Waking a thread takes about as long as this many elements do.
inline int threads_for(int64_t elements, int threads) { return std::clamp<int64_t>(elements >> 15, 1, threads); }

}  // namespace dt
