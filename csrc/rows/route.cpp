#include "rows/route.h"

#include <numeric>

#include "base/threads.h"

namespace dt {

Router::Router(int isa, const RoutingRule& rule, const RowIndices& rows, const RowOperand& logits, Type bias)
    : kernels_(kernels<RouteKernels>(isa)),
      rule_(rule),
      rows_(rows),
      logits_(logits),
      widen_logits_(isa, logits.type, rule.experts),
      widen_bias_(isa, bias, rule.experts),
      indices_(rule.experts) {
  std::iota(indices_.begin(), indices_.end(), 0.0f);
}

void Router::run(int64_t* ids, float* weights, void* logits, const void* bias, int threads) const {
  thread_local std::vector<float> room;
  const float* wide_bias = widen_bias_.read(bias, 0, room);
  const RowOperand source = logits_.at(logits);
  parallel_ranges(threads, rows_.total, [&](int64_t begin, int64_t end) {
    thread_local std::vector<float> scratch;
    scratch.resize(2 * rule_.experts + rule_.groups);
    float *scores = scratch.data(), *merits = scores + rule_.experts;
    RowCursor cursor(rows_, begin);
    for (int64_t token = begin; token < end; ++token, cursor.advance()) {
      const int64_t first = token * rule_.top_k;
      widen_logits_.copy(cursor.in(source), scores);
      kernels_.choose(rule_, {ids + first, weights + first, scores, merits, wide_bias, indices_.data()});
    }
  });
}

}  // namespace dt
