// The rotary embedding of queries and keys: the descriptor Rotate of problems/rotate.py.
#pragma once

#include "attention/kernels.h"
#include "attention/tensor.h"

namespace dt {

struct Rotate {
  struct Heads {
    Strided src, dst;
    int64_t count;
  };

  Heads q, k;
  Strided cos, sin;
  int64_t sequences, tokens, channels;
  Rotation rotation;

  void run(const AttentionKernels& kernels, int threads) const;
};

}  // namespace dt
