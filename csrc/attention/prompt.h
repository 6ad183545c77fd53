// Attention of many queries at once: the descriptor AttendPrompt of problems/attend_prompt.py.
#pragma once

#include "attention/panel.h"
#include "attention/tensor.h"
#include "gemm/kernels.h"
#include "walk/kernels.h"

namespace dt {

struct AttendPrompt {
  Strided dst, q, keys, values, mask, sinks;
  int64_t sequences, heads, key_heads, tokens, length, channels, value_channels;
  float scale;
  bool causal;

  // Whether queries meet keys as bf16, whose products are exact in f32. If not, both are widened.
  bool scores_in_pairs(const PanelKernels& kernels) const {
    return kernels.takes_pairs && q.type == Type::bf16 && channels % 2 == 0;
  }

  void run(const PanelKernels& kernels, const PackKernels& packing, const WalkKernels& moves, int threads) const;
};

}  // namespace dt
