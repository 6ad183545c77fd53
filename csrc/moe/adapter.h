// A low-rank adapter makes a product x * W + thin * B, where the thin rows are scale * (x * A).
#pragma once

#include "moe/routing.h"

namespace dt {

// It is absent if its rank is 0.
struct Adapter {
  Operand a, b;
  int64_t rank = 0;
  float scale = 1;

  // The adapter of the transposed weights.
  Adapter transposed() const { return {b.transposed(), a.transposed(), rank, scale}; }
};

// What an adapter adds to one wave's product. Without thin rows it adds nothing.
struct LowRankTerm {
  Array thin;
  Operand b;
  int64_t rank = 0;
};

class AdaptedMultiplier : public Multiplier {
 public:
  explicit AdaptedMultiplier(int isa)
      : Multiplier(isa), add_(isa, {with_operand("add")}), scale_(isa, {with_operand("mul")}) {}

  // Makes the thin rows of a wave whose rows x have `k` elements, in `buffer` and in that type.
  LowRankTerm low_rank_term(const Adapter& adapter, const Wave& wave, const Operand& x, int64_t k, Type type,
                            Buffer& buffer, int threads) const;

  // `multiply` by the task's own group of `weights`, with the term added to the sums.
  Sums multiply_adapted(const Operand& x, const Operand& weights, const LowRankTerm& term, const Task& task,
                        Precision precision, int64_t second_offset = 0) const;

 private:
  Chain add_, scale_;
};

// The kernels of the thin rows, and of their product with B.
void report_thin_rows(Report& report, const std::string& name, const Adapter& adapter, const Operand& x, Span rows,
                      int64_t k);
void report_term(Report& report, const std::string& name, const Adapter& adapter, Type thin, Span rows);

}  // namespace dt
