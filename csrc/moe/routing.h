// Which rows each expert takes, and the way from those rows back to their tokens.
#pragma once

#include "gemm/grouped.h"

namespace dt {

// A wave is a batch of consecutive rows, few enough that what passes between two products stays in the cache.
// Its tasks and spans count rows from its first.
struct Wave {
  Span rows;
  std::vector<Task> tasks;
  int64_t first_expert;
  std::vector<Span> experts;

  std::vector<Task> tasks_over(int64_t k) const;
};

// A slot is token * top_k + choice. Rows are the slots in stable order of expert, those with no expert last.
class Routing {
 public:
  // Fills `table` with each row's slot, then each slot's row, then each expert's end row.
  static void sort(const Array& ids, Extent slots, int64_t groups, int32_t* table);

  // Throws unless `table` could have been made so.
  static void check(const int32_t* table, int64_t slots, int64_t groups);

  Routing(const int32_t* table, const Array& routing_weights, Extent slots, int64_t groups, const Chain& copy);

  int64_t live_rows() const { return tokens_.size(); }
  int64_t slot(int64_t row) const { return table_[row]; }
  const int32_t* tokens(int64_t row) const { return tokens_.data() + row; }
  const float* weights(int64_t row) const { return weights_.data() + row; }

  // Waves of about so many rows. With `whole_experts` none is cut, and each is in one wave, even if it has no rows.
  std::vector<Wave> waves(int64_t rows, bool whole_experts) const;

 private:
  const int32_t *table_, *ends_;
  int64_t groups_;
  std::vector<int32_t> tokens_;
  std::vector<float> weights_;
};

}  // namespace dt
