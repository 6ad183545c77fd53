// route over all tokens.
#pragma once

#include <vector>

#include "rows/kernels.h"
#include "rows/rows.h"
#include "rows/widen.h"

namespace dt {

class Router {
 public:
  // An absent bias is f32.
  Router(int isa, const RoutingRule&, const RowIndices&, const RowOperand& logits, Type bias);

  // `ids` and `weights` are dense, and `bias` may be null.
  void run(int64_t* ids, float* weights, void* logits, const void* bias, int threads) const;

 private:
  RouteKernels kernels_;
  RoutingRule rule_;
  RowIndices rows_;
  RowOperand logits_;
  Widener widen_logits_, widen_bias_;
  std::vector<float> indices_;
};

}  // namespace dt
