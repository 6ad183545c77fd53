// Prefetches of the tables of weights that will be read next. A Lookahead does the same for their codes.
#pragma once

#include <algorithm>

#include "gemm/operand.h"

namespace dt {

class TablesAhead {
 public:
  // For all the entries of these lines. Many prefetches at once stall the core, so they come in so many shares.
  TablesAhead(const Operand& weights, Span lines, int64_t shares) {
    for (const Array* table : {&weights.scales, &weights.zero_points, &weights.second_scales, &weights.float_offsets,
                               &weights.offset_scales}) {
      if (!table->data || table->step != 1 || table->line_block != 1) continue;
      const int64_t bytes = table->bytes(lines.count * table->line_stride);
      runs_[count_++] = {table->at(lines.first, 0), 0, bytes, ceil_div(bytes, shares)};
    }
  }

  void ask_for_a_share() {
    for (Run* run = runs_; run != runs_ + count_; ++run) {
      const int64_t stop = std::min(run->asked + run->share, run->bytes);
      for (; run->asked < stop; run->asked += kCacheLine) __builtin_prefetch(run->first + run->asked, 0, 2);
    }
  }

 private:
  struct Run {
    const char* first;
    int64_t asked, bytes, share;
  };

  Run runs_[5];
  int count_ = 0;
};

}  // namespace dt
