// What each ISA gives rms_norm and route: the work on one row. Elements are f32, bf16 or f16.
#pragma once

#include "base/types.h"

namespace dt {

// One row of rms_norm's backward pass. What is void holds the element that the kernel was found for.
struct NormGradientRow {
  void* grad_src;
  float* grad_weight;                   // It is added to, unless it is null.
  const void *grad, *src, *grad_total;  // The last may be null.
  const float* weight;
};

struct NormKernels {
  // `total` has the type of both terms, or f32 if they differ.
  using Add = void (*)(void* total, const void* src, const void* residual, int64_t width);
  using Normalize = void (*)(void* dst, const void* src, const float* weight, int64_t width, float eps);
  using Differentiate = void (*)(const NormGradientRow&, int64_t width, float eps);

  Add (*add)(Type src, Type residual);
  Normalize (*normalize)(Type);
  Differentiate (*differentiate)(Type);
};

// As in problems/route.py.
struct RoutingRule {
  int64_t experts, top_k, groups, top_groups;
  bool softmax, normalize;
  float scale;
};

struct RoutingRow {
  int64_t* ids;
  float* weights;
  float* scores;         // It comes holding the logits.
  float* merits;         // Room for a float for each expert and each group.
  const float* bias;     // Zeros if there is none.
  const float* indices;  // 0, 1, 2 and so on, for each expert.
};

struct RouteKernels {
  void (*choose)(const RoutingRule&, const RoutingRow&);
};

}  // namespace dt
