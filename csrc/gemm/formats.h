// The formats of operands that have kernels of their own. A format is a type of codes and the tables that go with it.
// Any other operand is decoded into a tile's buffer, whatever its tables are.
#pragma once

#include <optional>

#include "base/types.h"

namespace dt {

// In a format with tables, so many neighbouring elements of a line share a scale and a zero point: they are a block.
inline constexpr int64_t kScaleBlock = 32;

enum class Format { f32, bf16, f16, s8, s8_blocks, int4, mxfp4, other };

struct FormatDefinition {
  Format format;
  const char* name;
  Type codes;
  std::optional<Type> scales = {}, zero_points = {};
};

inline constexpr FormatDefinition kFormats[] = {
    {Format::f32, "f32", Type::f32},
    {Format::bf16, "bf16", Type::bf16},
    {Format::f16, "f16", Type::f16},
    {Format::s8, "s8", Type::s8},
    {Format::s8_blocks, "s8_blocks", Type::s8, Type::f32},
    {Format::int4, "int4", Type::u4, Type::bf16, Type::u8},
    {Format::mxfp4, "mxfp4", Type::f4, Type::e8m0},
};

// The format of such codes with no tables.
constexpr Format plain_format(Type codes) {
  for (const FormatDefinition& row : kFormats) {
    if (row.codes == codes && !row.scales) return row.format;
  }
  return Format::other;
}

}  // namespace dt
