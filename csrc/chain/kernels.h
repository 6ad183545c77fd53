// What each ISA gives Chain: conversions to and from 32-bit lanes, and a kernel for each step.
#pragma once

#include <string_view>

#include "base/types.h"

namespace dt {

// What the lanes hold between steps.
enum class Arithmetic { f32, s32 };

struct Extent {
  int64_t rows, columns;
};

// Element (i, j) is at data + i * row_stride + j * column_stride, counted in elements of `type`.
struct View {
  void* data;
  Type type;
  int64_t row_stride, column_stride = 1;
  int64_t ahead = 0;  // For data that outgrows the caches: the bytes from any element to the one to fetch meanwhile.
};

// A step's numbers, ready for its kernel.
struct Constants {
  float alpha, beta, beta_low;  // The last two sum to the double that was given.
  bool beta_is_whole, beta_is_odd;
  bool rectify;  // A binary step ends with a plain relu.
};

// out = step(in, other, condition). Column strides are 1, except that `other` may have 0: it then holds lanes, as
// `condition` always does. The other views hold the element that the kernel was found for. `out` may be any input.
struct Pass {
  View in, other, condition, out;
  Extent extent;
};

using StepKernel = void (*)(const Pass&, const Constants&) noexcept;

// One side is lanes, with a column stride of 1. The other has the type that the kernel was found for, and any strides.
using Conversion = void (*)(const View& from, const View& to, Extent) noexcept;

// Each look-up gives null if there is no such kernel. Every step has one for the element that its lanes hold; the
// commonest also work directly on narrower ones.
struct EltwiseKernels {
  StepKernel (*find)(std::string_view kind, std::string_view alg, Type element);
};

struct BinaryKernels {
  StepKernel (*find)(std::string_view alg, Arithmetic, Type element);
};

struct ConversionKernels {
  Conversion (*load)(Type, Arithmetic);
  Conversion (*store)(Type, Arithmetic);
};

}  // namespace dt
