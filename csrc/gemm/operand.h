// One side of a product, as it lies in memory: lines of elements, which run either along K or across it.
#pragma once

#include "gemm/kernels.h"

namespace dt {

constexpr bool is_nibble(Type type) { return type == Type::s4 || type == Type::u4 || type == Type::f4; }

struct Span {
  int64_t first, count;

  int64_t stop() const { return first + count; }
};

// The address of an array that is present, in a plan that has not been given its tensors yet.
inline constexpr char kUnbound[1] = {};

// Elements of any type, with strides that count them. In a table of scales or zero points, one entry serves `block`
// elements of each of `line_block` lines.
struct Array {
  const void* data = nullptr;
  Type type = Type::f32;
  int64_t group_stride = 0, line_stride = 0, step = 0;
  int64_t line_block = 1, block = 1;

  // A 4-bit type takes only even counts.
  int64_t bytes(int64_t elements) const { return is_nibble(type) ? elements / 2 : elements * size_of(type); }

  const char* at(int64_t line, int64_t element) const {
    return static_cast<const char*>(data) + bytes(line * line_stride + element * step);
  }

  Array of_group(int64_t group) const {
    Array moved = *this;
    if (data) moved.data = at(0, 0) + bytes(group * group_stride);
    return moved;
  }
};

// It stands for what a Stored does in Python. Any table may have no data.
struct Operand {
  Array values, scales = {}, zero_points = {};
  bool along_k = true;
  bool is_cut = false;  // Whether tasks may start anywhere along K.

  // If given, line i is the indices[i]-th, of the values and of tables that decoding fuses.
  const int32_t* indices = nullptr;

  // Only weights have these, and only if decoding fuses their tables. The permutation is of s32, and varies along one
  // dimension: K, or the columns where a gradient multiplies by the transpose.
  Array second_scales = {}, float_offsets = {}, offset_scales = {}, permutation = {};

  Operand of_group(int64_t group) const {
    Operand moved = *this;
    for (Array* array : {&moved.values, &moved.scales, &moved.zero_points, &moved.second_scales, &moved.float_offsets,
                         &moved.offset_scales, &moved.permutation}) {
      if (array->data) *array = array->of_group(group);
    }
    return moved;
  }

  Operand transposed() const {
    Operand turned = *this;
    turned.along_k = !along_k;
    return turned;
  }

  Operand gathered(const int32_t* lines) const {
    Operand chosen = *this;
    chosen.indices = lines;
    return chosen;
  }

  bool has_tables() const { return scales.data || zero_points.data || float_offsets.data; }

  // How far apart the permutation's entries lie, or 0 if it is of the other dimension or absent.
  int64_t permuted_k_stride() const { return along_k ? permutation.step : permutation.line_stride; }
  int64_t permuted_columns_stride() const { return along_k ? permutation.line_stride : permutation.step; }

  // The given line and those after it, each from the given element on.
  Lines lines(int64_t line, int64_t element) const {
    return Lines{values.at(0, element), values.bytes(values.line_stride), indices}.from(line);
  }

  // The same with their tables, for an operand whose tables are read where they lie.
  FormattedLines formatted(int64_t line, int64_t element) const {
    const auto entries = [&](const Array& table) {
      return table.data ? Operand{table}.gathered(indices).lines(line, element / table.block) : Lines{};
    };
    return {lines(line, element),   entries(scales),        entries(zero_points),
            entries(float_offsets), entries(second_scales), entries(offset_scales)};
  }

  // Removes scales that are the same all along K, which can be applied to the sums. They come back as one line.
  Array take_scales_of_sums() {
    Array& outermost = second_scales.data ? second_scales : scales;
    const Array table = outermost;
    const bool by_line = table.step == 0 && table.line_block == 1;
    const bool by_element = table.line_stride == 0 && table.block == 1;
    if (!table.data || float_offsets.data || !(along_k ? by_line : by_element)) return {};
    outermost = {};
    return {table.data, table.type, 0, 0, along_k ? table.line_stride : table.step};
  }
};

}  // namespace dt
