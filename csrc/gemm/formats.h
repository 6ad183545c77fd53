// The formats of operands that have kernels of their own. A format is a type of codes and the tables that go with it.
// Any other operand is decoded into a tile's buffer, whatever its tables are.
#pragma once

#include <optional>

#include "base/types.h"

namespace dt {

// In a format with tables, so many neighbouring elements of a line share a scale and a zero point: they are a block.
inline constexpr int64_t kScaleBlock = 32;

// The elements that share an entry of the second level, in GGUF's K types.
inline constexpr int64_t kSuperBlock = 256;

// clang-format off
enum class Format {
  f32, bf16, f16, s8, s8_blocks, int4, mxfp4,                                       // In kFormats.
  q4_0, q4_k, q8_0, q5_k, q6_k,                                                     // In kGgufFormats.
  scaled_u4, offset_u4, scaled_f4, scaled_s8, centered_s8, offset_s8, scaled_e4m3,  // In kGeneralFormats.
  other
};
// clang-format on

struct FormatDefinition {
  Format format;
  const char* name;
  Type codes;
  std::optional<Type> scales = {}, zero_points = {}, float_offsets = {}, second_level = {};
  int64_t block = kScaleBlock;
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

// Each is also one of kGeneralFormats. An ISA may have a w4a8 stream for it, which reads its tables where they lie.
inline constexpr FormatDefinition kGgufFormats[] = {
    {Format::q4_0, "Q4_0", Type::u4, Type::f16, Type::u8},
    {Format::q4_k, "Q4_K", Type::u4, Type::s8, {}, Type::s8, Type::f16},
    {Format::q8_0, "Q8_0", Type::s8, Type::f16},
    {Format::q5_k, "Q5_K", Type::s8, Type::s8, {}, Type::s8, Type::f16},
    {Format::q6_k, "Q6_K", Type::s8, Type::s8, {}, {}, Type::f16, kScaleBlock / 2},
};

constexpr FormatDefinition gguf_format(Format format) {
  const FormatDefinition* row = kGgufFormats;
  while (row->format != format) ++row;
  return *row;
}

// What a format has besides scales.
enum class Shift { none, zero_points, offsets };

// These take tables of any types and of one level or two, for blocks of any power of two. The driver widens the tables
// to f32 for a few columns at a time, and makes up the scales and zero points that are absent.
struct GeneralFormat {
  Format format;
  const char* name;
  Type codes;
  Shift shift;
};

inline constexpr GeneralFormat kGeneralFormats[] = {
    {Format::scaled_u4, "scaled u4", Type::u4, Shift::zero_points},
    {Format::offset_u4, "offset u4", Type::u4, Shift::offsets},
    {Format::scaled_f4, "scaled f4", Type::f4, Shift::none},
    {Format::scaled_s8, "scaled s8", Type::s8, Shift::none},
    {Format::centered_s8, "centered s8", Type::s8, Shift::zero_points},
    {Format::offset_s8, "offset s8", Type::s8, Shift::offsets},
    {Format::scaled_e4m3, "scaled e4m3", Type::e4m3, Shift::none},
};

constexpr bool is_general(Format format) { return format >= Format::scaled_u4 && format < Format::other; }

constexpr const GeneralFormat* general_format(Format format) {
  for (const GeneralFormat& row : kGeneralFormats) {
    if (row.format == format) return &row;
  }
  return nullptr;
}

// The format of such codes with no tables.
constexpr Format plain_format(Type codes) {
  for (const FormatDefinition& row : kFormats) {
    if (row.codes == codes && !row.scales) return row.format;
  }
  return Format::other;
}

}  // namespace dt
