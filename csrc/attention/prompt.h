// Attention of many queries at once: the descriptor AttendPrompt of problems/attend_prompt.py.
#pragma once

#include "attention/panel.h"
#include "attention/tensor.h"
#include "gemm/kernels.h"

namespace dt {

struct AttendPrompt {
  Strided dst, q, keys, values, mask, sinks;
  int64_t sequences, heads, key_heads, tokens, length, channels, value_channels;
  float scale;
  bool causal;

  void run(const PanelKernels& kernels, const PackKernels& packing, int threads) const;
};

}  // namespace dt
