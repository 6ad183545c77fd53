// One thread's part of a product: a block of sums, left in its cache for the caller to finish.
#pragma once

#include "gemm/pack.h"

namespace dt {

// Some rows of x, times some columns of the weights, over some of K.
struct Block {
  int64_t group;
  Span rows, k, columns;
};

struct Sums {
  View first, second;  // The second is for the block's twin, if it has one.
};

// A sum depends on the number of rows in its block, and not on the columns. So threads may share those out at will.
class Multiplier {
 public:
  explicit Multiplier(int isa);

  // The sums last until the thread's next call. A twin has the same rows, and as many columns, `twin` further on.
  Sums multiply(Operand x, Operand weights, const Block& block, Precision precision, int64_t twin = 0) const;

  const Packer& packer() const { return packer_; }

 private:
  struct Job;

  const Format& choose_format(const Job& job, Precision precision) const;
  bool stream(Job& job, Precision precision) const;
  void stream(const Job& job, Type element, const StreamKernel& kernel) const;
  void prepare(const StreamKernel& kernel, Stream& stream) const;
  void tile_with_weights_in_strips(const Job& job) const;
  void tile_with_weights_in_panels(const Job& job) const;
  void scale(const Job& job, const Array& row_scales, const Array& column_scales) const;

  const TileKernels& tiles_;
  const StreamKernels& streams_;
  Packer packer_;
};

}  // namespace dt
