// Operands as rows, for the operators that take a row at a time. backends/rows.py says how they lie.
#pragma once

#include <array>

#include "base/types.h"

namespace dt {

struct RowIndices {
  int64_t total, middle, inner;
};

// An operand whose rows are dense. With null data it is absent.
struct RowOperand {
  char* data = nullptr;
  Type type = Type::f32;
  std::array<int64_t, 3> byte_strides = {};

  RowOperand at(void* address) const { return {static_cast<char*>(address), type, byte_strides}; }
};

// Counts through rows from some one on, without dividing for each.
class RowCursor {
 public:
  RowCursor(const RowIndices& rows, int64_t first)
      : rows_(rows), index_{first / rows.inner / rows.middle, first / rows.inner % rows.middle, first % rows.inner} {}

  // Null for an absent operand, whose strides are zero.
  char* in(const RowOperand& operand) const {
    const auto& strides = operand.byte_strides;
    return operand.data + index_[0] * strides[0] + index_[1] * strides[1] + index_[2] * strides[2];
  }

  void advance() {
    if (++index_[2] < rows_.inner) return;
    index_[2] = 0;
    if (++index_[1] < rows_.middle) return;
    index_[1] = 0;
    ++index_[0];
  }

 private:
  RowIndices rows_;
  std::array<int64_t, 3> index_;
};

}  // namespace dt
