// A chain of dnnl_torch/core/chain.py's steps, run one at a time over a block of f32 that stays in L1.
#pragma once

#include <string>
#include <vector>

#include "base/types.h"

namespace dt {

struct Extent {
  int64_t rows, columns;
};

// Element (i, j) is at data + i * row_stride + j * column_stride, counted in elements of `type`.
struct View {
  void* data;
  Type type;
  int64_t row_stride, column_stride = 1;
};

// Where a block lies in the whole result, for the sake of the chain's operands.
struct Position {
  int64_t row = 0, column = 0, group = 0;
};

struct ChainKernels;

// One step as backends/cpu/chain.py encodes it.
struct Step {
  struct Operand {
    Type type;
    int64_t row_stride, column_stride;
    bool per_group;  // The group takes the place of the row.
  };

  std::string kind, alg;
  float alpha = 0, beta = 0;
  std::vector<Operand> operands = {};
};

// Immutable, so that threads share it. Running neither allocates nor throws.
class Chain {
 public:
  Chain(int isa, std::vector<Step> steps);

  bool empty() const { return steps_.empty(); }
  int operand_count() const { return operand_count_; }

  // dst = convert(steps(src)), over any extent. With no steps this is a converting copy.
  //   src, dst   any type of 8 bits or more, and any strides; they are the same elements or do not overlap.
  //   operands   the data pointer of each operand of each step, in order. One may be dst's own tensor.
  void run(const View& src, const View& dst, Extent extent, const void* const* operands = nullptr,
           Position at = {}) const noexcept;

 private:
  const ChainKernels* kernels_;
  std::vector<Step> steps_;
  int operand_count_ = 0;
};

}  // namespace dt
