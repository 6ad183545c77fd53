// A row of any float type as f32.
#pragma once

#include <vector>

#include "base/isa.h"
#include "chain/kernels.h"

namespace dt {

class Widener {
 public:
  Widener(int isa, Type type, int64_t width)
      : convert_(kernels<ConversionKernels>(isa).load(type, Arithmetic::f32)), type_(type), width_(width) {}

  void copy(const void* from, float* to) const {
    convert_({const_cast<void*>(from), type_, 0}, {to, Type::f32, 0}, {1, width_});
  }

  // The row itself if it is f32, and else a copy in `room`. A null row stands for one that is all `absent`.
  const float* read(const void* from, float absent, std::vector<float>& room) const {
    if (from && type_ == Type::f32) return static_cast<const float*>(from);
    if (static_cast<int64_t>(room.size()) < width_) room.resize(width_);
    if (from) {
      copy(from, room.data());
    } else {
      convert_({&absent, Type::f32, 0, 0}, {room.data(), Type::f32, 0}, {1, width_});
    }
    return room.data();
  }

 private:
  Conversion convert_;
  Type type_;  // f32 for a row that will be null.
  int64_t width_;
};

}  // namespace dt
