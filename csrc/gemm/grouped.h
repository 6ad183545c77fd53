// Grouped GEMM in both its forms, and the steps of it that moe routing_weights.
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

// Rows in `buffer`, which start on cache lines and not all in the same sets.
inline Array dense_rows(Buffer& buffer, Type type, Extent extent) {
  const int64_t bytes = round_up(extent.columns * size_of(type), kCacheLine) | kCacheLine;
  return {buffer.hold<char>(extent.rows * bytes), type, 0, bytes / size_of(type), 1};
}

// Stands for such rows in a report.
inline Array unbound_rows(Type type) { return {kUnbound, type, 0, 0, 1}; }

inline void clear(const Chain& copy, const Array& array, Span rows, int64_t columns) {
  float zero = 0;
  copy.run({&zero, Type::f32, 0, 0}, view_at(array, rows.first, 0), {rows.count, columns});
}

inline Precision precision_for(Type dst) { return dst == Type::bf16 ? Precision::bf16 : Precision::f32; }

// How rows of floats become s8 or e4m3 before they meet the weights, if they do.
struct Quantization {
  std::optional<Type> codes = {};
  int64_t block = 0;  // The elements that share a scale. 0 is the whole row.
};

// The operand that quantize_rows would give for rows of `k` elements, with no data of its own.
Operand quantized_layout(const Operand& rows, Quantization how, int64_t k);

// `rows` themselves, or their quantized copy in `buffer`.
Operand quantize_rows(const Multiplier& multiplier, const Operand& rows, Quantization how, Extent extent,
                      Buffer& buffer, int threads);

// For the i-th of `spans`, dst[first_group + i] = x[:, span] * weights[span]. This is the form of a weight's gradient.
void multiply_spans(const Multiplier& multiplier, const Operand& x, const Operand& weights, Extent extent,
                    const std::vector<Span>& spans, const Array& dst, int64_t first_group, int threads);

// Adds the kernels of such a product to a report, for spans of up to `most_k`.
void report_spans(Report& report, const char* product, const Operand& x, const Operand& weights, Extent extent,
                  int64_t most_k, const Array& dst);

// The GroupedGemm descriptor, with its data. Lines of dst are rows, and the offsets are one line.
// Without offsets there is one group, which has all the rows.
struct GroupedGemm {
  Operand src, weights;
  Array offsets, dst;
  int64_t groups, m, k, n;
  bool ragged_k;  // Whether the offsets divide K among the groups, and not the rows.
  bool exact;
  Quantization quantization;

  // The bias is the chain's first step.
  void run(const Multiplier& multiplier, const Chain& chain, const void* const* operands, int threads) const;
  void report(Report& report) const;

  Precision precision() const { return exact ? Precision::exact : precision_for(dst.type); }
};

}  // namespace dt
