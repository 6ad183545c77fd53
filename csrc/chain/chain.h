// A chain of dnnl_torch/core/chain.py's steps, run one at a time over a chunk of 32-bit lanes that stays in L1.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "chain/kernels.h"

namespace dt {

// Where a chunk lies in the whole result, for the sake of the chain's operands.
struct Position {
  int64_t row = 0, column = 0, group = 0;
};

// One step as backends/cpu/chain.py encodes it. A binary step that lacks its other operand takes alpha for it.
struct Step {
  struct Operand {
    Type type;
    int64_t row_stride, column_stride;
    bool per_group;  // The group takes the place of the row.
  };

  std::string kind, alg;
  double alpha = 0, beta = 0;
  std::vector<Operand> operands = {};
};

// Immutable, so that threads share it. Running neither allocates nor throws.
class Chain {
 public:
  static constexpr int kMaxOperands = 80;

  Chain(int isa, const std::vector<Step>& steps, Arithmetic arithmetic = Arithmetic::f32);

  bool empty() const { return stages_.empty(); }
  int operand_count() const { return static_cast<int>(operands_.size()); }

  // dst = convert(steps(src)), over any extent. With no steps this is a converting copy.
  //   src, dst   any type (4-bit ones unpacked) and any strides; they are the same elements or do not overlap.
  //   operands   the data pointer of each operand of each step, in order. One may be dst's own tensor.
  void run(const View& src, const View& dst, Extent extent, const void* const* operands = nullptr,
           Position at = {}) const noexcept;

  // The same, with a view of each operand in place of the steps' strides.
  void run_views(const View& src, const View& dst, Extent extent, const View* operands) const noexcept;

 private:
  static constexpr int kTypeCodes = static_cast<int>(Type::u64) + 1;
  template <class T>
  using ByType = std::array<T, kTypeCodes>;

  struct Stage {
    ByType<StepKernel> kernels;
    Constants constants;
    int other = -1, condition = -1;  // Among the operands.
    int32_t scalar;                  // The lane that stands in for a missing `other`.
  };

  Stage make_stage(int isa, Step step);
  bool is_lanes(const View& view) const { return view.type == lanes_ && view.column_stride == 1; }
  bool run_direct(const View& src, const View& dst, Extent extent, const View* operands) const noexcept;
  void run_chunk(const View& src, const View& dst, Extent extent, const View* operands, Position at) const noexcept;
  View as_lanes(const View& view, Extent extent, void* buffer) const noexcept;
  View as_other(const View& view, Extent extent, void* buffer) const noexcept;

  Arithmetic arithmetic_;
  Type lanes_;
  ByType<Conversion> load_{}, store_{};
  std::vector<Stage> stages_;
  std::vector<Step::Operand> operands_;
};

}  // namespace dt
