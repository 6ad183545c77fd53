// Attention of one new token for each sequence: the descriptor Attend of problems/attend.py.
#pragma once

#include <optional>

#include "attention/kernels.h"
#include "attention/tensor.h"

namespace dt {

struct Attend {
  struct Norm {
    Strided weight;
    int64_t width;  // 0 if there is no norm.
  };

  Strided dst, qkv, keys, values, cos, sin, sinks, mask;
  Norm q_norm, k_norm;
  int64_t sequences, heads, key_heads, capacity, channels, window;
  Rotation rotation;
  float scale, eps;
  std::optional<float> clip;

  // `position` is a slot of the cache.
  void run(const AttentionKernels& kernels, int64_t position, int threads) const;
};

}  // namespace dt
