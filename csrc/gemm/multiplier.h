// One thread's part of a product: a rectangle of sums, left in its cache for the caller to finish.
#pragma once

#include "gemm/choose.h"
#include "gemm/pack.h"

namespace dt {

// Some rows of x, times some columns of one group's weights, over some of K.
struct Task {
  int64_t group;
  Span rows, k, columns;
};

struct Sums {
  View first, second;  // The second is for the second range of columns, if there is one.
};

// A sum depends on the number of rows in its task, and not on the columns. So threads may share those out at will,
// unless the weights permute them: then a task must have them all.
class Multiplier {
 public:
  explicit Multiplier(int isa) : chooser_(isa), packer_(isa) {}

  // The sums last until the thread's next call. With a `second_offset`, the same rows also meet a second range of as
  // many columns, that much further on. A gate's two halves thus share the packing of x.
  Sums multiply(Operand x, Operand weights, const Task& task, Precision precision, int64_t second_offset = 0) const;

  const Chooser& chooser() const { return chooser_; }
  const Packer& packer() const { return packer_; }

 private:
  Sums permute_x(const Operand& x, Operand weights, Task task, Precision precision, int64_t second_offset) const;
  Sums permute_sums(const Operand& x, Operand weights, const Task& task, Precision precision) const;

  Chooser chooser_;
  Packer packer_;
};

}  // namespace dt
