// Grouped GEMM in both its forms, and the steps of it that moe shares.
#pragma once

#include <memory>

#include "gemm/schedule.h"
#include "gemm/scratch.h"

namespace dt {

// An offset or an expert's id that is out of range. Nothing has been written.
struct BadIndex {
  int64_t position, value;
};

// Element (i, j) of an array of s32 or s64.
inline int64_t index_at(const Array& indices, int64_t i, int64_t j) {
  const void* at = indices.at(i, j);
  return indices.type == Type::s64 ? *static_cast<const int64_t*>(at) : *static_cast<const int32_t*>(at);
}

// An array whose lines are rows, from (row, column) on.
inline View view_at(const Array& array, int64_t row, int64_t column) {
  return {const_cast<char*>(array.at(row, column)), array.type, array.line_stride, array.step};
}

// Rows in `room`, which start on cache lines and not all in the same sets.
inline Array dense_rows(Buffer& room, Type type, Extent extent) {
  const int64_t bytes = round_up(extent.columns * size_of(type), kCacheLine) | kCacheLine;
  return {room.hold<char>(extent.rows * bytes), type, 0, bytes / size_of(type), 1};
}

inline void clear(const Chain& copy, const Array& array, Span rows, int64_t columns) {
  float zero = 0;
  copy.run({&zero, Type::f32, 0, 0}, view_at(array, rows.first, 0), {rows.count, columns});
}

inline Precision precision_for(Type dst) { return dst == Type::bf16 ? Precision::bf16 : Precision::f32; }

// Rows quantized to s8, each with a scale of its own, in `room`.
Operand quantize_rows(const Multiplier& multiplier, const Array& rows, Extent extent, Buffer& room, int threads);

// For each of `spans`, dst's next matrix = x[:, span] * weights[span]. The first is that of `first_group`.
void multiply_spans(const Multiplier& multiplier, const Operand& x, const Operand& weights, Extent extent,
                    const std::vector<Span>& spans, const Array& dst, int64_t first_group, int threads);

// The descriptor of dnnl_torch/core/products.py, with its data. Lines of dst are rows, and the offsets are one line.
struct GroupedGemm {
  Operand src, weights;
  Array offsets, dst;
  int64_t groups, m, k, n;
  bool cuts_k, quantizes, exact;

  // The bias is the chain's first step.
  void run(const Multiplier& multiplier, const Chain& chain, const void* const* operands, int threads) const;
};

}  // namespace dt
