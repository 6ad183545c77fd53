// What each ISA gives the rotary embedding and attention over a cache. All floats are dense unless a stride is given.
#pragma once

#include "base/types.h"

namespace dt {

// As Rotation in problems/rotate.py.
struct Rotation {
  int64_t pairs, second;
  bool transposed = false;

  int64_t table_width() const { return pairs + second; }
};

// The history is cut into parts of this many slots whatever the number of threads, so that the bits stay the same.
inline constexpr int64_t kPartSlots = 128;

// A part of one head's softmax: its top score, the sum of e^(score - top), and then the sum of the values with those
// weights. One with no slots has the lowest finite score, and zeros.
inline constexpr int64_t kTop = 0, kWeight = 1, kSums = 2;

// Some slots of a key head, and the queries that share it.
struct PartTask {
  const float* queries;
  int64_t heads, channels;
  float scale;
  const void *keys, *values;
  int64_t key_stride, value_stride;
  const int32_t* slots;  // Those in sight: up to kPartSlots.
  int64_t count;
  float* parts;  // One for each head.
  int64_t part_stride;
};

using PartKernel = void (*)(const PartTask&) noexcept;

struct AttentionKernels {
  // These three work in place.
  void (*rotate)(float* x, int64_t heads, int64_t channels, const float* cos, const float* sin, Rotation) noexcept;
  void (*normalize)(float* x, int64_t rows, int64_t width, const float* weight, float eps) noexcept;
  void (*clip)(float* x, int64_t count, float limit) noexcept;

  PartKernel (*find_part)(Type cache);
  // One head's result from its parts, which lie in a row and lose their tops. `sink` is -infinity for none.
  void (*join)(float* result, float* parts, int64_t count, int64_t channels, float sink) noexcept;
};

}  // namespace dt
