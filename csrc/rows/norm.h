// rms_norm and its backward pass over all rows. Results are dense, and the thread count changes none of their bits.
#pragma once

#include "rows/rows.h"

namespace dt {

struct NormLayout {
  RowIndices rows;
  int64_t width;
  float eps;
  Type dst, weight;  // An absent weight is f32.
};

struct NormTensors {
  void *dst, *total;
  RowOperand src, residual;
  const void* weight;
};

struct NormBackwardTensors {
  void *grad_src, *grad_weight;
  RowOperand grad, src, grad_total;
  const void* weight;
};

void rms_norm(int isa, const NormLayout&, const NormTensors&, int threads);
void rms_norm_backward(int isa, const NormLayout&, const NormBackwardTensors&, int threads);

}  // namespace dt
